"""Mixed-input GEMM: converts int4 to 16-bit pairs, in the order of K that `e2m1` explains."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..interpreter import INTERPRETED
from ..quant.codec import widen
from .e2m1 import reorder


@triton.constexpr_function
def _subtract_and_scale(fp16: bool) -> str:
    """PTX for ($1 - $2) * $3 on pairs. sm_80 has only an FMA for bf16x2."""
    fma, minus_one = ("fma.rn.f16x2", 0xBC00BC00) if fp16 else ("fma.rn.bf16x2", 0xBF80BF80)
    return (
        f"{{ .reg .b32 m, z; mov.b32 m, {minus_one}; mov.b32 z, 0x80008000;"
        f" {fma} m, $2, m, $1; {fma} $0, m, $3, z; }}"
    )


@triton.jit
def _decode_pair(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FP16: tl.constexpr
) -> tl.tensor:
    """The values of the low nibble of both 16-bit halves of each word, in a new last axis."""
    codes, zeros = words & 0x000F000F, zeros.to(tl.int32)
    if not INTERPRETED and cuda_capability_geq(8):
        # Or-ed into 1024 or 128, whose last bit is worth one, an integer is added to it.
        BASE: tl.constexpr = 0x64006400 if FP16 else 0x43004300
        DTYPE: tl.constexpr = tl.float16 if FP16 else tl.bfloat16
        factors = scales.to(DTYPE).to(tl.uint16, bitcast=True).to(tl.int32) * 0x10001
        inputs = (codes | BASE, zeros * 0x10001 + BASE, factors)
        pairs = tl.inline_asm_elementwise(
            _subtract_and_scale(FP16), "=r,r,r,r", inputs, tl.int32, True, 1
        )
        values = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        values = tl.join((codes & 15) - zeros, (codes >> 16) - zeros).to(tl.float32)
        values *= widen(scales)[:, :, :, None]
    return values


@triton.jit
def decode_int4_words(
    words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FP16: tl.constexpr
) -> tl.tensor:
    """As `decode_words`. The zero points are (rows, blocks), like the scales."""
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    words = words.reshape(ROWS, scales.shape[1], WORDS // scales.shape[1])
    scales, zeros = scales[:, :, None], zeros[:, :, None]
    pairs = [_decode_pair(words >> shift, scales, zeros, FP16) for shift in (0, 8, 4, 12)]
    values = tl.join(tl.join(pairs[0], pairs[1]), tl.join(pairs[2], pairs[3]))
    return reorder(values.reshape(ROWS, 8 * WORDS))
