"""Every MMA form, tile and cluster of the Blackwell kernel, on Blackwell or in the emulator."""

from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from hybrid._backends.cute import sm100 as cute_sm100
from hybrid._backends.cute.sm100.heuristic import DEFAULTS
from hybrid._core.device import describe
from tests import reference
from tests.helpers import (
    DEVICE,
    assert_same_bits,
    check,
    cumulative,
    factors,
    indices,
    operands,
    poisoned,
    randn,
)
from tests.ops.quantized_gemm import cases

from .sm100_families import flashinfer_call, with_e8m0_scales

pytestmark = pytest.mark.gpu

# With 4 SMs, every CTA runs several tiles; K has more blocks than any config has stages.
FEW_SMS = {"ran": "cute_sm100", "sm_count": 4}
M, N, K = 541, 584, 648
LENGTHS = [0, 1, 290, 64, 0, 129]


@pytest.fixture(autouse=True)
def _on_blackwell():
    if reason := cute_sm100.unavailable(describe(DEVICE)):
        pytest.skip(reason)
    with hybrid.use_backend("cute_sm100"):
        yield


def tile(m, n, cluster_m=None, cluster_n=1):
    cluster_m = cluster_m or m // 128
    return GemmConfig(tile_m=m, tile_n=n, cluster_m=cluster_m, cluster_n=cluster_n, split_k=1)


def each(*configs):
    names = [f"{c.tile_m}x{c.tile_n}-{c.cluster_m}x{c.cluster_n}" for c in configs]
    return pytest.mark.parametrize("config", configs, ids=names)


MULTICAST = [tile(128, 128, 2, 2), tile(256, 128, 4, 1), tile(256, 256, 2, 2), tile(128, 256, 1, 4)]
one_and_two_ctas = each(tile(128, 128), tile(256, 256))


@each(*DEFAULTS, *MULTICAST, tile(256, 192))
@pytest.mark.parametrize("majors", [("row", "col"), ("col", "row")], ids="-".join)
def test_product(config, majors):
    m, n = (M, N) if majors[0] == "row" else (N, M)
    a, b = operands(m, n, K - 5, groups=2, majors=majors)
    out = poisoned(2, m, n, major=majors[0])
    check(ops.gemm, a, b, out=out, config=replace(config, split_k=1), **FEW_SMS)


@one_and_two_ctas
@pytest.mark.parametrize(("interleave", "major"), [(None, "col"), (None, "row"), (1, "col")])
def test_gated_forward(config, interleave, major):
    a, b = operands(M, 2 * 328, K, majors=("row", major))
    call = {"bias": randn(2 * 328), "gate_interleave": interleave, "amax": factors(1) * 0}
    check(ops.gemm_act, a, b, "swiglu_oai", config=config, **call, **FEW_SMS)


@one_and_two_ctas
def test_gathered_gated_backward(config):
    rows = sum(LENGTHS) + 5
    a, b = randn(97, K), randn(len(LENGTHS), K, N, scale=K**-0.5)
    call = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": indices(range(rows)) * 7 % 97}
    call |= {"row_scale": factors(rows), "config": config}
    check(ops.gemm_dact, a, b, randn(rows, 2 * N), "swiglu", **call, **FEW_SMS)


@one_and_two_ctas
@pytest.mark.parametrize("gather", [False, True])
def test_weight_gradient_with_empty_groups(config, gather):
    depth = sum(LENGTHS) + 5
    a, b = operands(M, 328, depth, majors=("col", "row"))
    groups = {"a_idx": indices(range(depth)) * 7 % depth} if gather else {}
    check(ops.gemm, a, b, cu_seqlens_k=cumulative(LENGTHS), config=config, **groups, **FEW_SMS)


@one_and_two_ctas
def test_symmetric(config):
    result = check(ops.gemm_symmetric, randn(2, N, K, scale=K**-0.25), config=config, **FEW_SMS)
    assert_same_bits(result, result.mT)


def depth_of(format):
    """More than 8 stages, and a last one that ends inside an atom of scales."""
    return 2336 if "fp4" in format else 1184


@each(tile(128, 128), tile(128, 256), tile(256, 128), tile(256, 256))
@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "mxfp4", "nvfp4"])
def test_quantized_product(config, format):
    k = depth_of(format)
    a, b = cases.rows_of(format, 2, M, k), cases.weights(format, 2, N, k)
    cases.check(ops.gemm, a, b.mT, alpha=0.5, config=config, **FEW_SMS)


