"""A kernel's run-time arguments: Python numbers on the host, and DSL values once traced."""

from typing import Any, NamedTuple

from .schedulers.maps import Grid

Number = Any


class Addresses(NamedTuple):
    """What changes from call to call. An absent tensor has address 0."""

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
    drow_partials: Number = 0  # fp32 (column tiles, all rows): each tile's share of drow_scale
    table: Number = 0  # see schedulers.table


class Extent(NamedTuple):
    """A matrix's sizes, and its strides in bytes."""

    rows: Number = 0
    cols: Number = 0
    groups: Number = 0
    pitch: Number = 0  # between rows if row-major, else between columns
    group_pitch: Number = 0


class Steps(NamedTuple):
    """A vector's strides in bytes."""

    group: Number = 0
    item: Number = 0


class Geometry(NamedTuple):
    """What a launch plan fixes."""

    m: Number
    n: Number
    k: Number
    groups: Number
    slice_k: Number  # the depth of one split-K slice: a multiple of tile_k, or all of K
    clusters: Number  # how many are launched
    dynamic: Number
    signal_total: Number
    grid: Grid
    a: Extent
    b: Extent
    out: Extent
    c: Extent
    postact: Extent
    bias: Steps
    row_scale: Steps
    alpha: Steps
    beta: Steps
    amax: Steps
    a_idx: Steps
    signals: Steps


class Arguments(NamedTuple):
    at: Addresses
    alpha: Number  # used where `at.alpha` is 0
    beta: Number
    geometry: Geometry
