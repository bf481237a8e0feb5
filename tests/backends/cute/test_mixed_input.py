"""Hopper's mixed-input kernel, which converts an FP4 or FP8 b in registers."""

from dataclasses import replace

import pytest
import torch

from hybrid import GemmConfig, QuantizedTensor, explain, ops
from hybrid._backends.cute.sm90.heuristic import (
    DENSE_MIXED_INPUT_DEFAULTS,
    FP4_DEFAULTS,
    FP8_WEIGHT_DEFAULTS,
)
from tests.helpers import assert_same_bits, cumulative, factors, indices, poisoned, randn
from tests.ops.quantized_gemm.cases import check, quantized, values, weights

from .test_configs import FEW_SMS, LENGTHS, each, pytestmark  # noqa: F401

formats = pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
# More stages than any ring holds. The short last one leaves rows of scales off word boundaries.
WHOLE, RAGGED = 21 * 256, 21 * 256 + 96
N = 840
# The tallest tile, whose stages hold half a word of scales, and a tile of each kind of MMA.
LOOPS = [
    GemmConfig(tile_m=m, tile_n=128, tile_k=k, cluster_m=1, cluster_n=1, split_k=1)
    for m, k in ((256, 64), (64, 128), (16, 256))
]


def decodes(op, a, b, *args, **kwargs):
    kwargs |= FEW_SMS
    rest = {name: value for name, value in kwargs.items() if name != "ran"}
    (step,) = explain(op, a, b, *args, **rest).steps
    assert step.problem.b_format
    return check(op, a, b, *args, **kwargs)


def picked(w, config, dtype=torch.bfloat16):
    """The kernel's values of a weight that is 64 deep, by multiplying it with the identity."""
    call = (torch.eye(64, dtype=dtype, device="cuda"), w.T)
    (step,) = explain(ops.gemm, *call, config=config).steps
    assert step.backend == "cute_sm90" and step.problem.b_format
    return ops.gemm(*call, config=config, out_dtype=torch.float32)


@pytest.mark.sanitize
@each(FP8_WEIGHT_DEFAULTS)
@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp8"])
def test_product_with_fp8_weights(config, format):
    a, w = randn(2, 141, RAGGED), weights(format, 2, N, RAGGED)
    decodes(ops.gemm, a, w.mT, out=poisoned(2, 141, N), config=replace(config, split_k=1))


@each(DENSE_MIXED_INPUT_DEFAULTS)
@pytest.mark.parametrize(("format", "split_k"), [("nvfp4", 1), ("fp8_128x128", 3)])
def test_heights_that_are_no_power_of_two(config, format, split_k):
    a, w = randn(341, RAGGED), weights(format, 848, RAGGED)
    decodes(ops.gemm_act, a, w.T, "swiglu", config=replace(config, split_k=split_k))


@pytest.mark.sanitize
@each(LOOPS)
@pytest.mark.parametrize("format", ["mxfp4", "fp8_1x128"])
def test_slices_of_k(config, format):
    """Some start in the middle of a word of scales, or of a block of 128."""
    a, w = randn(3, RAGGED), weights(format, 120, RAGGED)
    decodes(ops.gemm, a, w.T, config=replace(config, split_k=5))


@pytest.mark.sanitize
@each([*FP4_DEFAULTS, GemmConfig(tile_m=16, tile_n=256, tile_k=256)])
@pytest.mark.parametrize(("format", "k"), [("mxfp4", WHOLE), ("nvfp4", RAGGED)])
def test_product(config, format, k):
    a, w = randn(2, 141, k), weights(format, 2, N, k)
    decodes(ops.gemm, a, w.mT, out=poisoned(2, 141, N), config=replace(config, split_k=1))


@each(LOOPS)
@pytest.mark.parametrize(
    ("format", "interleave"),
    [("mxfp4", None), ("mxfp4", 1), ("mxfp4", 32), ("fp8_128x128", None), ("mxfp8", 1)],
)
def test_gathered_experts_with_a_gate(config, format, interleave):
    n, rows = 2 * (352 if interleave == 32 else 328), sum(LENGTHS) + 5
    a, w = randn(97, 1376), weights(format, len(LENGTHS), n, 1376)
    groups = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": indices(range(rows)) * 7 % 97}
    terms = {"bias": randn(len(LENGTHS), n), "row_scale": factors(rows), "c": randn(rows, n)}
    if format == "mxfp8" and config.tile_m == 256:  # its buffers would leave too few stages
        del terms["c"]
    decodes(
        ops.gemm_act,
        a,
        w.mT,
        "swiglu",
        gate_interleave=interleave,
        config=config,
        **terms,
        **groups,
    )


@pytest.mark.sanitize
@formats
def test_masked_groups_raise_amax_and_signal(format):
    a, w, lengths = randn(3, 40, 512), weights(format, 3, N, 512), [40, 0, 7]
    amax, signals = torch.zeros(3, device="cuda"), indices([0, 0, 0])
    masked = {"masked_m": indices(lengths), "alpha": factors(3)}
    _, y = decodes(ops.gemm_act, a, w.mT, "gelu_tanh", amax=amax, **masked)
    assert torch.equal(amax, y.abs().amax((1, 2)).float())
    decodes(ops.gemm, a, w.mT, signals=signals, out=poisoned(3, 40, N), **masked)
    assert signals.tolist() == [FEW_SMS["sm_count"]] * 3


