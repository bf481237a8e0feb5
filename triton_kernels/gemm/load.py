"""Operand loads: all that the mainloop knows of how plain `a` and `b` are stored.

An operand is opened once per tile, which gives `TilePointers`, and then loaded once per K step.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..layout import Layout, Rows, Strides, tile_pointers, vector_pointers


class MainloopArgs(NamedTuple):
    """The tensors that the mainloop reads, or else their layouts.

    Triton 3.6 forgets a layout's constants if the tuple has a bare integer, or if its last None
    comes before that layout. So the matrices come first, with the least often present last.
    """

    a: Any
    b: Any
    b_scales: Any = None
    a_scales: Any = None
    b_zeros: Any = None
    a_idx: Any = None
    a_global: Any = None
    b_global: Any = None
    # The up halves of a pair. They have the layouts of their gate halves, and none of their own.
    b_up: Any = None
    b_scales_up: Any = None
    b_zeros_up: Any = None
    b_global_up: Any = None


class TilePointers(NamedTuple):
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
def rows_of_a(args: MainloopArgs, layouts: MainloopArgs, rows: Rows, V: tl.constexpr) -> Rows:
    """The rows of `a` that some rows of the result are made from."""
    index, live = rows.index, rows.live
    if args.a_idx is not None and V.ragged_m:
        index, live = _gather(args.a_idx, layouts.a_idx, index, live, layouts.a.rows)
    return Rows(rows.group, index, live)


@triton.jit
def open_a(args: MainloopArgs, layouts: MainloopArgs, rows: Rows, V: tl.constexpr) -> TilePointers:
    ks = tl.arange(0, V.tile_k)
    if args.a_idx is not None and V.ragged_k:
        ks = tl.zeros_like(ks)  # `load_a` adds the gathered columns
    return TilePointers(tile_pointers(args.a, layouts.a, rows.group, rows.index, ks), rows.live)


@triton.jit
def open_b(
    args: MainloopArgs, layouts: MainloopArgs, columns: Rows, units: tl.tensor, V: tl.constexpr
) -> TilePointers:
    """`units` is the width of each half of a pair."""
    group, cols, ks = columns.group, columns.index, tl.arange(0, V.tile_k)
    pointers = tile_pointers(args.b, layouts.b, group, ks, cols)
    if args.b_up is not None:
        up = tile_pointers(args.b_up, layouts.b, group, ks, cols - units)
        pointers = tl.where((cols < units)[None, :], pointers, up)
    return TilePointers(pointers, columns.live)


@triton.jit
def load_a(
    start: TilePointers,
    args: MainloopArgs,
    layouts: MainloopArgs,
    k: tl.tensor,
    k_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """The (tile_m, tile_k) tile that starts at `k`, with zeros outside the operand."""
    ks = k + tl.arange(0, V.tile_k)
    # The layout's own extent is the one that is known to be a multiple of the vector width.
    live = ks < (k_end if V.ragged_k else layouts.a.cols)
    if args.a_idx is not None and V.ragged_k:
        source, live = _gather(args.a_idx, layouts.a_idx, ks, live, layouts.a.cols)
        offset = source.to(tl.int64)[None, :] * layouts.a.col_stride
    else:
        offset = tl.cast(k, tl.int64) * layouts.a.col_stride
    mask = start.live[:, None] & live[None, :]
    return round_to_tf32(tl.load(start.pointers + offset, mask, other=0.0), V)


@triton.jit
def load_b(
    start: TilePointers, layout: Layout, k: tl.tensor, k_end: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The (tile_k, tile_n) tile that starts at `k`, with zeros outside the operand."""
    live = k + tl.arange(0, V.tile_k) < (k_end if V.ragged_k else layout.rows)
    offset = tl.cast(k, tl.int64) * layout.row_stride
    mask = live[:, None] & start.live[None, :]
    return round_to_tf32(tl.load(start.pointers + offset, mask, other=0.0), V)
