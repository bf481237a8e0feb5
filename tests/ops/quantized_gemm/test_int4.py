"""int4 weights on every backend, and operands whose formats have different types of scale."""

import pytest
import torch

from hybrid import GemmConfig, QuantizedTensor, ops
from tests.helpers import GPU, indices, randn

from .cases import check, quantized, weights

FORMATS = ["int4", "int4 64 float16 zeros", "int4 128 float32 zeros", "int4 row float16"]


@pytest.mark.parametrize("format", FORMATS)
def test_dense(backend, format):
    w = weights(format, 72, 384)
    check(ops.gemm, randn(19, 384), w.T, bias=randn(72), backend=backend, ran=backend)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16][not GPU :])
@pytest.mark.parametrize("format", FORMATS[1:3])
def test_groups_in_steps_shorter_than_a_block(format, dtype):
    w, config = weights(format, 3, 64, 256), GemmConfig(tile_m=64, tile_k=64)
    a, groups = randn(80, 256).to(dtype), {"cu_seqlens_m": indices([0, 9, 9, 77])}
    options = {"config": config, "out_dtype": dtype, "backend": "triton"}
    check(ops.gemm_act, a, w.mT, "swiglu", **groups, **options, ran="triton")


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_parts_of_any_strides_and_an_odd_row(name):
    w = weights("int4 32 bfloat16 zeros", 40, 96)
    data, scales, zeros = (t.T.contiguous() for t in (w.data, w.scales, w.zero_points))
    w = QuantizedTensor(data, scales, "int4", dim=-2, zero_points=zeros)
    check(ops.gemm, randn(5, 96), w, backend=name, ran=name)
    w = weights("int4 row float32 zeros", 9, 70)
    check(ops.gemm, randn(5, 70), w.T, backend=name, ran=name)


def test_zero_points_reach_the_dequantizing_pass():
    w, groups = weights(FORMATS[1], 24, 128), {"cu_seqlens_k": indices([0, 50, 128])}
    check(ops.gemm, randn(16, 128), w.T, **groups, backend="triton", ran="triton")


@pytest.mark.parametrize(
    ("a_format", "b_format"),
    [
        ("fp8_1x128", "mxfp4"),
        ("fp8_128x128", "int4 64 float16 zeros"),
        ("fp8_row", "mxfp8"),
        ("mxfp8", "fp8_128x128"),
        ("nvfp4", "mxfp4"),
        ("nvfp4", "int4"),
        ("int4 32 bfloat16 zeros", "fp8_row"),
    ],
)
def test_any_two_formats(backend, a_format, b_format):
    a, w = quantized(a_format, 70, 320), weights(b_format, 40, 320)
    check(ops.gemm, a, w.T, backend=backend, ran=backend)
