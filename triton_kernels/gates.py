"""Where gate and up lie in a preactivation.

A unit is one column of the activation's result. `INTERLEAVE` is the width of the alternating blocks
of gate and up columns, or None for two halves.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .layout import Layout, Rows, load_tile, store_tile


class Units(NamedTuple):
    """Consecutive units, from `first`, out of `total`."""

    first: Any
    index: Any
    total: Any


@triton.jit
def preact_column(
    unit: tl.tensor, is_up: tl.tensor, total: tl.tensor, INTERLEAVE: tl.constexpr
) -> tl.tensor:
    if INTERLEAVE is None:
        column = unit + is_up * total
    else:
        column = (unit // INTERLEAVE * 2 + is_up) * INTERLEAVE + unit % INTERLEAVE
    return column


@triton.jit
def split_halves(tile: tl.tensor) -> tl.tuple:
    """The left and right halves of a tile."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def split_alternate(tile: tl.tensor) -> tl.tuple:
    """The even and odd columns of a tile."""
    return tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()


@triton.jit
def load_gate_up(
    base: tl.tensor, layout: Layout, rows: Rows, units: Units, INTERLEAVE: tl.constexpr
) -> tl.tuple:
    if INTERLEAVE == 1:
        # One dense load, split in registers: loads of every other element would not be vectorised.
        cols = 2 * units.first + tl.arange(0, 2 * units.index.shape[0])
        gate, up = split_alternate(load_tile(base, layout, rows, cols, cols < layout.cols))
    else:
        live = units.index < units.total
        gate_cols = preact_column(units.index, 0, units.total, INTERLEAVE)
        up_cols = preact_column(units.index, 1, units.total, INTERLEAVE)
        gate = load_tile(base, layout, rows, gate_cols, live)
        up = load_tile(base, layout, rows, up_cols, live)
    return gate, up


@triton.jit
def store_gate_up(
    base: tl.tensor,
    layout: Layout,
    rows: Rows,
    units: Units,
    gate: tl.tensor,
    up: tl.tensor,
    INTERLEAVE: tl.constexpr,
) -> None:
    if INTERLEAVE == 1:
        cols = 2 * units.first + tl.arange(0, 2 * units.index.shape[0])
        store_tile(base, layout, rows, cols, cols < layout.cols, tl.interleave(gate, up))
    else:
        live = units.index < units.total
        gate_cols = preact_column(units.index, 0, units.total, INTERLEAVE)
        up_cols = preact_column(units.index, 1, units.total, INTERLEAVE)
        store_tile(base, layout, rows, gate_cols, live, gate)
        store_tile(base, layout, rows, up_cols, live, up)
