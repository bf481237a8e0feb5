"""int4's quantizer and dequantizer, and scales that are rounded to powers of two."""

import math

import pytest
import torch

from hybrid import QuantizedTensor, ops
from tests.helpers import DEVICE
from tests.ops.quantized_gemm.cases import quantized

from . import reference

each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


@each_backend
@pytest.mark.parametrize(
    ("group", "k", "dtype", "dim"),
    [
        (32, 288, torch.bfloat16, -1),
        (64, 192, torch.float16, -2),
        (128, 256, torch.float32, -1),
        (None, 302, torch.bfloat16, -1),
        (None, 134, torch.float16, -2),
    ],
)
def test_quantize_rounds_to_the_nearest_code(backend, group, k, dtype, dim):
    x = torch.randn(2, 7, k, device=DEVICE).to(dtype)
    x[0, 0], x[0, 1, 5], x[0, 2, -1] = 0, math.nan, math.inf
    x[0, 3] *= 2**-20
    x[0, 4] = torch.arange(k, device=DEVICE) % 29 / 2 - 7  # ties
    given = x if dim == -1 else x.mT.contiguous()
    q = ops.quantize(given, "int4", dim=dim, group_size=group, backend=backend)
    assert (q.shape, q.scales.dtype, q.zero_points) == (given.shape, dtype, None)

    q = q if dim == -1 else q.mT
    blocks = x.cpu().double().unflatten(-1, (-1, group or k))
    amax = blocks.abs().amax(-1, keepdim=True).nan_to_num(math.nan, math.nan)
    smallest = 2.0**-24 if dtype is torch.float16 else 2.0**-126
    scales = (amax / 7).float().clamp(min=smallest).to(dtype)
    codes = ((blocks / scales).float().round().clamp(-7, 7).nan_to_num(0) + 8).flatten(-2).byte()
    torch.testing.assert_close(q.scales.cpu(), scales[..., 0], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(q.data.cpu(), codes[..., ::2] + 16 * codes[..., 1::2])


@each_backend
@pytest.mark.parametrize("format", ["int4", "int4 128 float16 zeros", "int4 row float32 zeros"])
def test_dequantize(backend, format):
    q = quantized(format, 2, 3, 37, 384)
    across = [None if t is None else t.mT.contiguous() for t in (q.data, q.scales, q.zero_points)]
    column_major = QuantizedTensor(*across[:2], "int4", dim=-2, zero_points=across[2])
    for each in (q, q.mT[1], column_major):
        values = each.dequantize(torch.float32, backend=backend)
        reference.assert_same_values(values, reference.dequantize(each))


@each_backend
@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_1x128", "fp8_128x128"])
def test_scales_round_up_to_powers_of_two(backend, format):
    x = torch.randn(4, 130, 200, device=DEVICE)
    x[1], x[2, 0, 0], x[3, 0, 0] = 0, 448 * 8, math.nan
    q = ops.quantize(x, format, scale_rounding="power_of_two", backend=backend)
    scales = 2 ** reference.quantize(x, format)[1].double().log2().ceil()
    torch.testing.assert_close(q.scales.cpu(), scales.float(), rtol=0, atol=0, equal_nan=True)
    elements = (x.cpu() / reference._spread(scales, format, 130, 200)).to(torch.float8_e4m3fn)
    assert torch.equal(reference.raw(q.data[:3]), reference.raw(elements[:3]))


def wrap(scales=(4, 2), zeros=None, format="int4"):
    return QuantizedTensor(
        torch.zeros(4, 32, dtype=torch.uint8), torch.ones(scales), format, zero_points=zeros
    )


ERRORS = {
    "group_size is 48": lambda: ops.quantize(torch.ones(2, 96), "int4", group_size=48),
    "x has 96 values .* multiple of 128": lambda: ops.quantize(torch.ones(2, 96), "int4"),
    "x has 7 values .* multiple of 2": lambda: ops.quantize(torch.ones(2, 7), "int4", group_size=7),
    "group_size is 32": lambda: ops.quantize(torch.ones(2, 32), "mxfp4", group_size=32),
    "scale_rounding is 'power_of_two'": lambda: ops.quantize(
        torch.ones(2, 32), "nvfp4", scale_rounding="power_of_two"
    ),
    r"has shape \(4, 4\); expected \(4, 1\) or \(4, 2\)": lambda: wrap((4, 4)),
    r"zero_points has shape \(2, 4\)": lambda: wrap(zeros=torch.ones(2, 4).byte()),
    "zero_points has dtype torch.int32": lambda: wrap(zeros=torch.ones(4, 2).int()),
    "zero_points is given": lambda: wrap((4, 1), torch.ones(4, 1).byte(), "fp8_row"),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError), match=message):
        ERRORS[message]()
