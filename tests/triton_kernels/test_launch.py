"""A `Launcher` serves every size, keeps no tensor, and survives threads and interruptions."""

import multiprocessing

import pytest
import torch
import triton
from triton.runtime.jit import mangle_type

from hybrid.triton_kernels.launch import ELEMENT_TYPES, Launcher
from tests.processes import exit_codes

from . import launch_user as user
from .launch_user import BLOCK, Line, fill_kernel
from .mock_gpu import build_library


def test_the_grid_and_integers_may_change_with_each_call(device):
    launch = Launcher(fill_kernel, None, 3, BLOCK)
    # Triton's own launch would specialize on the first two counts.
    for count, start in ((1, 1), (32, 16), (0, 5), (37, 7)):
        out = torch.full((64,), -1.0, device=device)
        launch(triton.cdiv(count, BLOCK), out, count, Line(start, 0.5))
        expected = [(start // 2 + 3 * i) / 2 for i in range(count)]
        assert out.tolist() == expected + [-1.0] * (64 - count)


def test_an_empty_grid_launches_nothing(device):
    out = torch.zeros(BLOCK, device=device)
    Launcher(fill_kernel, None, 1, BLOCK)(0, out, BLOCK, Line(2, 1.0))
    Launcher(fill_kernel, (0,), 1, BLOCK)(out, BLOCK, Line(2, 1.0))
    assert not out.any()


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_pointer_types_are_those_that_triton_would_choose(dtype):
    assert f"*{ELEMENT_TYPES[dtype]}" == mangle_type(torch.empty(1, dtype=dtype))


@pytest.mark.skipif(torch.cuda.is_available(), reason="reads what the mock of libcuda is given")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("scenario", user.SCENARIOS)
def test_over_a_mock_of_libcuda(scenario, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    context = multiprocessing.get_context("spawn")  # a fork would inherit an interpreting Triton
    assert exit_codes(context, user.main, (scenario, build_library(tmp_path)), 1) == [0]
