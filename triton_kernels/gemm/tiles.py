"""The tile map: from an index to a group, a place in its result and a range of K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..gates import preact_column
from ..schedule import DONE, GROUP, LENGTH, START, entry, tile_end


class Tiling(NamedTuple):
    groups: Any
    m: Any
    k: Any
    units: Any  # the columns of a @ b, or half of them where gate and up are paired
    tiles_m: Any  # per group; unused where rows are ragged
    tiles_n: Any
    along_n: Any  # 1 if the raster advances along N, 0 if along M
    swizzle: Any
    splits: Any
    sm_count: Any


class WorkTile(NamedTuple):
    slot: Any
    group: Any
    group_tiles: Any
    tile_n: Any
    row: Any  # the first
    row_end: Any  # of the group
    k_begin: Any
    k_end: Any


@triton.jit
def count_tiles(table: tl.tensor, tiling: Tiling, V: tl.constexpr) -> tl.tensor:
    if V.ragged_m:
        tiles_m = tile_end(table, tiling.groups, tiling.groups - 1, V.tile_m)
    else:
        tiles_m = tiling.groups * tiling.tiles_m
    return tiles_m * tiling.tiles_n


@triton.jit
def _find_slot(
    table: tl.tensor, groups: tl.tensor, row_tile: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """The first slot whose tiles end after `row_tile`."""
    low = 0
    high = groups - 1
    while low < high:
        middle = (low + high) // 2
        after = tile_end(table, groups, middle, V.tile_m) > row_tile
        high = tl.where(after, middle, high)
        low = tl.where(after, low, middle + 1)
    return low


@triton.jit
def _raster(index: tl.tensor, tiles_m: tl.tensor, tiling: Tiling) -> tl.tuple:
    """Walks bands `swizzle` tiles wide, so that tiles in flight share their operands in L2."""
    along_n = tiling.along_n != 0
    length = tl.where(along_n, tiling.tiles_n, tiles_m)
    breadth = tl.where(along_n, tiles_m, tiling.tiles_n)
    swizzle = tl.minimum(tiling.swizzle, breadth)
    band = index // (swizzle * length) * swizzle
    width = tl.minimum(swizzle, breadth - band)
    index -= band * length
    along, across = index // width, band + index % width
    return tl.where(along_n, across, along), tl.where(along_n, along, across)


@triton.jit
def _unfold(tile_m: tl.tensor, tile_n: tl.tensor, m: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Maps a rectangle of squares onto the lower triangle.

    The triangle's right half, turned upside down, fills the space above its left half.
    """
    DOWN: tl.constexpr = V.square // V.tile_m
    ACROSS: tl.constexpr = V.square // V.tile_n
    side = tl.cdiv(m, V.square)
    even = 1 - side % 2
    row, col = tile_m // DOWN, tile_n // ACROSS
    left = row >= col + even
    row = tl.where(left, row - even, side - 1 - row)
    col = tl.where(left, col, side - even - col)
    return row * DOWN + tile_m % DOWN, col * ACROSS + tile_n % ACROSS


@triton.jit
def locate(index: tl.tensor, table: tl.tensor, tiling: Tiling, V: tl.constexpr) -> WorkTile:
    row_tile = index // tiling.tiles_n
    if V.ragged_m:
        slot = _find_slot(table, tiling.groups, row_tile, V)
    else:
        slot = row_tile // tiling.tiles_m
    group = slot
    if table is not None:
        group = tl.load(entry(table, tiling.groups, GROUP, slot))
        start = tl.load(entry(table, tiling.groups, START, slot))
        length = tl.load(entry(table, tiling.groups, LENGTH, slot))

    if V.ragged_m:
        row, row_end = start, start + length
        tiles_m = tl.cdiv(length, V.tile_m)
        tiles_before = tile_end(table, tiling.groups, slot, V.tile_m) - tiles_m
    else:
        row, row_end = 0, tiling.m
        tiles_m = tiling.tiles_m
        tiles_before = slot * tiles_m
    if V.ragged_k:
        k_begin, k_end = start, start + length
    else:
        k_begin, k_end = 0, tiling.k

    tile_m, tile_n = _raster(index - tiles_before * tiling.tiles_n, tiles_m, tiling)
    if V.symmetric:
        tile_m, tile_n = _unfold(tile_m, tile_n, tiling.m, V)
    row += tile_m * V.tile_m
    return WorkTile(slot, group, tiles_m * tiling.tiles_n, tile_n, row, row_end, k_begin, k_end)


@triton.jit
def accumulator_columns(tile: WorkTile, tiling: Tiling, V: tl.constexpr) -> tl.tuple:
    """The column of ``a @ b`` in each column of the accumulator, and whether it exists.

    Unless they alternate, each subtile holds its gates on the left and their ups on the right.
    """
    lanes = tl.arange(0, V.tile_n)
    if V.paired and V.interleave != 1:
        HALF: tl.constexpr = V.subtile_n // 2
        # Mapped a vector at a time, so that the compiler sees that each is contiguous.
        vector, within = lanes // 8 * 8, lanes % 8
        units = tile.tile_n * V.tile_units + vector // V.subtile_n * HALF + vector % HALF
        cols = preact_column(units, vector // HALF % 2, tiling.units, V.interleave) + within
        live = units + within < tiling.units
    else:
        cols = tile.tile_n * V.tile_n + lanes
        live = cols < tiling.units * (V.tile_n // V.tile_units)
    return cols, live


@triton.jit
def signal_if_last(signal: tl.tensor, table: tl.tensor, tile: WorkTile, tiling: Tiling) -> None:
    """Counts a finished tile, and raises the group's signal if that was its last."""
    tl.debug_barrier()  # every thread's stores, before the one thread's release
    done = tl.atomic_add(entry(table, tiling.groups, DONE, tile.slot), 1, sem="acq_rel")
    if done == tile.group_tiles - 1:
        tl.atomic_add(signal, tiling.sm_count, sem="release")
