"""Mixed-input GEMM: converts e2m1 to bf16x2 in registers, directly in the MMA's fragment layout.

In that layout the four threads of a quad share a row, and hold interleaved pairs along K. Loading
FP4 in that order would take one byte at a time. Instead, both operands permute each K tile in the
same way, which leaves the product unchanged: each thread takes a contiguous quarter of the tile,
loads it as 32-bit words, and forms each pair from two nibbles that are 16 bits apart in a word.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..interpreter import INTERPRETED
from ..quant.codec import decode_scales, from_bits, to_bits

_REBIAS = tl.constexpr(0x7E807E80)  # 2^126 as bf16x2
_FIELDS = tl.constexpr(0x81C081C0 - 2**32)  # bit 15 and bits 6 to 8 of each 16-bit half


@triton.jit
def reorder(tile: tl.tensor) -> tl.tensor:
    """A (rows, K) tile, with K in the order that `decode_words` gives."""
    ROWS: tl.constexpr = tile.shape[0]
    K: tl.constexpr = tile.shape[1]
    # (thread, word, half, nibble) becomes (word, nibble, thread, half).
    return tile.reshape(ROWS, 4, K // 32, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, K)


@triton.jit
def _times(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Multiplies bf16x2 values held in int32. The products must be exact in bf16."""
    if not INTERPRETED and cuda_capability_geq(8):
        # sm_80 has no mul.bf16x2, so use an FMA. Adding -0 keeps even the sign of a zero.
        code: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        product = tl.inline_asm_elementwise(code, "=r,r,r", [x, y], tl.int32, True, 1)
    else:
        low = to_bits(from_bits(x << 16) * from_bits(y << 16))
        high = to_bits(from_bits(x >> 16 << 16) * from_bits(y >> 16 << 16))
        product = low >> 16 & 0xFFFF | high >> 16 << 16
    return product


@triton.jit
def _scale_pairs(raw: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Each scale in both halves of a bf16x2."""
    if SCALE == "e8m0" and not INTERPRETED and cuda_capability_geq(8):
        # The byte is bf16's exponent, but 0 must become 2^-127, and 255 must become NaN, not Inf.
        code: tl.constexpr = (
            "{ .reg .b32 s, z; mov.b32 s, 0x00400040; mov.b32 z, 0;"
            " max.bf16x2 s, s, $1; fma.rn.bf16x2 $0, s, z, s; }"
        )
        exponents = raw.to(tl.int32) * 0x00800080
        pairs = tl.inline_asm_elementwise(code, "=r,r", [exponents], tl.int32, True, 1)
    else:
        high = to_bits(decode_scales(raw, SCALE)) >> 16
        pairs = high << 16 | high & 0xFFFF
    return pairs


@triton.jit
def _decode_pair(words: tl.tensor, scales: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """Nibble NIBBLE of both 16-bit halves of each word, as scaled bf16 bits in a new last axis."""
    SHIFT: tl.constexpr = NIBBLE % 2 * 4
    nibbles = (words >> NIBBLE // 2 * 8) & (0x000F000F << SHIFT)
    # The multiply adds two shifted copies: one puts the exponent and mantissa at bits 6 to 8, and
    # the other the sign at bit 15. As bf16 that is the value times 2^-126, subnormals included.
    pairs = nibbles * (0x1040 >> SHIFT) & _FIELDS
    pairs = _times(_times(pairs, tl.full(pairs.shape, _REBIAS, tl.int32)), scales)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))


@triton.jit
def decode_words(words: tl.tensor, scales: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """The reordered (rows, K) values of (rows, K/8) int32 words with (rows, blocks) raw scales."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    words = words.reshape(ROWS, scales.shape[1], WORDS // scales.shape[1])
    scales = _scale_pairs(scales, SCALE)[:, :, None]
    even = tl.join(_decode_pair(words, scales, 0), _decode_pair(words, scales, 2))
    odd = tl.join(_decode_pair(words, scales, 1), _decode_pair(words, scales, 3))
    return reorder(tl.join(even, odd).reshape(ROWS, 8 * WORDS)).to(tl.bfloat16, bitcast=True)
