"""From a tile of ``a @ b`` to the outputs, a subtile at a time so that it fits in registers."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..descriptor import store_box
from ..gates import (
    Units,
    load_gate_up,
    preact_column,
    split_alternate,
    split_halves,
    store_gate_up,
)
from ..layout import Layout, Rows, Strides, load_tile, store_tile, tile_pointers, vector_pointers
from .tiles import Tiling, WorkTile


class EpilogueArgs(NamedTuple):
    """The tensors that the epilogue touches, or else their layouts; None where there is none."""

    out: Any
    postact: Any
    c: Any
    bias: Any
    alpha: Any  # a number if it has no layout
    beta: Any
    row_scale: Any
    amax: Any
    signals: Any
    bias_up: Any  # of a pair, in the layout of `bias`
    drow_partials: Any  # each tile's share of drow_scale, as (group, column of tiles, row)


class TileContext(NamedTuple):
    """What the subtiles of one tile share."""

    rows: Rows
    c_rows: Rows  # none is live if beta is 0
    first_row: Any
    alpha: Any
    beta: Any
    row_scale: Any
    out_descriptor: Any


@triton.jit
def _scalar(value: tl.tensor, strides: Strides, group: tl.tensor) -> tl.tensor:
    if strides is not None:
        value = tl.load(vector_pointers(value, strides, group, 0))
    return value


@triton.jit
def _bias(
    base: tl.tensor, strides: Strides, group: tl.tensor, cols: tl.tensor, live: tl.tensor
) -> tl.tensor:
    bias = tl.load(vector_pointers(base, strides, group, cols), live, other=0.0)
    return bias.to(tl.float32)[None, :]


@triton.jit
def _row_amax(value: tl.tensor, out: tl.tensor, rows: Rows, live: tl.tensor) -> tl.tensor:
    """Each row's largest magnitude once rounded for `out`, as bits: NaN then orders above Inf."""
    bits = value.to(out.dtype.element_ty).to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(tl.where(rows.live[:, None] & live[None, :], bits, 0), 1)


@triton.jit
def _store_mirrored(
    out: tl.tensor, layout: Layout, at: TileContext, units: Units, value: tl.tensor
) -> None:
    """Stores the part on or below the diagonal, and the same bits above it."""
    rows, cols, live = at.rows, units.index, units.index < units.total
    value = value.to(out.dtype.element_ty)
    if at.first_row >= units.first + cols.shape[0]:
        store_tile(out, layout, rows, cols, live, value)
        store_tile(out, layout, Rows(rows.group, cols, live), rows.index, rows.live, value.T)
    elif at.first_row + rows.index.shape[0] > units.first:
        # A mask that follows the diagonal rules out vector stores, so only these subtiles get one.
        lower = rows.live[:, None] & (rows.index[:, None] >= cols[None, :])
        tl.store(tile_pointers(out, layout, rows.group, rows.index, cols), value, lower)
        tl.store(tile_pointers(out, layout, rows.group, cols, rows.index), value.T, lower.T)


