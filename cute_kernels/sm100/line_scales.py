"""fp32 scales that do not change along K, and are applied when the accumulator is read."""

from typing import Any

from cutlass import cute

from ..arguments import Arguments, ScaleStrides
from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.fragment import Values
from ..epilogue.part import TilePart
from ..epilogue.vectors import load_item
from ..memory.columns import product_column


class LineScales:
    """A thread fetches its own row's scale, and that of every 32nd column."""

    def __init__(self, arguments: Arguments, part: TilePart) -> None:
        at, params, tile = arguments.at, arguments.params, part.tile
        variant, lane = part.buffers.variant, cute.arch.lane_idx()

        def fetch(address: Any, strides: ScaleStrides, line: Any, exists: Any) -> Any:
            address = address + strides.group * tile.group + strides.line * line
            return load_item(address, "float32", exists)

        row = tile.first_row + part.row + lane
        self._row = fetch(at.a_scales, params.a_scales, row, lane < part.rows)
        self._cols = [
            fetch(at.b_scales, params.b_scales, *product_column(variant, params.n, tile.n, col))
            for col in (first + lane for first in range(0, variant.tile_n, 32))
        ]

    def applied_to(self, read: ReadAccumulator) -> ReadAccumulator:
        def scaled(block: int, first: int, cols: int) -> Values:
            values = read(block, first, cols)
            for row, col in values:
                held, lane = divmod(first + col, 32)
                values[row, col] *= self._row * cute.arch.shuffle_sync(self._cols[held], lane)
            return values

        return scaled
