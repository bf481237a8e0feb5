"""The descriptors that tcgen05 instructions take, as the PTX ISA defines them. No DSL import."""

from ..formats.block_scaled import BlockScaled
from ..memory.layout import SmemLayout
from ..variant import FP4_PAIR, FP8, FP8_E5M2, ITEM_BYTES, Variant

_SWIZZLES = {0: 0, 128: 2, 64: 4, 32: 6}  # by the bytes in a line
_ELEMENTS = {"float16": 0, "bfloat16": 1, FP8: 0, FP8_E5M2: 1, FP4_PAIR: 1}  # within each kind


def _matrix(leading: int, stride: int, swizzle: int) -> int:
    """A shared-memory descriptor, less its low 14 bits: the address, in units of 16 bytes."""
    return (leading >> 4) << 16 | (stride >> 4) << 32 | 1 << 46 | _SWIZZLES[swizzle] << 61


# An atom of scales is 32 plain lines of 16 bytes.
ATOM_DESCRIPTOR = _matrix(leading=16, stride=8 * 16, swizzle=0)


def operand_descriptor(layout: SmemLayout, k_major: bool) -> int:
    """The stride is between sets of 8 lines. Only an MN-major MMA crosses strips."""
    strip_bytes = layout.line_bytes * layout.outer
    return _matrix(16 if k_major else strip_bytes, 8 * layout.line_bytes, layout.line_bytes)


def mma_kind(variant: Variant) -> str:
    if not isinstance(variant.format, BlockScaled):
        return "f16" if ITEM_BYTES[variant.operands.a.dtype] == 2 else "f8f6f4"
    kind = "mxf4nvf4" if variant.operands.a.dtype == FP4_PAIR else "mxf8f6f4"
    return f"{kind}.block_scale.block{variant.format.block}"


def instruction_descriptor(variant: Variant, scale_byte: int = 0) -> int:
    """`scale_byte` is where the MMA's scales start, within each word of tensor memory."""
    fields = {
        7: _ELEMENTS[variant.operands.a.dtype],
        10: _ELEMENTS[variant.operands.b.dtype],
        15: not variant.operands.a.row_major,  # M-major
        16: variant.operands.b.row_major,  # N-major
        17: variant.tile_n >> 3,
        24: (variant.tile_m * variant.mma_ctas) >> 4,
    }
    if isinstance(variant.format, BlockScaled):
        fields |= {4: scale_byte, 23: variant.format.encoding == "e8m0", 29: scale_byte}
    else:
        fields[4] = 1  # an fp32 accumulator
    return sum(value << bit for bit, value in fields.items())
