"""Which column of ``a @ b`` an accumulator column holds."""

from typing import Any

from .trace import where
from .variant import Variant


def product_column(variant: Variant, n: Any, tile: Any, column: Any) -> tuple[Any, Any]:
    """For a column of the `tile`-th tile along N: its column in b, and whether there is one."""
    if not (variant.gated_product and variant.gate_halves):
        column = tile * variant.tile_n + column
        return column, column < n
    half, up = n >> 1, column >= variant.tile_cols
    column = tile * variant.tile_cols + where(up, column - variant.tile_cols, column)
    return where(up, column + half, column), column < half


def nearest_column(variant: Variant, n: Any, tile: Any, column: Any) -> Any:
    """As `product_column`, with b's last column for one that is past its end."""
    column, _ = product_column(variant, n, tile, column)
    return where(column < n, column, n - 1)
