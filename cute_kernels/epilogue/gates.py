"""Where a subtile's gates and ups lie: in halves, in runs of 32, or alternating."""

from typing import Any

from ..memory.layout import SmemLayout
from .buffers import EpilogueBuffers
from .fragment import Cell, Fragments, Origin, Packed, Values, pack_cells, read_cells


class Gates:
    """Relates the cells of a subtile's activations to those of its preactivations.

    Whichever of the two the accumulator holds is in the architecture's own layout. The other is
    too, unless gates and ups alternate: then a thread's columns are halved or doubled.
    """

    def __init__(self, buffers: EpilogueBuffers, fragments: Fragments) -> None:
        variant = buffers.variant
        self._fragments, self._gated = fragments, variant.activation.gated
        self._run = variant.gate_interleave or buffers.cols  # of gates, and then as many ups
        self._alternating = self._gated and variant.gate_interleave == 1
        self._halved = self._alternating and variant.gated_product
        self._doubled = self._alternating and not variant.gated_product
        self.cells = fragments.cells(buffers.cols)
        if self._halved:
            self.cells = [(r, c // 2) for r, c in fragments.cells(2 * buffers.cols) if c % 2 == 0]
        self.preact_cells = [source for cell in self.cells for source in self.sources(cell)]
        if self._gated and not self._doubled:
            held = set(fragments.cells(2 * buffers.cols))
            assert set(self.preact_cells) == held, "a gate and its up must share a thread"

    def sources(self, cell: Cell) -> list[Cell]:
        """The preactivation cells that an activation depends on: its gate and up, or itself."""
        row, col = cell
        if not self._gated:
            return [cell]
        gate = col + col // self._run * self._run
        return [(row, gate), (row, gate + self._run)]

    def _doubled_origin(self) -> Origin:
        row, col = self._fragments.origin
        return Origin(row, col << 1)

    def read_preact(self, layout: SmemLayout, base: Any) -> Values:
        if self._doubled:
            return read_cells(layout, base, self._doubled_origin(), self.preact_cells)
        return self._fragments.read(layout, base)

    def pack_preact(self, layout: SmemLayout, values: Values) -> Packed:
        if self._doubled:
            return pack_cells(layout, self._doubled_origin(), values)
        return self._fragments.pack(layout, values)

    def pack_postact(self, layout: SmemLayout, values: Values) -> Packed:
        if self._halved:
            row, col = self._fragments.origin
            return pack_cells(layout, Origin(row, col >> 1), values)
        return self._fragments.pack(layout, values)
