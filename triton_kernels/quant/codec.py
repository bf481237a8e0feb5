"""Converts between floats and the narrow encodings, exactly and on any GPU.

Encodings go by name: "e4m3", "e5m2", "e2m1", "int4", "e8m0", "fp32", and "float" for scales of any
float type. The narrow ones are handled as bytes, since not every GPU has types for them.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..interpreter import INTERPRETED

INFINITY = tl.constexpr(0x7F800000)  # as the bits of an fp32
SPREAD_SCALE = tl.constexpr(2.0**14)
CODE_SCALE = tl.constexpr(2.0**24)
DEFAULT_ZERO_POINT = tl.constexpr(8)
_FP8_NAN = tl.constexpr(0x7F)
_ROUNDER = tl.constexpr(2.0**23)  # adding this leaves the nearest integer in an fp32's low bits


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """x as fp32. The interpreter's own cast gets bf16's subnormals wrong."""
    if x.dtype == tl.bfloat16:
        x = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def _half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True)


@triton.constexpr_function
def _spread_eight() -> str:
    """PTX for `spread_nibbles`: makes each nibble of four bytes the high byte of an fp16."""
    lines = ["shl.b32 s0, $4, 4; shl.b32 m0, $4, 1; mov.b32 s1, $4; shr.b32 m1, $4, 3;"]
    for odd in (0, 1):
        lines += [
            f"and.b32 t, m{odd}, 0x0E0E0E0E; lop3.b32 t, s{odd}, 0x80808080, t, 0xEA;",  # a & b | c
            f"prmt.b32 ${2 * odd}, t, 0, 0x1404; prmt.b32 ${2 * odd + 1}, t, 0, 0x3424;",
        ]
    return f"{{ .reg .b32 s0, s1, m0, m1, t; {' '.join(lines)} }}"


@triton.jit
def spread_nibbles(raw: tl.tensor) -> tl.tensor:
    """The e2m1 elements of some bytes, divided by SPREAD_SCALE, as fp16."""
    # With its bits in fp16's fields, an element reads as its value times 2^-14, subnormals too.
    if not INTERPRETED and cuda_capability_geq(8):
        even, odd = tl.inline_asm_elementwise(
            _spread_eight(), "=r,=r,=r,=r,r", [raw], (tl.float16, tl.float16), is_pure=True, pack=4
        )
    else:
        low, high = raw.to(tl.uint16) & 0x0F, raw.to(tl.uint16) & 0xF0
        even = _half((low << 12 | low << 9) & 0x8E00)
        odd = _half((high << 8 | high << 5) & 0x8E00)
    return tl.interleave(even, odd)


_SPREAD_CODES = tl.constexpr(
    "{ .reg .b32 e, o; and.b32 e, $4, 0x0F0F0F0F; shr.b32 o, $4, 4; and.b32 o, o, 0x0F0F0F0F;"
    " prmt.b32 $0, e, 0, 0x4140; prmt.b32 $1, e, 0, 0x4342;"
    " prmt.b32 $2, o, 0, 0x4140; prmt.b32 $3, o, 0, 0x4342; }"
)


@triton.jit
def spread_codes(raw: tl.tensor) -> tl.tensor:
    """The int4 codes of some bytes, divided by CODE_SCALE: as fp16, each is a subnormal."""
    if not INTERPRETED and cuda_capability_geq(8):
        even, odd = tl.inline_asm_elementwise(
            _SPREAD_CODES, "=r,=r,=r,=r,r", [raw], (tl.float16, tl.float16), is_pure=True, pack=4
        )
    else:
        even, odd = _half(raw & 0x0F), _half(raw >> 4)
    return tl.interleave(even, odd)


_SPREAD_E4M3 = tl.constexpr(
    "{ .reg .b32 a, b; prmt.b32 a, $2, 0, 0x9180; prmt.b32 b, $2, 0, 0xB3A2;"  # sign-extends bytes
    " shl.b32 a, a, 7; shl.b32 b, b, 7; and.b32 $0, a, 0xBF80BF80; and.b32 $1, b, 0xBF80BF80; }"
)


@triton.jit
def _decode_e4m3(raw: tl.tensor) -> tl.tensor:
    """`decode` for a GPU with no FP8 instructions."""
    # With its bits in fp16's fields, an element reads as its value times 2^-8, subnormals too.
    if not INTERPRETED and cuda_capability_geq(8):
        small = tl.inline_asm_elementwise(
            _SPREAD_E4M3, "=r,=r,r", [raw], tl.float16, is_pure=True, pack=4
        )
    else:
        bits = raw.to(tl.uint16)
        small = _half((bits & 0x7F) << 7 | (bits & 0x80) << 8)
    # NaN reads as 1.875 and the largest number as 1.75, so only NaN overflows, and Inf * 0 is NaN.
    return small * 2.0**8 + small * 36864.0 * 0.0


@triton.jit
def decode(raw: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """Elements as fp16, which holds them all exactly. Four-bit ones double the last dimension."""
    if ELEMENT == "e2m1":
        values = spread_nibbles(raw) * SPREAD_SCALE
    elif ELEMENT == "int4":  # the codes
        values = (spread_codes(raw) * 2.0**12) * 2.0**12
    elif ELEMENT == "e5m2":
        values = _half(raw.to(tl.uint16) << 8)
    elif not INTERPRETED and cuda_capability_geq(8, 9):
        values = raw.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        values = _decode_e4m3(raw)
    return values


@triton.jit
def decode_scales(raw: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Scales as fp32."""
    if SCALE == "e8m0":
        # The top bit of the fraction turns 0 into the subnormal 2^-127, and Inf into NaN.
        exponent = raw.to(tl.int32)
        scales = from_bits(exponent << 23 | tl.where((exponent + 1) & 0xFE == 0, 1 << 22, 0))
    elif SCALE == "fp32" or SCALE == "float":
        scales = widen(raw)
    else:
        scales = decode(raw, SCALE).to(tl.float32)
    return scales


