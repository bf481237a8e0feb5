"""The Triton GEMM's TMA path: what takes it, and what it computes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from hybrid import GemmConfig, ops
from hybrid._core.device import describe
from hybrid.triton_kernels.descriptor import Descriptor
from hybrid.triton_kernels.launch import Launcher
from tests import helpers
from tests.helpers import DEVICE, GPU, check, factors, indices, operands, poisoned, randn
from tests.spies import empty_plan_cache, pretend_to_be_on

from .offline import DEVICES

pytestmark = pytest.mark.skipif(
    GPU and describe(DEVICE).shared_memory < DEVICES["sm_90"].shared_memory,
    reason="needs TMA, and Hopper's shared memory",
)
POINTERS, LOADS, LOADS_AND_STORES = 0, 2, 3  # how many descriptors a launch has


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    """Has the interpreter run what an H100 would. Plans for other tests are kept apart."""
    monkeypatch.setattr(helpers, "_watched_plans", empty_plan_cache())
    if not GPU:
        pretend_to_be_on(monkeypatch, replace(DEVICES["sm_90"], sm_count=2))


def run(descriptors, op, *args, tile=(128, 128, 64), config=None, **kwargs):
    counts, launch = [], Launcher.__call__

    def counting(launcher, *leading):
        counts.append(sum(isinstance(x, Descriptor) for x in leading))
        launch(launcher, *leading)

    sides = dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True))
    config = GemmConfig(**{**sides, "split_k": 1, **(config or {})})
    with mock.patch.object(Launcher, "__call__", counting):
        result = check(op, *args, ran="triton", backend="triton", config=config, **kwargs)
    assert max(counts) == descriptors
    return result


@pytest.mark.parametrize("a_major", ["row", "col"])
@pytest.mark.parametrize("b_major", ["row", "col"])
@pytest.mark.parametrize("tile", [(128, 128, 64), (128, 256, 64)])
def test_odd_sizes_in_every_layout(a_major, b_major, tile):
    a, b = operands(259, 264, 139, majors=(a_major, b_major))
    run(LOADS_AND_STORES, ops.gemm, a, b, out=poisoned(259, 264), tile=tile, sm_count=1)


@pytest.mark.parametrize("k", [1, 64, 72, 328])
def test_one_pipeline_runs_through_tiles_of_fewer_and_more_steps_than_stages(k):
    run(LOADS_AND_STORES, ops.gemm, *operands(520, 136, k), sm_count=1)


@pytest.mark.parametrize(("m", "n"), [(1, 8), (3, 136)])
def test_matrices_smaller_than_a_box(m, n):
    run(LOADS_AND_STORES, ops.gemm, *operands(m, n, 8), out=poisoned(m, n))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_batch_with_a_bias_and_factors(persistent):
    terms = {"bias": randn(3, 136), "alpha": factors(3), "out": poisoned(3, 130, 136)}
    config = {"persistent": persistent}
    run(LOADS_AND_STORES, ops.gemm, *operands(130, 136, 72, groups=3), **terms, config=config)


def test_a_batch_in_a_given_order():
    a, b = operands(130, 136, 72, groups=3)
    run(LOADS_AND_STORES, ops.gemm, a, b, group_order=indices([2, 0, 1]), sm_count=1)


@pytest.mark.parametrize("shared", [0, 1])
def test_an_operand_that_the_batch_shares(shared):
    pair = list(operands(40, 48, 72, groups=3))
    pair[shared] = pair[shared][:1].expand(3, -1, -1)
    run(LOADS_AND_STORES, ops.gemm, *pair)


def test_a_batch_whose_matrices_interleave():
    a, out = randn(40, 3, 72).transpose(0, 1), poisoned(40, 3, 48).transpose(0, 1)
    run(LOADS_AND_STORES, ops.gemm, a, randn(3, 72, 48, scale=0.1), out=out)


def test_an_fp32_result():
    out = poisoned(130, 132, dtype=torch.float32)
    run(LOADS_AND_STORES, ops.gemm, *operands(130, 132, 72), out=out, tile=(128, 256, 64))


@pytest.mark.parametrize(
    ("n", "layout"), [(133, {}), (136, {"major": "col"}), (136, {"offset": 1}), (136, {"align": 3})]
)
def test_results_that_tma_cannot_write(n, layout):
    run(LOADS, ops.gemm, *operands(130, n, 72), out=poisoned(130, n, **layout))


def test_accumulating_in_place():
    c = randn(130, 136)
    run(LOADS, ops.gemm, *operands(130, 136, 72), c=c, out=c, beta=0.5, sm_count=1)


@pytest.mark.parametrize("splits", [2, 5])
def test_split_k(splits):
    a, b = operands(130, 136, 200, groups=2)
    run(LOADS, ops.gemm, a, b, bias=randn(136), config={"split_k": splits})


def test_a_symmetric_product():
    out = run(LOADS, ops.gemm_symmetric, randn(264, 72, scale=0.3))
    assert torch.equal(out, out.T)


@pytest.mark.parametrize(
    ("activation", "interleave", "descriptors"),
    [
        ("gelu", None, LOADS),
        ("swiglu", 1, LOADS),
        ("swiglu", 32, POINTERS),
        ("swiglu", None, POINTERS),
    ],
)
def test_activations(activation, interleave, descriptors):
    terms = {"bias": randn(192), "gate_interleave": interleave}
    run(descriptors, ops.gemm_act, *operands(130, 192, 72), activation, **terms)


def test_a_gated_backward_epilogue():
    terms = {"row_scale": factors(130), "amax": factors(1)}
    run(LOADS, ops.gemm_dact, *operands(130, 136, 72), randn(130, 272), "swiglu", **terms)


@pytest.mark.parametrize(
    "a",
    [
        pytest.param(lambda: randn(40, 72, offset=1), id="off its boundary"),
        pytest.param(lambda: randn(40, 72, align=3), id="odd stride"),
        pytest.param(lambda: randn(40, 144)[:, ::2], id="no unit stride"),
        pytest.param(lambda: randn(1, 72).expand(40, 72), id="expanded rows"),
        pytest.param(lambda: randn(384).unfold(0, 72, 8), id="overlapping rows"),
        pytest.param(lambda: randn(40, 0), id="empty"),
    ],
)
def test_operands_that_tma_cannot_read(a):
    a = a()
    run(POINTERS, ops.gemm, a, randn(a.shape[1], 48, scale=0.1))


@pytest.mark.gpu
def test_a_new_thread_can_encode_descriptors():
    a, b = operands(256, 256, 64)
    config, out = GemmConfig(tile_m=128, tile_n=128), poisoned(256, 256)
    expected = ops.gemm(a, b, out=out, backend="triton", config=config).clone()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.gemm, a, b, out=out.zero_(), backend="triton", config=config).result()
    assert torch.equal(out, expected)


@pytest.mark.skipif(GPU, reason="pretends to be on Blackwell")
@pytest.mark.parametrize(
    ("m", "n", "k", "descriptors"),
    [(8, 256, 256, POINTERS), (136, 136, 512, LOADS), (256, 256, 256, LOADS_AND_STORES)],
)
def test_on_blackwell_only_matrices_of_128_kib_have_descriptors(m, n, k, descriptors, monkeypatch):
    pretend_to_be_on(monkeypatch, replace(DEVICES["sm_100"], sm_count=2))
    run(descriptors, ops.gemm, *operands(m, n, k))