@formats
def test_every_sm_with_a_quantized_a(format):
    """Without sm_count two CTAs share an SM, and here each has several tiles."""
    a, w = quantized(format, 9, 512), weights(format, 600 * 128, 512)
    first, second = explain(ops.gemm, a, w.T).steps
    assert first.what.startswith("dequantize a") and second.problem.b_format
    check(ops.gemm, a, w.T, ran="cute_sm90")


@formats
def test_split_k_and_a_column_major_result(format):
    a, w = randn(24, RAGGED), weights(format, N, RAGGED)
    call = {"bias": randn(N), "alpha": 0.5, "config": GemmConfig(split_k=5)}
    assert_same_bits(decodes(ops.gemm, a, w.T, **call), decodes(ops.gemm, a, w.T, **call))
    decodes(ops.gemm, a, w.T, out=poisoned(24, N, major="col"), config=GemmConfig(split_k=1))


@each(LOOPS[::2])
@formats
def test_every_element_under_every_scale_is_exact(config, format):
    """Column j has the scale whose byte is j. Each row of a picks one value of every column."""
    codes = (torch.arange(64) + torch.arange(64) // 16).remainder(16).byte().cuda()
    data = (codes[::2] | codes[1::2] << 4).repeat(256, 1)
    scales = torch.arange(256).byte().cuda()[:, None].repeat(1, 2 if format == "mxfp4" else 4)
    if format == "nvfp4":
        scales = scales.view(torch.float8_e4m3fn)
    w = QuantizedTensor(data, scales, format)
    exact = values(w).bfloat16().T
    got = picked(w, config)
    finite = exact.isfinite().all(0)
    assert finite.sum() >= 253 and got[:, ~finite].isnan().all()
    assert torch.equal(got[:, finite], exact[:, finite].float())
    if format == "nvfp4":
        assert torch.equal(picked(w, config, torch.float16)[:, finite], got[:, finite])


@each(LOOPS[::2])
@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "mxfp8_e5m2"])
def test_fp8_weights_are_their_values_in_bf16(config, format):
    """Column j holds the byte j, NaN included. The scales span e8m0's range."""
    dtype = torch.float8_e5m2 if "e5m2" in format else torch.float8_e4m3fn
    data = torch.arange(256).byte().cuda()[:, None].repeat(1, 64).view(dtype)
    scales = ((torch.arange(256) * 5 + 6) % 256).byte().cuda()[:, None].repeat(1, 2)
    w = QuantizedTensor(data, factors(256, 1) if format == "fp8_row" else scales, format)
    got, exact = picked(w, config), values(w).float().bfloat16().T
    finite = exact.isfinite().all(0)
    assert finite.sum() >= 230 and got[:, ~finite].isnan().all()
    assert torch.equal(got[:, finite], exact[:, finite].float())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8_1x128"])
@pytest.mark.parametrize("rows", [5, 200])
def test_fp16_activations(format, rows):
    """Only nvfp4 fits in fp16. For the others, a is cast."""
    a, w = randn(rows, 2688, dtype=torch.float16), weights(format, N, 2688)
    *cast, gemm = explain(ops.gemm, a, w.T).steps
    assert gemm.backend == "cute_sm90" and gemm.problem.b_format
    assert len(cast) == (format != "nvfp4")
    got, exact = ops.gemm(a, w.T), a.double() @ values(w).T
    assert got.dtype == torch.float16
    assert (got - exact).norm() < 2 ** (-8 if cast else -11) * exact.norm()


@pytest.mark.sanitize
@each(LOOPS[::2])
@pytest.mark.parametrize("offset", [1, 2, 3, 4])
def test_scales_that_are_a_view_among_nans(config, offset):
    w = weights("mxfp4", N, 352)
    wide = torch.full((N, 19), 255, dtype=torch.uint8, device="cuda")
    w = QuantizedTensor(w.data, wide[:, offset : offset + 11].copy_(w.scales), "mxfp4")
    amax = torch.zeros(1, device="cuda")
    _, y = decodes(ops.gemm_act, randn(5, 352), w.T, "relu", amax=amax, config=config)
    assert amax == y.max()


@each(LOOPS)
@pytest.mark.parametrize("activation", ["relu", "reglu"])
def test_one_large_scale_among_small_ones(config, activation):
    """Each matrix has it in another column, so that every warp meets it alone."""
    w = weights("mxfp4", 64, 256, 512)
    matrix = torch.arange(64, device="cuda")
    scales = w.scales.index_put(
        (matrix, 4 * matrix + matrix % 4, matrix % 16), matrix.byte() % 3 + 128
    )
    w = QuantizedTensor(w.data, scales, "mxfp4")
    decodes(ops.gemm_act, randn(64, 9, 512), w.mT, activation, config=config)
