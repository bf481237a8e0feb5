"""The layout of a matrix tile in shared memory. Plain integers: no DSL import."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any

from ..operands import Storage
from ..variant import ITEM_BYTES, Variant

ALIGNMENT = 1024  # the period of the widest swizzle
SCALE_RUN = 8  # scales are fetched for this many stages at once: a sector of each row
RUN_LINES = 32 // SCALE_RUN  # the rows or columns whose scales one instruction copies
COPY_WARPS = 2  # on Hopper: see `Variant.copy_warps`
_SWIZZLED_BITS = 0x70


@dataclass(frozen=True)
class SmemLayout:
    """A rows × cols tile, laid out as TMA writes it and the tensor cores read it.

    The contiguous (inner) dimension is cut into strips of 32, 64 or 128 bytes. A strip holds one
    line per index of the other (outer) dimension, and the 16-byte pieces of a line are swizzled.
    """

    rows: int
    cols: int
    storage: Storage
    halves: bool = False  # the left and right columns come from the two halves of the matrix

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.storage.dtype]

    def inner_outer(self, row: Any, col: Any) -> tuple[Any, Any]:
        return (col, row) if self.storage.row_major else (row, col)

    def row_col(self, inner: Any, outer: Any) -> tuple[Any, Any]:
        return (outer, inner) if self.storage.row_major else (inner, outer)

    @cached_property
    def inner(self) -> int:
        return self.inner_outer(self.rows, self.cols)[0]

    @cached_property
    def outer(self) -> int:
        return self.inner_outer(self.rows, self.cols)[1]

    @cached_property
    def line_bytes(self) -> int:
        unbroken = self.inner // 2 if self.halves and self.storage.row_major else self.inner
        return gcd(128, unbroken * self.item_bytes)

    @cached_property
    def line_items(self) -> int:
        return self.line_bytes // self.item_bytes

    @cached_property
    def bytes(self) -> int:
        return self.rows * self.cols * self.item_bytes

    def unswizzled(self, inner: Any, outer: Any) -> Any:
        strip_shift = self.line_items.bit_length() - 1
        line = (inner >> strip_shift) * self.outer + outer
        return line * self.line_bytes + (inner & (self.line_items - 1)) * self.item_bytes

    def offset(self, row: Any, col: Any) -> Any:
        """The byte offset of an element."""
        linear = self.unswizzled(*self.inner_outer(row, col))
        return linear ^ ((linear >> 3) & (self.line_bytes - 16))

    def address(self, base: Any, thread_offset: Any, row: int, col: int) -> Any:
        """The address of the element (row, col) past the one at `thread_offset`.

        The thread's coordinates and these must share no set bit. The swizzle is then linear, and
        all but three bits of the constant become the instruction's immediate.
        """
        constant = self.offset(row, col)
        return base + (thread_offset ^ (constant & _SWIZZLED_BITS)) + (constant & ~_SWIZZLED_BITS)


def operand_layouts(variant: Variant) -> tuple[SmemLayout, SmemLayout]:
    """The layouts of a and of b in one pipeline stage."""
    halves = variant.gated_product and variant.gate_halves and variant.mma_ctas == 1
    b_rows = variant.tile_k // variant.format.b_packing
    return (
        SmemLayout(variant.tile_m, variant.tile_k, variant.operands.a),
        SmemLayout(b_rows, variant.tile_n // variant.mma_ctas, variant.operands.b, halves),
    )


def scale_bytes(variant: Variant) -> int:
    """One K tile's scales, and padding that puts successive K tiles in different banks."""
    words = variant.format.scale_words(variant)
    return 4 * (words + RUN_LINES) if words else 0
