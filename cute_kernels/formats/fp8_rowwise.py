"""FP8 with an fp32 scale for each row of a and each column of b, on Blackwell."""

from typing import Any

from .. import dsl
from ..memory.columns import product_column
from ..params import Params
from ..variant import Variant
from .base import Format


class Fp8Rowwise(Format):
    """The scales do not change along K, so they are applied when the accumulator is read."""

    def load_epilogue_scales(self, variant: Variant, params: Params, part: Any) -> Any:
        """A thread loads its own row's scale, and that of every 32nd column."""
        arch, at, tile = dsl.cutlass.cute.arch, params.addresses, part.tile
        a, b, lane = params.strides.a_scales, params.strides.b_scales, arch.lane_idx()

        def load(address: Any, exists: Any) -> Any:
            return dsl.ptx.as_float(dsl.ptx.load_global(address, 4, exists))

        own_row = tile.first_row + part.row + lane
        row_scale = load(at.a_scales + a.group * tile.group + a.row * own_row, lane < part.rows)
        col_scales = []
        for first in range(0, variant.tile_n, 32):
            col, exists = product_column(variant, params.n, tile.n, first + lane)
            col_scales.append(load(at.b_scales + b.group * tile.group + b.col * col, exists))

        def scaled(read: Any, block: int, first: int, cols: int) -> Any:
            values = read(block, first, cols)
            for row, col in values:
                held, owner = divmod(first + col, 32)
                values[row, col] *= row_scale * arch.shuffle_sync(col_scales[held], owner)
            return values

        return scaled
