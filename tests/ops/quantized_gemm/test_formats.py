"""Every format, in every grouping and epilogue, against float64 on the dequantized inputs."""

import pytest
import torch

import hybrid
from hybrid import QuantizedTensor, ops
from hybrid._core.formats import NAMES
from tests import reference
from tests.helpers import (
    DEVICE,
    GPU,
    assert_same_bits,
    cumulative,
    factors,
    indices,
    poisoned,
    randn,
)

from .cases import OUT, check, poison_rows, quantized, rows_of, values, weights

MIXED = [("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_tensor"), ("mxfp8", "mxfp4")]
GROUPED = [("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4"), (None, "mxfp4"), (None, "fp8_128x128")]
LENGTHS = [3, 0, 21, 1, 0, 9]


@pytest.mark.parametrize(("a", "b"), [*((name, name) for name in NAMES), *MIXED])
def test_both_quantized(backend, a, b):
    check(ops.gemm, quantized(a, 139, 384), weights(b, 168, 384).T, ran=backend)


@pytest.mark.parametrize("format", NAMES)
def test_weights_only(backend, format):
    check(ops.gemm, randn(13, 384), weights(format, 168, 384).T, ran=backend)


@pytest.mark.parametrize(("a", "b"), GROUPED)
@pytest.mark.sanitize
def test_row_groups(backend, a, b):
    groups, total = len(LENGTHS), sum(LENGTHS)
    x = rows_of(a, total + 5, 256)
    poison_rows(x, torch.arange(total + 5, device=DEVICE) >= total)
    terms = {"alpha": factors(groups), "bias": randn(groups, 136), "out": poisoned(total + 5, 136)}
    w = weights(b, groups, 136, 256).mT
    check(ops.gemm, x, w, cu_seqlens_m=cumulative(LENGTHS), **terms, ran=backend)


@pytest.mark.parametrize(("a", "b"), GROUPED)
def test_gather_and_gate(backend, a, b):
    a_idx = torch.randint(11, (sum(LENGTHS) + 2,), device=DEVICE, dtype=torch.int32)
    a_idx[4], a_idx[7] = -1, 11
    groups = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": a_idx}
    w = weights(b, len(LENGTHS), 192, 256).mT
    check(ops.gemm_act, rows_of(a, 11, 256), w, "swiglu", **groups, ran=backend)


