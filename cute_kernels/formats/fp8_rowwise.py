"""FP8 with an fp32 scale for each row of a and each column of b.

The scales do not change along K, so they are applied once, to the finished accumulator. They are
loaded before the mainloop, straight into registers.
"""

from collections.abc import Callable
from typing import Any

from .. import dsl
from ..memory.columns import column_offset, product_column
from ..params import Params
from ..variant import ITEM_BYTES, Variant
from .base import Format


def _load(address: Any, exists: Any) -> Any:
    return dsl.ptx.as_float(dsl.ptx.load_global(address, 4, exists))


class Fp8Rowwise(Format):
    def row_scale(self, variant: Variant, params: Params, tile: Any, row: Any, exists: Any) -> Any:
        """The scale of a row of a after any gather, or 0."""
        if a_idx := variant.operands.a_idx:
            address = params.addresses.a_idx + params.strides.a_idx.row * row
            row = dsl.ptx.load_global(address, ITEM_BYTES[a_idx.dtype], exists, otherwise=-1)
            exists = (row >= 0) & (row < params.source_rows)
        a = params.strides.a_scales
        return _load(params.addresses.a_scales + a.group * tile.group + a.row * row, exists)

    def column_scales(self, variant: Variant, params: Params, tile: Any, lane: Any) -> Callable:
        """Each lane loads every 32nd column's scale.

        Returns ``f(col, offset=0)``, for a whole warp to call: the scale of column `col` of the
        tile, or of one that is a run-time `offset` further on, among the same 32.
        """
        b, scales = params.strides.b_scales, []
        for first in range(0, variant.tile_n, 32):
            col, exists = product_column(variant, params.n, tile.n, first + lane)
            address = params.addresses.b_scales + b.group * tile.group
            scales.append(_load(address + column_offset(variant, params, "b_scales", col), exists))
        shuffle = dsl.cutlass.cute.arch.shuffle_sync
        return lambda col, offset=0: shuffle(scales[col // 32], offset + col % 32)

    def load_epilogue_scales(self, variant: Variant, params: Params, part: Any) -> Any:
        tile, lane = part.tile, dsl.cutlass.cute.arch.lane_idx()
        row = tile.first_row + part.row + lane
        row_scale = self.row_scale(variant, params, tile, row, lane < part.rows)
        column_scale = self.column_scales(variant, params, tile, lane)

        def scaled(read: Any, block: int, first: int, cols: int) -> Any:
            values = read(block, first, cols)
            for row, col in values:
                values[row, col] *= row_scale * column_scale(first + col)
            return values

        return scaled
