"""Maps an accumulator column to its column of ``a @ b``.

Where gate and up are the two halves of b, a tile holds `tile_cols` gates and then their ups.
"""

from typing import Any

from .. import dsl
from ..params import Params
from ..variant import Variant


def product_column(variant: Variant, n: Any, tile: Any, column: Any) -> tuple[Any, Any]:
    """The column of b behind `column` of the `tile`-th tile along N, and whether it exists."""
    if not (variant.gated_product and variant.gate_halves):
        column = tile * variant.tile_n + column
        return column, column < n
    half, up = n >> 1, column >= variant.tile_cols
    where = dsl.control_flow.where
    column = tile * variant.tile_cols + where(up, column - variant.tile_cols, column)
    return where(up, column + half, column), column < half


def nearest_column(variant: Variant, n: Any, tile: Any, column: Any) -> Any:
    """As `product_column`, clamped to b's last column."""
    column, _ = product_column(variant, n, tile, column)
    return dsl.control_flow.where(column < n, column, n - 1)


def column_offset(variant: Variant, params: Params, name: str, column: Any, shift: Any = 0) -> Any:
    """The bytes from operand `name`'s first entry to that of a column of b, in either of a pair.

    An entry serves ``1 << shift`` columns.
    """
    stride, unsigned = getattr(params.strides, name).col, dsl.cutlass.Uint32
    if getattr(variant.operands, f"{name}_up") is None:
        return stride * unsigned(column >> shift)
    where, half, at = dsl.control_flow.where, params.n >> 1, params.addresses
    up, distance = column >= half, getattr(at, f"{name}_up") - getattr(at, name)
    within = stride * unsigned(where(up, column - half, column) >> shift)
    return within + where(up, distance, 0, dsl.cutlass.Int64)
