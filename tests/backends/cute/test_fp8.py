"""The Hopper kernel on FP8 tensor cores: every tile, with scales by block and by row."""

from dataclasses import replace

import pytest
import torch

from hybrid import GemmConfig, explain, ops
from hybrid._backends.cute.sm90.heuristic import FP8_DEFAULTS, PLAIN_FP8_DEFAULTS
from tests.helpers import Guard, cumulative, factors, indices, poisoned, randn
from tests.ops.quantized_gemm.cases import check, poison_rows, quantized, values, weights

from .test_configs import FEW_SMS, LENGTHS, M, each, pytestmark, tile  # noqa: F401

# 21 blocks of K: two whole runs of scales and a short one, and more than their ring holds.
K = 21 * 128
BLOCKS, ROWS = ("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row")
# Narrow tiles, and tiles whose edges fall inside blocks of b's scales.
WIDTHS = [replace(tile(128, n, (1, 1), False), tile_k=128) for n in (64, 96, 160, 192)]
TILES = list(dict.fromkeys(FP8_DEFAULTS + WIDTHS))
UNCLUSTERED = [config for config in TILES if config.cluster_m == config.cluster_n == 1]


def pairs(*formats):
    return pytest.mark.parametrize("formats", formats, ids="-".join)


@each(list(dict.fromkeys(TILES + PLAIN_FP8_DEFAULTS)))
@pairs(BLOCKS, ROWS)
def test_product(config, formats):
    a, w = quantized(formats[0], 2, M, K), weights(formats[1], 2, 904, K)
    check(ops.gemm, a, w.mT, out=poisoned(2, M, 904), config=replace(config, split_k=1), **FEW_SMS)


@each(UNCLUSTERED)
@pairs(BLOCKS, ("fp8_1x128", "fp8_1x128"), ROWS)
def test_gathered_and_gated(config, formats):
    """The ups start in the middle of a block of 128 columns, and some indices are of no row."""
    a, w = quantized(formats[0], 97, 1152), weights(formats[1], len(LENGTHS), 2 * 320, 1152)
    a_idx = indices(range(sum(LENGTHS))) * 7 % 99 - 1
    groups = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": a_idx}
    check(ops.gemm_act, a, w.mT, "swiglu", config=config, **groups, **FEW_SMS)


@pairs(
    BLOCKS,
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_tensor"),
    ("fp8_tensor", "fp8_row"),
    ("fp8_1x128", "fp8_row"),
    ("fp8_row", "fp8_128x128"),
)
@pytest.mark.parametrize("split_k", [1, 3])
def test_mixed_scales(formats, split_k):
    a, w = quantized(formats[0], 2, 141, K - 16), weights(formats[1], 2, 264, K - 16)
    config = GemmConfig(tile_m=128, tile_n=128, split_k=split_k)
    check(ops.gemm, a, w.mT, config=config, ran="cute_sm90")


@pytest.mark.sanitize
@each([replace(WIDTHS[-1], tile_n=n, cluster_m=2) for n in (128, 256)])
def test_row_scales_of_masked_groups_among_nans(config):
    """Some of these lengths make a pair of CTAs share out a group's last rows."""
    lengths = indices([64, 65, 128, 129, 256 + 65, 0, 100])
    a, w = quantized("fp8_row", 7, 400, 256), weights("fp8_row", 7, 328, 256)
    poison_rows(a, torch.arange(400, device="cuda") >= lengths[:, None])
    amax, call = torch.zeros(7, device="cuda"), {"masked_m": lengths, "config": config, **FEW_SMS}
    _, y = check(ops.gemm_act, a, w.mT, "silu", amax=amax, alpha=factors(7), **call)
    assert torch.equal(amax, y.abs().amax((1, 2)).float())
    check(ops.gemm_dact, a, w.mT, randn(7, 400, 656), "swiglu", row_scale=factors(7, 400), **call)


def test_row_scales_and_a_quantized_result():
    a, w = quantized("fp8_row", 150, K), weights("fp8_row", 768, K)
    call = {"quantize_to": "fp8_1x128", "store_preact": False, "config": GemmConfig(tile_n=256)}
    (step,) = explain(ops.gemm_act, a, w.T, "swiglu", **call).steps
    assert step.backend == "cute_sm90"
    _, got = ops.gemm_act(a, w.T, "swiglu", **call)
    gate, up = (values(a) @ values(w).T).chunk(2, -1)
    exact = torch.nn.functional.silu(gate) * up
    assert (values(got) - exact).norm() < 0.04 * exact.norm()  # e4m3's rounding


def _weight_gradient(formats, lengths, m=200, n=328):
    """The blocks after the last group's hold NaN, and so do the elements after it in its own."""
    k, total = -(-sum(lengths) // 128) * 128 + 128, sum(lengths)
    a, b = quantized(formats[0], m, k), weights(formats[1], n, k)
    for x in (a, b):
        x.data.view(torch.uint8)[:, total:] = 0x7F
        if x.format == "fp8_1x128":
            x.scales[:, -1] = torch.nan
    return a, b.T, {"cu_seqlens_k": cumulative(lengths), "ran": "cute_sm90", **FEW_SMS}


@each([tile(128, 256, (2, 1), False), tile(128, 192, (1, 1), False), tile(64, 128, (1, 1), True)])
@pytest.mark.sanitize
@pytest.mark.parametrize("lengths", [[256, 0, 1280, 128], [44, 1, 0, 83, 1300, 127, 129]])
def test_groups_along_k(config, lengths):
    a, b, call = _weight_gradient(("fp8_1x128", "fp8_1x128"), lengths)
    out, config = poisoned(len(lengths), 200, 328), replace(config, tile_k=128, split_k=1)
    check(ops.gemm, a, b, out=out, config=config, **call)


@pairs(BLOCKS, ROWS)
def test_split_groups_along_k(formats):
    a, b, call = _weight_gradient(formats, [700, 44], 100, 120)
    check(ops.gemm, a, b, config=GemmConfig(tile_m=128, tile_n=128, split_k=3), **call)


@pytest.mark.parametrize("grouped", [False, True])
def test_adding_in_place_gives_the_bits_of_a_separate_c(grouped):
    a, b, call = _weight_gradient(("fp8_1x128", "fp8_1x128"), [256, 0, 300])
    if not grouped:
        a, b, call = quantized("fp8_1x128", 3, 200, 256), weights("fp8_1x128", 328, 256).T, {}
    call = {"ran": "cute_sm90"} | call
    total = randn(3, 200, 328, dtype=torch.float32)
    expected = check(ops.gemm, a, b, c=total, out=poisoned(3, 200, 328, dtype=total.dtype), **call)
    guard, _ = Guard(total), call.pop("ran")
    assert torch.equal(ops.gemm(a, b, c=total, out=total, **call), expected)
    guard.assert_intact()
