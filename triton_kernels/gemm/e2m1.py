"""Decodes e2m1 to bf16 two at a time, in the registers from which the MMA reads them.

Four threads share each row of an MMA operand, and take turns along K with two values each. But a
product does not care in which order K is summed, so long as both operands agree. So a step of K is
reordered: each of the four threads gets a quarter of it, which it loads as whole words with one
scale for several, and its pairs are the elements that lie 16 bits apart in a word.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..interpreter import INTERPRETED
from ..quant.codec import decode_scales, from_bits, to_bits

_REBIAS = tl.constexpr(0x7E807E80)  # 2^126, twice
_FIELDS = tl.constexpr(0x81C081C0 - 2**32)  # of each half: the sign, and bits 6 to 8


@triton.jit
def reorder(tile: tl.tensor) -> tl.tensor:
    """A (rows, K) tile, with K in the order that `decode_words` gives."""
    ROWS: tl.constexpr = tile.shape[0]
    K: tl.constexpr = tile.shape[1]
    # (thread, word, half, nibble) becomes (word, nibble, thread, half).
    return tile.reshape(ROWS, 4, K // 32, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, K)


@triton.jit
def _times(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """The products of two pairs of bf16, which must be exact."""
    if not INTERPRETED and cuda_capability_geq(8):
        # sm_80 has no multiply. Adding -0 changes nothing, not even the sign of a zero.
        code: tl.constexpr = "{ .reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z; }"
        product = tl.inline_asm_elementwise(code, "=r,r,r", [x, y], tl.int32, True, 1)
    else:
        low = to_bits(from_bits(x << 16) * from_bits(y << 16))
        high = to_bits(from_bits(x >> 16 << 16) * from_bits(y >> 16 << 16))
        product = low >> 16 & 0xFFFF | high >> 16 << 16
    return product


@triton.jit
def _scale_pairs(raw: tl.tensor, SCALE: tl.constexpr) -> tl.tensor:
    """Each scale as a pair of bf16."""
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
    """One nibble of each half of each word, in a new last dimension of 2."""
    SHIFT: tl.constexpr = NIBBLE % 2 * 4
    nibbles = (words >> NIBBLE // 2 * 8) & (0x000F000F << SHIFT)
    # The multiplier makes two copies: one has the exponent and fraction at bits 6 to 8, and the
    # other has the sign at bit 15. As bf16 that is right but for the bias, even if it is subnormal.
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
