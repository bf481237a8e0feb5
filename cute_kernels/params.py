"""A kernel's run-time parameters, and how a launch derives them from its sizes. No DSL import.

These are plain integer functions, like the tile maps. The compiled host code runs them on every
launch, so one plan serves any m and k.
"""

from typing import Any, NamedTuple

from .operands import Operands, Strides
from .schedulers.maps import LANES, MAX_TILES, Grid, Int, ceil_div, maximum, minimum, select
from .variant import Variant

ONE_PER_TILE = MAX_TILES  # as `Fixed.max_clusters`: a launch that is not persistent


class Fixed(NamedTuple):
    """The arguments that depend on none of m, k and source_rows. See `launch.convert`."""

    n: Int
    groups: Int
    strides: Operands
    along_m: Int = 0  # the raster order
    swizzle: Int = 1
    splits: Int = 1  # the most split-K slices
    max_clusters: Int = ONE_PER_TILE
    dynamic: Int = 0  # whether clusters claim tiles from the table's work counter
    dependent: Int = 0  # whether the launch may start before the previous kernel has ended
    signal_total: Int = 0  # what is added to the signal of a finished group
    a_scale_shift: Int = 0  # log2 of the rows of a that share a scale
    b_scale_shift: Int = 0  # and of the columns of b
    wave: Int = 1  # how many clusters run at once


class Params(NamedTuple):
    """What the device code receives."""

    addresses: Operands
    strides: Operands
    alpha: Any
    beta: Any
    m: Int
    n: Int
    k: Int
    groups: Int
    source_rows: Int  # a's extent along the gathered dimension
    slice_k: Int  # the K of one split-K slice: a multiple of tile_k
    slices: Int  # with stream-K, the most
    clusters: Int  # how many are launched
    dynamic: Int
    signal_total: Int
    a_scale_shift: Int
    b_scale_shift: Int
    grid: Grid
    wave: Int


class Extent(NamedTuple):
    """A matrix as TMA sees it: its sizes, and its strides in bytes."""

    rows: Int
    cols: Int
    groups: Int
    pitch: Int  # between rows if row-major, else between columns
    group_pitch: Int


def split_slices(k: Int, splits: Int, tile_k: int) -> tuple[Int, Int]:
    """The K of a slice, and how many slices there are: at most `splits`, and none empty."""
    k_tiles = ceil_div(k, tile_k)
    each = ceil_div(k_tiles, splits)
    return each * tile_k, ceil_div(k_tiles, each)


def derive(
    variant: Variant,
    addresses: Operands,
    alpha: Any,
    beta: Any,
    m: Int,
    k: Int,
    source_rows: Int,
    fixed: Fixed,
) -> Params:
    """An m or k of 0 gives no clusters, which CUDA refuses to launch."""
    max_clusters = select(minimum(m, k) > 0, fixed.max_clusters, 0)
    m, k = maximum(m, 1), maximum(k, 1)
    slice_k, slices = split_slices(k, fixed.splits, variant.tile_k) if variant.split_k else (k, 1)
    tiles_m = ceil_div(m, variant.cluster_rows)
    tiles_n = ceil_div(fixed.n, variant.tile_n * variant.cluster_n)
    along_m = 1 if variant.symmetric else fixed.along_m
    slots = fixed.groups * slices
    grid = Grid.of(tiles_m, tiles_n, slots, along_m, fixed.swizzle, variant.symmetric)
    if variant.grouping == "cu_seqlens_m":  # each further group can add a partial tile
        grid = grid._replace(total=(tiles_m + minimum(fixed.groups, m) - 1) * tiles_n)
    clusters = grid.total
    if variant.stream_k:  # a lane watches each slice, and only a group's own K may leave one empty
        slices = minimum(minimum(fixed.splits, LANES), ceil_div(k, variant.tile_k))
        clusters = minimum(clusters * slices, clusters + fixed.wave)
    strides = {name: getattr(fixed.strides, name) or Strides() for name in addresses.present()}
    return Params(
        addresses=addresses,
        strides=Operands(**strides),
        alpha=alpha,
        beta=beta,
        m=m,
        n=fixed.n,
        k=k,
        groups=fixed.groups,
        source_rows=source_rows,
        slice_k=slice_k,
        slices=slices,
        clusters=minimum(max_clusters, clusters),
        dynamic=fixed.dynamic,
        signal_total=fixed.signal_total,
        a_scale_shift=fixed.a_scale_shift,
        b_scale_shift=fixed.b_scale_shift,
        grid=grid,
        wave=fixed.wave,
    )


def _shape(variant: Variant, params: Params, name: str) -> tuple[Int, Int]:
    m, n, k = params.m, params.n, params.k
    if name == "a" and variant.operands.a_idx:
        along_k = variant.grouping == "cu_seqlens_k"
        return (m, params.source_rows) if along_k else (params.source_rows, k)
    if name == "a":
        return m, k
    if name == "b":
        return k // variant.format.b_packing, n
    if name == "postact":
        return m, n >> 1 if variant.gated_product else n
    return m, 2 * n if variant.activation.gated and variant.epilogue == "dact" else n


def extent(variant: Variant, params: Params, name: str) -> Extent:
    """Of a, b, out, c or postact. That of b includes both halves of a pair."""
    name = name.removesuffix("_up")
    (rows, cols), strides = _shape(variant, params, name), getattr(params.strides, name)
    pitch = strides.row if getattr(variant.operands, name).row_major else strides.col
    if name == "out" and variant.split_k:
        return Extent(rows, cols, params.groups * params.slices, pitch, pitch * rows)
    if name == "out" and variant.symmetric:  # stored by rows, whichever order it has
        pitch = maximum(strides.row, strides.col)
    return Extent(rows, cols, params.groups, pitch, strides.group)
