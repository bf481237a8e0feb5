"""One `Launcher` serves every size that a call gives it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hybrid.triton_kernels.launch import Launcher

BLOCK = 16


class Line(NamedTuple):
    start: int
    slope: float


@triton.jit
def fill_kernel(out, count, line, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, (line.start // 2 + i * step) * line.slope, i < count)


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
