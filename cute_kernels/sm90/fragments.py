"""WGMMA's accumulator layout.

Of a 64-row block, warp w holds rows 16w to 16w + 15. In each 8 × 8 square of those, lane l holds
row l // 4 and columns 2 (l % 4) and the next. ldmatrix and stmatrix move four such squares at once.
"""

from typing import Any

from cutlass import Int32

from .. import ptx
from ..epilogue.fragment import Cell, Origin, Values, read_cells, write_cells
from ..panel import Panel


class WarpgroupFragments:
    row_lanes = 4

    def __init__(self, thread: Any) -> None:
        self._top, self._lane = (thread >> 5) << 4, thread & 31
        self.origin = Origin(self._top + (self._lane >> 2), (self._lane & 3) << 1)

    def cells(self, cols: int) -> list[Cell]:
        """In the order of the accumulator's registers."""
        return [(r, c + i) for c in range(0, cols, 8) for r in (0, 8) for i in (0, 1)]

    def _matrices(self, panel: Panel, base: Any) -> tuple[str, list[tuple[Any, list[Cell]]]]:
        """The instruction's suffix, and an address and the cells for each 16 columns."""
        # Each lane names one line of one square: a row of it, or a column if it is transposed.
        lane, right = self._lane, (self._lane >> 4) << 3
        if panel.storage.row_major:
            suffix, thread = "", panel.offset(self._top + (lane & 15), right)
        else:
            suffix, thread = ".trans", panel.offset(self._top + (lane & 8), right + (lane & 7))
        cells = self.cells(panel.cols)
        return f"sync.aligned.m8n8.x4{suffix}.shared.b16", [
            (Int32(panel.address(base, thread, 0, col)), cells[col // 2 :][:8])
            for col in range(0, panel.cols, 16)
        ]

    def read(self, panel: Panel, base: Any) -> Values:
        if panel.item_bytes != 2:
            return read_cells(panel, base, self.origin, self.cells(panel.cols))
        suffix, matrices = self._matrices(panel, base)
        values: Values = {}
        for address, cells in matrices:
            text = f"ldmatrix.{suffix} {ptx.operands(0, 4)}, [$4];"
            words = ptx.asm(text, address, results=[Int32] * 4)
            values.update(zip(cells, ptx.unpack(words, panel.storage.dtype), strict=True))
        return values

    def write(self, panel: Panel, base: Any, values: Values) -> None:
        if panel.item_bytes != 2:
            write_cells(panel, base, self.origin, values)
            return
        suffix, matrices = self._matrices(panel, base)
        for address, cells in matrices:
            words = ptx.pack([values[cell] for cell in cells], panel.storage.dtype)
            ptx.asm(f"stmatrix.{suffix} [$0], {ptx.operands(1, 4)};", address, *words)
