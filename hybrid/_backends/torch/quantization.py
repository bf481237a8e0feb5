"""Quantization in plain PyTorch. Tensors are raw, with K last, and results are written in place."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid._core.formats import (
    DEFAULT_ZERO_POINT,
    E2M1,
    E4M3,
    E8M0,
    INT4,
    POWER_OF_TWO,
    Encoding,
    Format,
    format_of,
)

_SMALLEST_FP32_SCALE = 2.0**-126
_SMALLEST_FP16_SCALE = 2.0**-24
_SMALLEST_E4M3_SCALE = 2.0**-9


def _encode(x: Tensor, encoding: Encoding) -> Tensor:
    x = x.clamp(-encoding.largest, encoding.largest)
    if encoding is INT4:
        codes = x.round().nan_to_num(0) + DEFAULT_ZERO_POINT
    elif encoding is E2M1:
        # Codes grow by one for each 0.5 up to 2, for each 1 up to 4, and for each 2 after that.
        size = x.abs()
        codes = (2 * size).round().minimum(size.round() + 2).minimum((size / 2).round() + 4)
        codes = (codes + 8 * x.signbit()).nan_to_num(0)
    else:
        return x.to(encoding.native).view(torch.uint8).masked_fill(x.isnan(), 0x7F)
    codes = codes.to(torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _decode(raw: Tensor, encoding: Encoding) -> Tensor:
    if encoding.per_byte == 1:
        return raw.view(encoding.native).float()
    codes = torch.stack((raw & 15, raw >> 4), -1).flatten(-2)
    if encoding is INT4:
        return codes.float()
    steps = (codes & 7).float()
    size = (steps / 2).maximum(steps - 2).maximum(2 * steps - 8)
    return torch.where(codes > 7, -size, size)


def _spread(scales: Tensor, format: Format, rows: int, k: int) -> Tensor:
    """Scales that broadcast against the elements."""
    if format.block_rows:
        scales = scales.repeat_interleave(format.block_rows, -2)[..., :rows, :]
    return scales.repeat_interleave(format.block_k, -1)[..., :k] if format.block_k else scales


def _block_amax(size: Tensor, format: Format) -> Tensor:
    rows, k = size.shape[-2:]
    down, across = format.scale_shape(rows, k)
    height, width = format.block_rows or max(rows, 1), format.block_k or max(k, 1)
    size = pad(size, (0, across * width - k, 0, down * height - rows))
    return size.reshape(*size.shape[:-2], down, height, across, width).amax((-3, -1))


def _divide(x: Tensor, divisor: float) -> Tensor:
    """On a GPU, PyTorch would multiply by a Python number's reciprocal, which rounds twice."""
    return x / x.new_full((), divisor)


def _power_of_two(amax: Tensor, largest: float, round_up: bool) -> Tensor:
    fraction, exponent = torch.frexp(amax.clamp(min=_SMALLEST_FP32_SCALE))
    top_fraction, top_exponent = math.frexp(largest)
    if round_up:
        exponent = exponent + (fraction > top_fraction)
    return (exponent - top_exponent + 127).clamp(min=0).masked_fill(amax.isnan(), 255)


def quantize(
    x: Tensor,
    format: Format,
    round_up: bool,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    row_counts: Tensor | None = None,
) -> None:
    x, largest = x.float(), format.element.largest
    if row_counts is not None:
        rows = torch.arange(x.shape[-2], device=x.device)[:, None]
        x = x.where(rows < row_counts.reshape(*x.shape[:-2], 1, 1), 0)
    amax = _block_amax(x.abs(), format).nan_to_num(math.nan, math.nan)
    if format.scale is E8M0:
        scales.copy_(_power_of_two(amax, largest, round_up))
    elif format.scale is not E4M3:
        smallest = _SMALLEST_FP16_SCALE if format.fits_fp16 else _SMALLEST_FP32_SCALE
        scales.copy_(_divide(amax, largest).clamp(min=smallest))
        if format.scale is POWER_OF_TWO:
            scales.view(torch.int32).add_(2**23 - 1).bitwise_and_(0x7F800000)
        scales.masked_fill_(amax.isnan(), math.nan)  # the same NaN on every device
    if global_scale is None:
        divisors = _decode(scales, format.scale)
    else:
        peak = pad(x.abs().nan_to_num(0, 0).flatten(-2), (0, 1)).amax(-1)
        global_scale.copy_(_divide(peak, largest * E4M3.largest).clamp(min=_SMALLEST_FP32_SCALE))
        outer = global_scale[..., None, None]
        scales.copy_(_encode((amax / (outer * largest)).clamp(min=_SMALLEST_E4M3_SCALE), E4M3))
        divisors = _decode(scales, E4M3) * outer
    data.copy_(_encode(x / _spread(divisors, format, *x.shape[-2:]), format.element))


def dequantize(
    out: Tensor, data: Tensor, scales: Tensor, extra: Tensor | None, format: Format
) -> None:
    """`extra` is a global scale, or int4's zero points."""
    rows, k = out.shape[-2:]
    format, values = format_of(format.name, k, scales), _decode(data, format.element)
    if format.element is INT4:
        values -= DEFAULT_ZERO_POINT if extra is None else _spread(extra, format, rows, k)
    values = values * _spread(_decode(scales, format.scale), format, rows, k)
    out.copy_(values * extra[..., None, None] if format.two_level and extra is not None else values)


def _padded_rows(rows: int, strips: int, offsets: Tensor) -> Tensor:
    """Each row's place once group g starts at strip offset // 128 + g, or the end if none."""
    offsets = offsets.clamp(0, rows).long().cummax(0).values
    row = torch.arange(rows, device=offsets.device)
    group = torch.searchsorted(offsets, row, right=True) - 1
    inside = (group >= 0) & (group < len(offsets) - 1)
    return torch.where(inside, row - offsets[group] % 128 + group * 128, strips * 128)


def swizzle(plain: Tensor, swizzled: Tensor, offsets: Tensor | None, inverse: bool) -> None:
    """Fills `swizzled` from `plain`, or the other way round."""
    *batch, rows, cols = plain.shape
    strips, atoms = swizzled.shape[-5:-3]
    places = slice(rows) if offsets is None else _padded_rows(rows, strips, offsets)
    padded = plain.new_zeros(*batch, strips * 128 + 1, atoms * 4)
    as_atoms = padded[..., :-1, :].view(*batch, strips, 4, 32, atoms, 4).transpose(-4, -2)
    if inverse:
        as_atoms.copy_(swizzled)
        plain.copy_(padded[..., places, :cols])
    else:
        padded[..., places, :cols] = plain
        swizzled.copy_(as_atoms)
