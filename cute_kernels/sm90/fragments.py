"""WGMMA's accumulator layout.

Of a 64-row block, warp w holds rows 16w to 16w + 15. In each 8 × 8 square of those, lane l holds
row l // 4 and columns 2 (l % 4) and the next. ldmatrix and stmatrix move four such squares at once.
"""

from typing import Any

from cutlass import Int32

from ..dsl import ptx
from ..epilogue.buffers import EpilogueBuffers
from ..epilogue.fragment import (
    Cell,
    LoadedOnUse,
    Origin,
    Packed,
    Values,
    Words,
    pack_cells,
    read_cells,
    rounded,
)
from ..memory.layout import SmemLayout


class WarpgroupFragments:
    row_lanes = 4

    def __init__(self, thread: Any) -> None:
        self._top, self._lane = (thread >> 5) << 4, thread & 31
        self.origin = Origin(self._top + (self._lane >> 2), (self._lane & 3) << 1)

    def cells(self, cols: int) -> list[Cell]:
        """In the order of the accumulator's registers."""
        return [(r, c + i) for c in range(0, cols, 8) for r in (0, 8) for i in (0, 1)]

    def _squares(self, layout: SmemLayout) -> list[list[Cell]]:
        """The cells that each ldmatrix or stmatrix moves: 16 columns."""
        cells = self.cells(layout.cols)
        return [cells[first : first + 8] for first in range(0, len(cells), 8)]

    def _access(self, layout: SmemLayout, base: Any, cells: list[Cell]) -> tuple[str, Any]:
        """The instruction's suffix, and this lane's address."""
        # Each lane names one line of one square: a row of it, or a column if it is transposed.
        lane, right = self._lane, (self._lane >> 4) << 3
        if layout.storage.row_major:
            form, thread = "", layout.offset(self._top + (lane & 15), right)
        else:
            form, thread = ".trans", layout.offset(self._top + (lane & 8), right + (lane & 7))
        address = Int32(layout.address(base, thread, *cells[0]))
        return f"sync.aligned.m8n8.x4{form}.shared.b16", address

    def read(self, layout: SmemLayout, base: Any) -> Values:
        if layout.item_bytes != 2:
            return read_cells(layout, base, self.origin, self.cells(layout.cols))

        def load(cells: list[Cell]) -> list[Any]:
            suffix, address = self._access(layout, base, cells)
            text = f"ldmatrix.{suffix} {ptx.operands(0, 4)}, [$4];"
            return ptx.asm(text, address, results=[Int32] * 4)

        return LoadedOnUse(layout, self._squares(layout), load)

    def pack(self, layout: SmemLayout, values: Values) -> Packed:
        if layout.item_bytes != 2:
            return pack_cells(layout, self.origin, values)
        squares = self._squares(layout)

        def put(base: Any, words: Words) -> None:
            for cells, four in zip(squares, words, strict=True):
                suffix, address = self._access(layout, base, cells)
                ptx.asm(f"stmatrix.{suffix} [$0], {ptx.operands(1, 4)};", address, *four)

        return Packed(rounded(layout, squares, values), put)


class SwappedFragments:
    """The layout when b is WGMMA's left operand, so that the accumulator is the transpose.

    A thread holds rows 2 (l % 4) and the next of every eight, and two columns of every 64. Since
    b comes through registers, those may be any two: `gap` apart, which pairs a gate with its up.
    """

    row_lanes = 0  # a row's columns lie in all four warps

    def __init__(self, thread: Any, buffers: EpilogueBuffers) -> None:
        variant, self.rows = buffers.variant, buffers.rows
        self.gap = 32 if variant.gated_product and variant.gate_interleave != 1 else 1
        self.origin = Origin((thread & 3) << 1, (thread >> 2) << int(self.gap == 1))

    def cells(self, cols: int) -> list[Cell]:
        mine = [c + i for c in range(0, cols, 64) for i in (0, self.gap) if c + i < cols]
        return [(r + i, c) for r in range(0, self.rows, 8) for i in (0, 1) for c in mine]

    def read(self, layout: SmemLayout, base: Any) -> Values:
        return read_cells(layout, base, self.origin, self.cells(layout.cols))

    def pack(self, layout: SmemLayout, values: Values) -> Packed:
        return pack_cells(layout, self.origin, values)