@triton.jit
def _forward(
    acc: tl.tensor,
    args: EpilogueArgs,
    layouts: EpilogueArgs,
    at: TileContext,
    units: Units,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Stores the preactivation if that is wanted, and returns its activation."""
    rows, live = at.rows, units.index < units.total
    z = acc * at.alpha
    if V.gated:
        gate, up = split_alternate(z) if V.interleave == 1 else split_halves(z)
        if layouts.c is not None:
            c_gate, c_up = load_gate_up(args.c, layouts.c, at.c_rows, units, V.interleave)
            gate += at.beta * c_gate
            up += at.beta * c_up
        if layouts.bias is not None:
            gate_cols = preact_column(units.index, 0, units.total, V.interleave)
            up_cols = preact_column(units.index, 1, units.total, V.interleave)
            gate += _bias(args.bias, layouts.bias, rows.group, gate_cols, live)
            if args.bias_up is None:
                up += _bias(args.bias, layouts.bias, rows.group, up_cols, live)
            else:
                up += _bias(args.bias_up, layouts.bias, rows.group, gate_cols, live)
        if layouts.out is not None:
            store_gate_up(args.out, layouts.out, rows, units, gate, up, V.interleave)
        y = ACTIVATION(gate, up)[0]
    else:
        if layouts.c is not None:
            z += at.beta * load_tile(args.c, layouts.c, at.c_rows, units.index, live)
        if layouts.bias is not None:
            z += _bias(args.bias, layouts.bias, rows.group, units.index, live)
        if V.symmetric:
            _store_mirrored(args.out, layouts.out, at, units, z)
        elif at.out_descriptor is not None:
            store_box(at.out_descriptor, rows.group, at.first_row, units.first, z)
        elif layouts.out is not None:
            store_tile(args.out, layouts.out, rows, units.index, live, z)
        y = ACTIVATION(z)[0]
    return y


@triton.jit
def _backward(
    g: tl.tensor,
    args: EpilogueArgs,
    layouts: EpilogueArgs,
    at: TileContext,
    units: Units,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Stores the preactivation's gradient. Returns the activation and that gradient's amax."""
    rows, live = at.rows, units.index < units.total
    g *= at.row_scale
    if V.gated:
        gate, up = load_gate_up(args.c, layouts.c, at.c_rows, units, V.interleave)
        y, dgate, dup = ACTIVATION(at.beta * gate, at.beta * up)
        dgate, dup = g * dgate, g * dup
        store_gate_up(args.out, layouts.out, rows, units, dgate, dup, V.interleave)
        row_amax = tl.maximum(
            _row_amax(dgate, args.out, rows, live), _row_amax(dup, args.out, rows, live)
        )
    else:
        y, slope = ACTIVATION(at.beta * load_tile(args.c, layouts.c, at.c_rows, units.index, live))
        store_tile(args.out, layouts.out, rows, units.index, live, g * slope)
        row_amax = _row_amax(g * slope, args.out, rows, live)
    return y, row_amax


@triton.jit
def _subtiles(
    acc: tl.tensor,
    args: EpilogueArgs,
    layouts: EpilogueArgs,
    at: TileContext,
    first: tl.tensor,
    total: tl.tensor,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Finishes the units from `first`. Returns each row's share of amax and of drow_scale.

    The compiler drops whichever of those two is not used.
    """
    WIDTH: tl.constexpr = acc.shape[1] * V.tile_units // V.tile_n
    if acc.shape[1] > V.subtile_n:
        left, right = split_halves(acc)
        row_amax, row_sum = _subtiles(left, args, layouts, at, first, total, V, ACTIVATION)
        more = _subtiles(right, args, layouts, at, first + WIDTH // 2, total, V, ACTIVATION)
        row_amax, row_sum = tl.maximum(row_amax, more[0]), row_sum + more[1]
    else:
        units = Units(first, first + tl.arange(0, WIDTH), total)
        live = units.index < total
        row_amax, row_sum = 0, 0.0
        if V.backward:
            g = acc * at.alpha
            y, row_amax = _backward(g, args, layouts, at, units, V, ACTIVATION)
            row_sum = tl.sum(tl.where(live[None, :], g * y, 0.0), 1)
        else:
            y = _forward(acc, args, layouts, at, units, V, ACTIVATION)
        if layouts.postact is not None:
            y *= at.row_scale
            store_tile(args.postact, layouts.postact, at.rows, units.index, live, y)
            if not V.backward:
                row_amax = _row_amax(y, args.postact, at.rows, live)
    return row_amax, row_sum


@triton.jit
def epilogue(
    acc: tl.tensor,
    args: EpilogueArgs,
    layouts: EpilogueArgs,
    out_descriptor: tl.tensor_descriptor,
    tile: WorkTile,
    rows: Rows,
    tiling: Tiling,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    alpha = _scalar(args.alpha, layouts.alpha, tile.group)
    beta = _scalar(args.beta, layouts.beta, tile.group)
    row_scale = 1.0
    if layouts.row_scale is not None:
        scales = vector_pointers(args.row_scale, layouts.row_scale, tile.group, rows.index)
        row_scale = tl.load(scales, rows.live, other=0.0).to(tl.float32)[:, None]
    c_rows = Rows(rows.group, rows.index, rows.live & (beta.broadcast_to(V.tile_m) != 0.0))
    at = TileContext(rows, c_rows, tile.row, alpha, beta, row_scale, out_descriptor)

    first = tile.tile_n * V.tile_units
    row_amax, row_sum = _subtiles(acc, args, layouts, at, first, tiling.units, V, ACTIVATION)

    if layouts.amax is not None:
        amax = vector_pointers(args.amax, layouts.amax, tile.group, 0)
        tl.atomic_max(amax.to(tl.pointer_type(tl.int32)), tl.max(row_amax), sem="relaxed")
    if layouts.drow_partials is not None:
        sums = args.drow_partials + tile.tile_n.to(tl.int64) * layouts.drow_partials.row_stride
        sums += tile.group.to(tl.int64) * layouts.drow_partials.group_stride
        tl.store(sums + rows.index, row_sum, rows.live)
