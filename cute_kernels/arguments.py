"""A kernel's run-time arguments: Python numbers on the host, and DSL values once traced."""

from typing import Any, NamedTuple

from .schedulers.maps import Grid

Number = Any


class Addresses(NamedTuple):
    """The tensors' addresses, which change from call to call. An absent tensor has address 0."""

    a: Number = 0
    b: Number = 0
    out: Number = 0
    c: Number = 0
    postact: Number = 0
    bias: Number = 0
    row_scale: Number = 0
    alpha: Number = 0
    beta: Number = 0
    amax: Number = 0
    a_idx: Number = 0
    signals: Number = 0
    a_scales: Number = 0
    b_scales: Number = 0
    out_scales: Number = 0
    drow_partials: Number = 0  # fp32 (column tiles, all rows): each tile's share of drow_scale
    table: Number = 0  # see schedulers.table


LEADING = 3  # the addresses that are passed one by one. The others come as a list


class Extent(NamedTuple):
    """A matrix's sizes, and its strides in bytes."""

    rows: Number = 0
    cols: Number = 0
    groups: Number = 0
    pitch: Number = 0  # between rows if row-major, else between columns
    group_pitch: Number = 0


class Strides(NamedTuple):
    """A vector's strides in bytes."""

    group: Number = 0
    item: Number = 0


class ScaleStrides(NamedTuple):
    """Where scales lie, in bytes. Row i (for b, column i) has those of line ``i >> shift``."""

    group: Number = 0
    line: Number = 0
    block: Number = 0  # along K, or along an output's columns
    shift: Number = 0


class Params(NamedTuple):
    """Sizes, strides and the schedule: the arguments that a launch plan fixes."""

    m: Number = 0
    n: Number = 0
    k: Number = 0
    groups: Number = 0
    slice_k: Number = 0  # the K of one split-K slice: a multiple of tile_k, or all of K
    clusters: Number = 0  # how many are launched
    dynamic: Number = 0
    dependent: Number = 0  # whether the launch may start before the last one has ended
    signal_total: Number = 0
    grid: Grid = Grid.of(1, 1, 1, True, 1, False)
    a: Extent = Extent()
    b: Extent = Extent()
    out: Extent = Extent()
    c: Extent = Extent()
    postact: Extent = Extent()
    bias: Strides = Strides()
    row_scale: Strides = Strides()
    alpha: Strides = Strides()
    beta: Strides = Strides()
    amax: Strides = Strides()
    a_idx: Strides = Strides()
    signals: Strides = Strides()
    a_scales: ScaleStrides = ScaleStrides()
    b_scales: ScaleStrides = ScaleStrides()
    out_scales: ScaleStrides = ScaleStrides()


class Arguments(NamedTuple):
    at: Addresses
    alpha: Number  # used where `at.alpha` is 0
    beta: Number
    params: Params
