"""Chooses a block's scale from its largest magnitude, and divides by it."""

import math

import triton
import triton.language as tl

from ..interpreter import INTERPRETED
from .codec import INFINITY, from_bits, to_bits

_SMALLEST_NORMAL = tl.constexpr(0x00800000)  # fp32 bits
_NAN = tl.constexpr(0x7FC00000)  # fp32 bits


@triton.jit
def larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_magnitude(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """max |x| along an axis, which is kept. NaN propagates."""
    if INTERPRETED:  # its `reduce` calls `larger` in Python for each element
        amax = from_bits(tl.max(to_bits(tl.abs(x)), AXIS, keep_dims=True))
    else:
        amax = tl.reduce(tl.abs(x), AXIS, larger, keep_dims=True)
    return amax


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) < float("inf")


@triton.jit
def finite_or_nan(x: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """x where `amax` is finite, and NaN elsewhere."""
    return from_bits(tl.where(to_bits(amax) < INFINITY, to_bits(x), _NAN))


@triton.jit
def fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # its `fma` is not fused
        result = (x.to(tl.float64) * y.to(tl.float64) + z.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(x, y, z)
    return result


@triton.jit
def divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """x / divisor in four instructions per x, for a positive divisor that many x share.

    Triton's `/` is approximate, and `div_rn` too slow for every element. This corrects a product
    with the reciprocal by its exact remainder, which rounds correctly for quotients from 2^-20 to
    2^20. Smaller ones keep their sign, and round to zero in every encoding.
    """
    lift = tl.where(divisor < 2.0**-32, 2.0**64, 1.0)  # so that the remainder cannot underflow
    divisor *= lift
    # The negations are placed so that -0 gives -0, and cost nothing per element.
    minus_x = x * (lift * -1.0)
    minus_inverse = tl.div_rn(tl.full(divisor.shape, -1.0, tl.float32), divisor)
    quotient = minus_x * minus_inverse
    return fma(fma(quotient, divisor, minus_x), minus_inverse, quotient)


@triton.jit
def fp32_scale(amax: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """The scale that takes `amax` to LARGEST: at least 2^-126, and NaN if `amax` is not finite."""
    scale = tl.div_rn(amax, tl.full(amax.shape, LARGEST, tl.float32))
    return finite_or_nan(from_bits(tl.maximum(to_bits(scale), _SMALLEST_NORMAL)), amax)


@triton.jit
def narrowed_scale(scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An `fp32_scale`, rounded to the nearest positive `dtype`."""
    if dtype == tl.bfloat16:  # the interpreter's own cast truncates
        bits = to_bits(scale)
        scale = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.int16).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        scale = tl.where(scale < 2.0**-24, 2.0**-24, scale).to(dtype)
    return scale


@triton.constexpr_function
def _exponent_bias(largest: float, round_up: bool) -> int:
    """What to add to the bits of amax for its exponent field to be that of the scale."""
    fraction, exponent = math.frexp(largest)
    # This carries into the exponent exactly when amax's mantissa exceeds that of `largest`.
    carry = int((1 - fraction) * 2**24) - 1 if round_up else 0
    return carry - ((exponent - 1) << 23)


@triton.jit
def e8m0_scale(
    amax: tl.tensor, LARGEST: tl.constexpr, ROUND_UP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The e8m0 scale that maps `amax` to about LARGEST, and its exact reciprocal in fp32."""
    exponent = tl.maximum((to_bits(amax) + _exponent_bias(LARGEST, ROUND_UP)) >> 23, 0)
    inverse = finite_or_nan(from_bits((254 - exponent) << 23), amax)
    return tl.where(to_bits(amax) < INFINITY, exponent, 255).to(tl.uint8), inverse