@each(*MULTICAST)
def test_multicast_scales_and_signals(config):
    k, lengths = depth_of("nvfp4"), indices([0, 300, 129])
    a, b = cases.rows_of("nvfp4", 3, 300, k), cases.weights("nvfp4", 3, N, k)
    cases.poison_rows(a, indices(range(300)) >= lengths[:, None])
    call = {"masked_m": lengths, "signals": torch.zeros_like(lengths), "alpha": factors(3)}
    cases.check(ops.gemm, a, b.mT, config=config, **call, **FEW_SMS)
    assert call["signals"].tolist() == [FEW_SMS["sm_count"]] * 3


@each(tile(128, 256), tile(256, 256))
@pytest.mark.parametrize("formats", [("mxfp8_e5m2", "mxfp8"), ("fp8_tensor", "fp8_row")])
def test_grouped_gates_and_ups_have_their_own_scales(config, formats):
    a = cases.rows_of(formats[0], sum(LENGTHS) + 5, 416)
    b = cases.weights(formats[1], len(LENGTHS), 2 * 168, 416)
    call = {"cu_seqlens_m": cumulative(LENGTHS), "config": config}
    cases.check(ops.gemm_act, a, b.mT, "swiglu", **call, **FEW_SMS)


@pytest.mark.parametrize("c_dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(("format", "hints"), [("mxfp8", (128, 1)), ("nvfp4", (256, 2))])
def test_flashinfer_operands_in_place(format, hints, c_dtype):
    a, b = cases.rows_of(format, 2, 300, 320), cases.weights(format, 2, 272, 320)
    call, out = flashinfer_call(a, b, indices([300, 7]), c_dtype, *hints)
    assert [step.backend for step in hybrid.explain(call).steps] == ["cute_sm100"]
    call()
    exact = cases.values(a) @ cases.values(b).mT
    exact[1, 7:] = 0
    reference.assert_accurate(out.float(), exact, exact.float().to(out.dtype).float(), depth=320)


def test_split_k_of_block_scaled_operands():
    k = depth_of("nvfp4")
    a, b = cases.rows_of("nvfp4", 37, k), cases.weights("nvfp4", N, k)
    cases.check(ops.gemm, a, b.T, bias=randn(N), config=GemmConfig(split_k=3), **FEW_SMS)


@each(tile(128, 64), tile(256, 128))
@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_1x128"])
def test_fp32_block_scales_are_promoted(config, format):
    """K has more tiles than the ring of scales has entries."""
    k = 26 * 128 + 48
    a, b = cases.rows_of("fp8_1x128", 2, 300, k), cases.weights(format, 2, 328, k)
    cases.check(ops.gemm, a, b.mT, config=config, **FEW_SMS)


@pytest.mark.parametrize(
    "formats", [("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row"), ("mxfp8", "mxfp8")], ids=min
)
def test_quantized_rows_are_gathered_with_their_scales(formats):
    rows = sum(LENGTHS) + 5
    a, b = cases.rows_of(formats[0], 97, 1280), cases.weights(formats[1], len(LENGTHS), 512, 1280)
    call = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": indices(range(rows)) * 7 % 97}
    config = GemmConfig(tile_m=256, cluster_n=1)
    cases.check(ops.gemm_act, a, b.mT, "swiglu", config=config, **call, **FEW_SMS)


@each(tile(128, 128), tile(256, 128))
@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp8"])
def test_quantized_weight_gradient(config, format):
    """Groups start and end inside blocks, and the unused tail has NaN for scales."""
    a, b = cases.rows_of(format, 300, 640), cases.weights(format, 328, 640)
    for scales in (a.scales, b.scales):
        scales.view(torch.uint8)[:, scales.view(torch.uint8).shape[1] * 4 // 5 :] = 255
    cases.check(ops.gemm, a, b.T, cu_seqlens_k=cumulative(LENGTHS), config=config, **FEW_SMS)


@each(tile(128, 64), tile(256, 128, 2, 2))
def test_cluster_launch_control(config):
    """A dynamic schedule on the whole GPU. It also asks the driver how many clusters fit."""
    a, b = operands(M, N, 136, groups=3)
    static, dynamic = (
        check(ops.gemm, a, b, config=replace(config, dynamic=dynamic), ran="cute_sm100")
        for dynamic in (False, True)
    )
    assert_same_bits(dynamic, static)


@pytest.mark.parametrize("k", [640, 592])
def test_e8m0_scales_of_128_blocks_take_the_block_scaled_mma(k):
    """Promotion has no tile this wide."""
    a, b = (with_e8m0_scales(*x, k) for x in [("fp8_1x128", 2, M), ("fp8_128x128", 2, 328)])
    cases.check(ops.gemm, a, b.mT, config=tile(256, 256), **FEW_SMS)
