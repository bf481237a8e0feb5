"""Operand loads: all that the mainloop knows of how plain `a` and `b` are stored.

An operand is opened once per tile, which gives a `Cursor`, and then loaded once per step of K.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..layout import Layout, Rows, Strides, tile_pointers, vector_pointers


class Factors(NamedTuple):
    """The tensors that the mainloop reads, or else their layouts.

    Triton 3.6 forgets a layout's constants if the tuple has a bare integer, or if its last None
    comes before that layout. So the matrices come first, with the least often present last.
    """

    a: Any
    b: Any
    b_scales: Any = None
    a_scales: Any = None
    a_idx: Any = None
    a_global: Any = None
    b_global: Any = None


class Cursor(NamedTuple):
    """The addresses of an operand's tile at K = 0, and which of its rows or columns exist."""

    pointers: Any
    live: Any


@triton.jit
def _gather(
    a_idx: tl.tensor, strides: Strides, index: tl.tensor, live: tl.tensor, limit: tl.tensor
) -> tl.tuple:
    source = tl.load(vector_pointers(a_idx, strides, 0, index), live, other=0)
    return source, live & (source >= 0) & (source < limit)


@triton.jit
def round_to_tf32(x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.tf32:
        # Tensor cores truncate to TF32, which biases every product towards zero. So round first.
        bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
        x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def rows_of_a(factors: Factors, layouts: Factors, rows: Rows, V: tl.constexpr) -> Rows:
    """The rows of `a` that some rows of the result are made from."""
    index, live = rows.index, rows.live
    if factors.a_idx is not None and V.ragged_m:
        index, live = _gather(factors.a_idx, layouts.a_idx, index, live, layouts.a.rows)
    return Rows(rows.group, index, live)


@triton.jit
def open_a(factors: Factors, layouts: Factors, rows: Rows, V: tl.constexpr) -> Cursor:
    depth = tl.arange(0, V.tile_k)
    if factors.a_idx is not None and V.ragged_k:
        depth = tl.zeros_like(depth)  # `load_a` adds the gathered columns
    return Cursor(tile_pointers(factors.a, layouts.a, rows.group, rows.index, depth), rows.live)


@triton.jit
def open_b(
    factors: Factors,
    layouts: Factors,
    group: tl.tensor,
    cols: tl.tensor,
    live: tl.tensor,
    V: tl.constexpr,
) -> Cursor:
    return Cursor(tile_pointers(factors.b, layouts.b, group, tl.arange(0, V.tile_k), cols), live)


@triton.jit
def load_a(
    cursor: Cursor,
    factors: Factors,
    layouts: Factors,
    k: tl.tensor,
    k_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """The (tile_m, tile_k) tile that starts at `k`, with zeros outside the operand."""
    depth = k + tl.arange(0, V.tile_k)
    # The layout's own extent is the one that is known to be a multiple of the vector width.
    live = depth < (k_end if V.ragged_k else layouts.a.cols)
    if factors.a_idx is not None and V.ragged_k:
        source, live = _gather(factors.a_idx, layouts.a_idx, depth, live, layouts.a.cols)
        offset = source.to(tl.int64)[None, :] * layouts.a.col_stride
    else:
        offset = tl.cast(k, tl.int64) * layouts.a.col_stride
    mask = cursor.live[:, None] & live[None, :]
    return round_to_tf32(tl.load(cursor.pointers + offset, mask, other=0.0), V)


@triton.jit
def load_b(
    cursor: Cursor, layout: Layout, k: tl.tensor, k_end: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The (tile_k, tile_n) tile that starts at `k`, with zeros outside the operand."""
    live = k + tl.arange(0, V.tile_k) < (k_end if V.ragged_k else layout.rows)
    offset = tl.cast(k, tl.int64) * layout.row_stride
    mask = live[:, None] & cursor.live[None, :]
    return round_to_tf32(tl.load(cursor.pointers + offset, mask, other=0.0), V)