@pytest.mark.parametrize(("a", "b"), [("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4")])
@pytest.mark.parametrize("capacity", [24, 200])
def test_masked_with_signals(backend, a, b, capacity):
    masked_m, signals = indices([capacity, 0, capacity // 3]), indices([0, 0, 0])
    x = quantized(a, 3, capacity, 256)
    poison_rows(x, torch.arange(capacity, device=DEVICE) >= masked_m[:, None])
    w = weights(b, 3, 136, 256).mT
    check(ops.gemm, x, w, masked_m=masked_m, signals=signals, sm_count=4, ran=backend)
    assert signals.tolist() == [4, 4, 4]


def test_batches_have_their_own_global_scales(backend):
    a, b = quantized("nvfp4", 3, 9, 80), weights("nvfp4", 3, 40, 80).mT
    assert len(set(b.global_scale.tolist())) == 3
    check(ops.gemm, a, b, alpha=0.75, ran=backend)
    check(ops.gemm, a, b[1], alpha=0.75, ran=backend)
    check(ops.gemm, a[2], b, alpha=0.75, ran=backend)


@pytest.mark.parametrize(("a", "b"), [("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp8")])
def test_dact(backend, a, b):
    x, w = quantized(a, 70, 256), weights(b, 128, 256).T
    check(ops.gemm_dact, x, w, randn(70, 256), "swiglu", row_scale=factors(70), ran=backend)


def test_gpt_oss_layout(backend):
    """K is 90 blocks there: rows of scales are not whole words, and the last step is partial."""
    w, bias = weights("mxfp4", 2, 144, 320).mT, randn(2, 144)
    terms = {"gate_interleave": 1, "bias": bias, "cu_seqlens_m": cumulative([5, 2])}
    check(ops.gemm_act, randn(7, 320), w, "swiglu_oai", **terms, ran=backend)


@pytest.mark.parametrize("tile_m", [16, 32, 64, 128])
def test_each_fp4_tile_with_split_k(tile_m):
    tile_n, tile_k = 256 if tile_m == 128 else 128, 256 if tile_m < 64 else 128
    if GPU and torch.cuda.get_device_properties(0).shared_memory_per_block_optin < 160 << 10:
        tile_n = tile_k = 128
    config = hybrid.GemmConfig(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, split_k=2)
    x, w = randn(tile_m - 3, 2688 if GPU else 640), weights("mxfp4", 264, 2688 if GPU else 640).T
    first = check(ops.gemm, x, w, config=config, backend="triton", ran="triton")
    assert_same_bits(ops.gemm(x, w, config=config, backend="triton", **OUT), first)


@pytest.mark.parametrize(
    ("a", "b", "tile_m"),
    [("fp8_1x128", "fp8_128x128", 128), ("nvfp4", "nvfp4", 64), ("mxfp8", "mxfp4", 64)],
)
def test_tall_triton_tiles(a, b, tile_m):
    masked_m, x = indices([139, 70]), quantized(a, 2, 139, 384)
    poison_rows(x, torch.arange(139, device=DEVICE) >= masked_m[:, None])
    options = {
        "config": hybrid.GemmConfig(tile_m=tile_m, tile_n=128, tile_k=128),
        "backend": "triton",
    }
    check(ops.gemm, x, weights(b, 2, 168, 384).mT, masked_m=masked_m, **options, ran="triton")


def test_partial_blocks_of_a_checkpoint(backend):
    whole = weights("fp8_128x128", 256, 256)
    w = QuantizedTensor(whole.data[:200, :208], whole.scales, "fp8_128x128")
    check(ops.gemm, randn(13, 208), w.T, ran=backend)
    check(ops.gemm, randn(13, 200), w, ran=backend)  # square blocks serve either way round


def test_strided_bytes(backend):
    q = weights("mxfp4", 40, 128)
    data = torch.zeros(40, 131, dtype=torch.uint8, device=DEVICE)[:, 1:129:2].copy_(q.data)
    w = QuantizedTensor(data, q.scales.T.contiguous().T, "mxfp4")
    check(ops.gemm, randn(13, 128), w.T, ran=backend)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_every_element_and_scale_decodes_exactly(backend, format):
    """Rows of the identity pick single weights, across the whole range of the scales."""
    k, per_byte = 256, 1 if format == "mxfp8" else 2
    data = (torch.arange(256 * k // per_byte, device=DEVICE).reshape(256, -1) * 7) % 251
    data = data.masked_fill(data == 0x7F, 0xFE).to(torch.uint8)
    codes = torch.arange(256, device=DEVICE)
    # Beyond these the product would leave fp32's normal range, or e4m3 would be NaN.
    codes = codes % 127 if format == "nvfp4" else codes.clamp(12, 244)
    scales = codes[:, None].repeat(1, k // (16 if format == "nvfp4" else 32)).to(torch.uint8)
    w = QuantizedTensor(data, scales, format)
    eye = torch.eye(k, dtype=torch.bfloat16, device=DEVICE)
    got = ops.gemm(eye[torch.arange(0, k, 17)], w.T, out_dtype=torch.float32)
    assert torch.equal(got.double(), values(w).T[::17])


def test_a_nan_scale_reaches_only_its_column(backend):
    w = weights("mxfp4", 168, 384)
    w.data[5] = 0x22  # with no zeros or signs, an infinite scale would give Inf instead
    w.scales[5, 3] = 255
    got = ops.gemm(randn(13, 384).abs_(), w.T, **OUT)
    assert got.isnan().all(0).nonzero().tolist() == [[5]] and got.isnan().sum() == 13


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_fp16_activations_with_weights_beyond_fp16(backend, format):
    x = randn(13, 384, dtype=torch.float16)
    w = quantized(format, 168, 384, scale=2.0**-30)
    check(ops.gemm, x, w.T, alpha=2.0**26, out_dtype=torch.float16, ran=backend)


def test_fp32_activations_keep_their_precision():
    x, w = randn(13, 128, dtype=torch.float32), weights("nvfp4", 40, 128).T
    exact = x.double() @ values(w)
    got = ops.gemm(x, w, backend="triton")
    reference.assert_accurate(got, exact, x @ values(w).float(), depth=128)


@pytest.mark.parametrize("shape", [(0, 32, 64), (5, 0, 64), (5, 32, 0), (1, 1, 32)])
def test_empty_and_single(shape):
    m, n, k = shape
    a, b = quantized("mxfp8", m, k), quantized("mxfp8", n, k).T
    check(ops.gemm, a, b, backend="triton", ran="triton")
    check(ops.gemm, a, b, ran=None)
