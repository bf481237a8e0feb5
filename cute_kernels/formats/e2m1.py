"""Turns FP4 elements and their one-byte scales into pairs of bf16, exactly."""

from typing import Any

from cutlass import Float32, Int32

from ..dsl import ptx
from ..dsl.control_flow import where

LARGE_BITS = 0x80808080 - 2**32  # of a word of e8m0 scales: set where one is 2 or more, or NaN
E4M3_DEFICIT = 2.0**8  # what elements converted with `e4m3_factors` are too small by
_FIELDS = 0x81C081C0 - 2**32  # of each half: the sign, and bits 6 to 8
_EXPONENTS = 0x00800080  # one in the exponent of each half


def _permute(low: Any, high: Any, selector: Any) -> Any:
    inputs = (Int32(low), Int32(high), Int32(selector))
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", *inputs, results=[Int32], pure=True)[0]


def multiply(x: Any, y: Any) -> Any:
    # Were it pure, it would be sunk past the WGMMA fence, and ptxas would serialise the MMAs.
    return ptx.asm("mul.rn.bf16x2 $0, $1, $2;", x, y, results=[Int32])[0]


def selector(index: Any) -> Any:
    """For `pairs`: picks the `index`-th byte of each word."""
    return index * 0x11 + 0x40


def pairs(first: Any, second: Any, picked: Any) -> list[Any]:
    """The two elements of one byte of each word, times 2⁻¹²⁶."""
    both = _permute(first, second, picked)
    # Each element becomes the top of a byte, under a byte of copies of its sign. Two places further
    # up it is a bf16 that is right but for the bias, even where it is subnormal.
    return [_permute(both * 16, both, 0xC480 + 0x1111 * i) * 4 & _FIELDS for i in (0, 1)]


def e8m0_factors(word: Any) -> list[Any]:
    """For each scale, what makes `pairs` right, apart from its `LARGE_BITS`."""
    small = word & ~LARGE_BITS
    return [(_permute(small, 0, 0x4440 + i) + 126) * _EXPONENTS for i in range(4)]


def e8m0_root(word: Any, index: int) -> Any:
    """The square root of what a scale's `LARGE_BITS` stand for."""
    scale = _permute(word, 0, 0x4440 + index)
    return where(scale == 255, -1, (127 + (scale >> 7) * 64) * _EXPONENTS)


def e4m3_factors(word: Any) -> list[Any]:
    """For each scale, what makes `pairs` right, apart from `E4M3_DEFICIT`."""
    text = (
        "{ .reg .b16 l, h; mov.b32 {l, h}, $2; "
        "cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
    )
    scales = ptx.unpack(ptx.asm(text, word, results=[Int32] * 2, pure=True), "float16")
    factors = (ptx.as_word(scale * Float32(2.0**126 / E4M3_DEFICIT)) for scale in scales)
    return [_permute(factor, 0, 0x3232) for factor in factors]
