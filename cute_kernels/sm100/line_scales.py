"""fp32 scales that do not change along K, and are applied when the accumulator is read."""

from cutlass import cute

from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.fragment import Values
from ..epilogue.part import TilePart
from ..epilogue.vectors import load_item
from ..memory.columns import product_column
from ..params import Params


class LineScales:
    """A thread fetches its own row's scale, and that of every 32nd column."""

    def __init__(self, params: Params, part: TilePart) -> None:
        at, strides, tile = params.addresses, params.strides, part.tile
        variant, lane = part.buffers.variant, cute.arch.lane_idx()
        row = tile.first_row + part.row + lane
        address = at.a_scales + strides.a_scales.group * tile.group + strides.a_scales.row * row
        self._row, self._cols = load_item(address, "float32", lane < part.rows), []
        for first in range(0, variant.tile_n, 32):
            col, exists = product_column(variant, params.n, tile.n, first + lane)
            address = at.b_scales + strides.b_scales.group * tile.group + strides.b_scales.col * col
            self._cols.append(load_item(address, "float32", exists))

    def applied_to(self, read: ReadAccumulator) -> ReadAccumulator:
        def scaled(block: int, first: int, cols: int) -> Values:
            values = read(block, first, cols)
            for row, col in values:
                held, lane = divmod(first + col, 32)
                values[row, col] *= self._row * cute.arch.shuffle_sync(self._cols[held], lane)
            return values

        return scaled