@triton.constexpr_function
def _convert_four(element: str) -> str:
    convert = f"cvt.rn.satfinite.{element}x2.f32"
    return f"{{ .reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}}; }}"


@triton.jit
def encode_fp8(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """The bytes nearest to fp32 x, ties to even, saturating. NaN becomes 0x7F."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        # Triton's own cast goes through fp16 on some GPUs, and so rounds twice.
        codes = tl.inline_asm_elementwise(
            _convert_four(ELEMENT), "=r,r,r,r,r", [x], tl.uint8, is_pure=True, pack=4
        )
    else:
        FRACTION: tl.constexpr = 3 if ELEMENT == "e4m3" else 2
        BIAS: tl.constexpr = 7 if ELEMENT == "e4m3" else 15
        LARGEST: tl.constexpr = 0x7E if ELEMENT == "e4m3" else 0x7B
        DROPPED: tl.constexpr = 23 - FRACTION
        size = to_bits(x) & 0x7FFFFFFF
        rebiased = size - ((127 - BIAS) << 23)
        normal = (rebiased + (1 << DROPPED - 1) - 1 + (size >> DROPPED & 1)) >> DROPPED
        subnormal = to_bits(from_bits(size) * 2.0 ** (BIAS + FRACTION - 1) + _ROUNDER) & 0xF
        codes = tl.where(rebiased < 1 << 23, subnormal, tl.minimum(normal, LARGEST))
        codes = tl.where(size > INFINITY, _FP8_NAN, codes | to_bits(x) >> 24 & 0x80).to(tl.uint8)
    return codes


@triton.jit
def encode_fp8_words(four: tl.tuple, ELEMENT: tl.constexpr) -> tl.tensor:
    """As `encode_fp8`, but four tensors give one of uint32, with the first in the lowest byte."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        words = tl.inline_asm_elementwise(
            _convert_four(ELEMENT), "=r,r,r,r,r", four, tl.uint32, is_pure=True, pack=1
        )
    else:
        # One encoder for all four: Triton's compile time is quadratic in a kernel's operations.
        joined = tl.join(tl.join(four[0], four[2]), tl.join(four[1], four[3]))
        even, odd = tl.split(encode_fp8(joined, ELEMENT).to(tl.uint32))
        low, high = tl.split(even | odd << 8)
        words = low | high << 16
    return words


@triton.jit
def _unzip(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The even and the odd columns of a matrix."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def encode_int4(x: tl.tensor) -> tl.tensor:
    """The codes nearest to fp32 x, ties to even and within ±7, two to a byte. NaN gives zero's."""
    x = tl.minimum(tl.maximum(tl.where(x == x, x, 0.0), -7.0), 7.0)
    even, odd = _unzip(to_bits(x + (_ROUNDER + DEFAULT_ZERO_POINT)) & 0x0F)
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def _ramp(size: tl.tensor, START: tl.constexpr) -> tl.tensor:
    """Rises from 0 to 1 as `size` goes from START to START + 2, exactly enough to keep ties."""
    return tl.clamp(size * 0.5 - START / 2, 0.0, 1.0)


@triton.jit
def _e2m1_magnitude(x: tl.tensor) -> tl.tensor:
    """The code of |x| in the lowest three bits, with zeros up to bit 23."""
    # The code is piecewise linear in |x|: it gains 4 over [0, 2], 2 over [2, 4] and 1 over [4, 6].
    # At most one ramp is fractional, so the sum rounds once. FMAs issue faster than comparisons.
    size = tl.abs(x)
    code = tl.fma(_ramp(size, 2), 2.0, tl.fma(_ramp(size, 0), 4.0, _ROUNDER)) + _ramp(size, 4)
    return code.to(tl.uint32, bitcast=True)


@triton.constexpr_function
def _convert_eight() -> str:
    pairs = (f"cvt.rn.satfinite.e2m1x2.f32 b{i}, ${2 * i + 2}, ${2 * i + 1};" for i in range(4))
    return f"{{ .reg .b8 b0, b1, b2, b3; {' '.join(pairs)} mov.b32 $0, {{b0, b1, b2, b3}}; }}"


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    """As `encode_fp8`, but each eight columns give one uint32, and NaN gives any code."""
    even, odd = _unzip(x)
    x04, x26 = _unzip(even)
    x15, x37 = _unzip(odd)
    x0, x4 = _unzip(x04)
    x2, x6 = _unzip(x26)
    x1, x5 = _unzip(x15)
    x3, x7 = _unzip(x37)
    columns = (x0, x1, x2, x3, x4, x5, x6, x7)
    if not INTERPRETED and cuda_capability_geq(10):
        words = tl.inline_asm_elementwise(
            _convert_eight(), "=r,r,r,r,r,r,r,r,r", columns, tl.uint32, is_pure=True, pack=1
        )
    else:
        # Pack magnitudes and signs apart: one multiply-add and one funnel shift per element.
        sizes = tl.zeros(x0.shape, tl.uint32)
        signs = tl.zeros(x0.shape, tl.uint32)
        for i in tl.static_range(7, -1, -1):
            sizes = sizes * 16 + _e2m1_magnitude(columns[i])
            signs = signs << 4 | columns[i].to(tl.uint32, bitcast=True) >> 28
        # The last two elements leave the bits of _ROUNDER, 0x4B000000, in the sum.
        words = (sizes - 0xFB000000) | signs & 0x88888888
    return words
