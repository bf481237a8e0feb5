"""The formats from their definitions, in float64 on the CPU. Nothing here comes from hybrid."""

import math

import torch

# name: element, scale, block rows, block columns
FORMATS = {
    "fp8_tensor": ("e4m3", "fp32", None, None),
    "fp8_row": ("e4m3", "fp32", 1, None),
    "fp8_1x128": ("e4m3", "fp32", 1, 128),
    "fp8_128x128": ("e4m3", "fp32", 128, 128),
    "mxfp8": ("e4m3", "e8m0", 1, 32),
    "mxfp8_e5m2": ("e5m2", "e8m0", 1, 32),
    "mxfp4": ("e2m1", "e8m0", 1, 32),
    "nvfp4": ("e2m1", "e4m3", 1, 16),
}
_BYTES = torch.arange(256, dtype=torch.uint8)
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
VALUES = {  # of each code
    "e4m3": _BYTES.view(torch.float8_e4m3fn).double(),
    "e5m2": _BYTES.view(torch.float8_e5m2).double(),
    "e2m1": torch.cat((_E2M1, -_E2M1)),
    "e8m0": torch.tensor([2.0**e for e in range(-127, 128)] + [math.nan], dtype=torch.float64),
}


def raw(tensor):
    """On the CPU, and as bytes if it has one-byte elements."""
    return (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor).cpu()


def magnitudes(encoding):
    positive = VALUES[encoding][: len(VALUES[encoding]) // 2]
    return positive[positive.isfinite()]


def midpoints(encoding):
    return (magnitudes(encoding)[1:] + magnitudes(encoding)[:-1]) / 2


def _fp32(x):
    return x.float().double()


def _encode(x, encoding):
    """The nearest code, the even one of two that are as near."""
    size = x.abs().contiguous()
    below, above = (torch.bucketize(size, midpoints(encoding), right=r) for r in (False, True))
    codes = torch.where(below % 2 == 0, below, above) + x.signbit() * len(VALUES[encoding]) // 2
    return codes.masked_fill(x.isnan(), 0 if encoding == "e2m1" else 0x7F)


def _block_of(extent, block):
    return torch.arange(extent) // (block or max(extent, 1))


def _spread(scales, format, rows, cols):
    height, width = FORMATS[format][2:]
    return scales[..., _block_of(rows, height), :][..., _block_of(cols, width)]


def _amax(size, dim, block):
    size = size.movedim(dim, -1)
    extent = size.shape[-1]
    out = size.new_zeros(*size.shape[:-1], -(-extent // block) if block else 1)
    index = _block_of(extent, block).expand(size.shape)
    return out.scatter_reduce(-1, index, size, "amax").movedim(-1, dim)


def quantize(x, format, rounding="up"):
    """Raw data, scales and global scale, with blocks along the last dimension."""
    element, scale, height, width = FORMATS[format]
    x, largest, outer = x.cpu().double(), magnitudes(element)[-1], None
    size = x.abs().nan_to_num(math.inf, math.inf)
    amax = _amax(_amax(size, -1, width), -2, height)
    amax[amax.isinf()] = math.nan
    if scale == "fp32":
        divisors = _fp32(amax / largest).clamp(min=2.0**-126)
        scales = divisors.float().masked_fill(amax.isnan(), math.nan)
    elif scale == "e8m0":
        powers = VALUES["e8m0"][:-1]
        if rounding == "up":
            codes = torch.bucketize(amax.contiguous(), largest * powers)
        else:
            top = 2 ** math.floor(math.log2(largest))
            codes = (torch.bucketize(amax.contiguous(), top * powers, right=True) - 1).clamp(min=0)
        codes[amax.isnan()] = 255
        scales, divisors = codes.to(torch.uint8), VALUES["e8m0"][codes]
    else:
        peak = _amax(_amax(size.nan_to_num(posinf=0), -1, None), -2, None)
        outer = _fp32(peak / (6 * 448)).clamp(min=2.0**-126)
        codes = _encode(_fp32(amax / _fp32(6 * outer)), "e4m3").clamp(min=1)
        scales, divisors = codes.to(torch.uint8), _fp32(VALUES["e4m3"][codes] * outer)
        outer = outer[..., 0, 0].float()
    codes = _encode(_fp32(x / _spread(divisors, format, *x.shape[-2:])), element)
    if element == "e2m1":
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return codes.to(torch.uint8), scales, outer


def dequantize(q):
    """The values of a QuantizedTensor, exactly."""
    if q.block_dim == -2:
        return dequantize(q.mT).mT
    codes, scales = raw(q.data).long(), raw(q.scales)
    if codes.shape != q.shape:
        codes = torch.stack((codes % 16, codes // 16), -1).flatten(-2)
    if q.format == "int4":
        group = _block_of(q.shape[-1], q.shape[-1] // max(scales.shape[-1], 1))
        zeros = 8 if q.zero_points is None else q.zero_points.cpu().long()[..., group]
        return (codes - zeros) * scales.double()[..., group]
    element, scale = FORMATS[q.format][:2]
    encoding = "e8m0" if scale == "fp32" else scale
    scales = scales.double() if scales.is_floating_point() else VALUES[encoding][scales.long()]
    values = VALUES[element][codes] * _spread(scales, q.format, *codes.shape[-2:])
    if q.global_scale is not None:
        values = values * q.global_scale.cpu().double()[..., None, None]
    return values


def assert_same_values(got, exact):
    """That `got` is `exact` rounded to fp32 and then to its own dtype, signs of zero included."""
    got, expected = got.cpu(), exact.float().to(got.dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())
