"""Prepares a grouped GEMM: the table that its scheduler searches, and the rows that no tile writes.

The table is int32: a header of zeros, whose first element is the work counter, then arrays with one
entry per slot. A slot is a position in the order in which groups start. A GEMM leaves the counter
at zero, so one table may serve several GEMMs in turn.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dependent import let_next_start
from .layout import Layout, tile_pointers

HEADER = tl.constexpr(4)
GROUP = tl.constexpr(0)
START = tl.constexpr(1)
LENGTH = tl.constexpr(2)
DONE = tl.constexpr(3)  # zeros, in which the GEMM counts each group's finished tiles
# The first of HEIGHTS arrays. That of height h is the running sum of ceil(length / (8 << h)).
TILE_END = tl.constexpr(4)
HEIGHTS = tl.constexpr(8)

SLOTS = tl.constexpr(512)  # per step of the scan
ZERO_ROWS = tl.constexpr(16)
ZERO_COLS = tl.constexpr(256)


class Groups(NamedTuple):
    """What the schedule is made from, apart from the tensors."""

    total: Any  # the number of groups
    limit: Any  # no group's range goes past this
    height: Any  # which of the TILE_END arrays the GEMM reads
    cumulative: Any  # constexpr: the extents are offsets, not lengths
    extents_stride: Any
    order_stride: Any
    signals_stride: Any
    sm_count: Any
    no_tiles: Any  # 1 if the result is empty, so that no group has a tile to finish


@triton.constexpr_function
def height_of(tile_rows: int) -> int:
    return tile_rows.bit_length() - 4


@triton.jit
def entry(table: tl.tensor, groups: tl.tensor, array: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The address of one slot's entry in one of the table's arrays."""
    return table + HEADER + array * groups + slot


@triton.jit
def tile_end(table: tl.tensor, groups: tl.tensor, slot: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """How many tiles of ROWS rows the slots up to and including `slot` take."""
    return tl.load(entry(table, groups, TILE_END + height_of(ROWS), slot))


@triton.jit
def write_slots(
    table: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    slot: tl.tensor,
    entries: tl.tuple,
    tiles_before: tl.tensor,
) -> tl.tensor:
    """Stores (group, start, length) for a run of slots. Returns the tiles up to the run's end."""
    group, start, length = entries
    live, tiles = slot < groups, tl.cdiv(length, 8 << height)
    tl.store(entry(table, groups, GROUP, slot), group, live)
    tl.store(entry(table, groups, START, slot), start, live)
    tl.store(entry(table, groups, LENGTH, slot), length, live)
    ends = tiles_before + tl.cumsum(tiles, 0)
    tl.store(entry(table, groups, TILE_END + height, slot), ends, live)
    return tiles_before + tl.sum(tiles)


@triton.jit
def zero_counters(table: tl.tensor, groups: tl.tensor) -> None:
    for first in range(0, groups, SLOTS):
        slot = first + tl.arange(0, SLOTS)
        tl.store(entry(table, groups, DONE, slot), 0, slot < groups)
    tl.store(table + tl.arange(0, HEADER), 0)


@triton.jit
def _maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def running_maximum(x: tl.tensor) -> tl.tensor:
    return tl.associative_scan(x, 0, _maximum)


@triton.jit
def load_clamped(
    values: tl.tensor, stride: tl.tensor, index: tl.tensor, mask: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    value = tl.load(values + tl.cast(index, tl.int64) * stride, mask, other=0)
    return tl.minimum(tl.maximum(value, 0), limit).to(tl.int32)


@triton.jit
def _extent(extents: tl.tensor, groups: Groups, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return load_clamped(extents, groups.extents_stride, index, mask, groups.limit)


@triton.jit
def _starts(extents: tl.tensor, groups: Groups, group: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The running maximum of the offsets, which keeps ranges apart whatever the offsets hold."""
    offsets = _extent(extents, groups, group, group < groups.total)
    return tl.maximum(running_maximum(offsets), floor)


@triton.jit
def _is_permutation(table: tl.tensor, order: tl.tensor, groups: Groups) -> tl.tensor:
    """Whether the order names every group. LENGTH holds the marks meanwhile."""
    lanes, total = tl.arange(0, SLOTS), groups.total
    for first in range(0, total, SLOTS):
        tl.store(entry(table, total, LENGTH, first + lanes), 0, first + lanes < total)
    tl.debug_barrier()  # the zeros, before other threads' marks
    for first in range(0, total, SLOTS):
        live = first + lanes < total
        group = load_clamped(order, groups.order_stride, first + lanes, live, total - 1)
        tl.atomic_or(entry(table, total, LENGTH, group), 1, live, sem="relaxed")
    tl.debug_barrier()  # the marks, before other threads' loads
    named = 0
    for first in range(0, total, SLOTS):
        marks = entry(table, total, LENGTH, first + lanes)
        named += tl.sum(tl.load(marks, first + lanes < total, other=0, volatile=True))
    tl.debug_barrier()  # those loads, before the lengths that replace the marks
    return named == total


@triton.jit
def _fill_table(
    table: tl.tensor, extents: tl.tensor, order: tl.tensor, signals: tl.tensor, groups: Groups
) -> None:
    lanes = tl.arange(0, SLOTS)
    total = groups.total
    floor = 0
    if order is not None:
        ordered = _is_permutation(table, order, groups)
    if groups.cumulative and order is not None:
        # The starts are found in group order and read in slot order; DONE holds them meanwhile.
        for first in range(0, total, SLOTS):
            starts = _starts(extents, groups, first + lanes, floor)
            floor = tl.max(starts)
            tl.store(entry(table, total, DONE, first + lanes), starts, first + lanes < total)
        tl.debug_barrier()  # those stores, before other threads' loads

    tiles_before = 0
    for first in range(0, total, SLOTS):
        slot = first + lanes
        live = slot < total
        group = slot
        if order is not None:
            wanted = load_clamped(order, groups.order_stride, slot, live, total - 1)
            group = tl.where(ordered, wanted, slot)
        start = tl.zeros_like(slot)
        if groups.cumulative:
            end = _extent(extents, groups, group + 1, live)
            if order is None:
                start = _starts(extents, groups, group, floor)
                floor = tl.max(start)
            else:
                start = tl.load(entry(table, total, DONE, group), live, other=0)
            length = tl.maximum(end - start, 0)
        elif extents is not None:
            length = _extent(extents, groups, group, live)
        else:
            length = tl.where(live, groups.limit, 0)
        entries = (group, start, length)
        tiles_before = write_slots(table, total, groups.height, slot, entries, tiles_before)
        if signals is not None:
            idle = live & ((length == 0) | (groups.no_tiles != 0))
            signal = signals + group.to(tl.int64) * groups.signals_stride
            tl.atomic_add(signal, groups.sm_count, idle, sem="relaxed")

    tl.debug_barrier()  # the loads of the starts, before the zeros that replace them
    zero_counters(table, total)


@triton.jit
def _zero_rows(
    out: tl.tensor, layout: Layout, span: tl.tuple, part: tl.tensor, parts: tl.tensor
) -> None:
    """Zeroes every `parts`-th block of a span of rows."""
    group, begin, end = span
    across = tl.cdiv(layout.cols, ZERO_COLS)
    for block in range(part, tl.cdiv(end - begin, ZERO_ROWS) * across, parts):
        rows = begin + block // across * ZERO_ROWS + tl.arange(0, ZERO_ROWS)
        cols = block % across * ZERO_COLS + tl.arange(0, ZERO_COLS)
        mask = (rows < end)[:, None] & (cols < layout.cols)[None, :]
        tl.store(tile_pointers(out, layout, group, rows, cols), 0.0, mask)


@triton.jit
def _zero_outside(out: tl.tensor, layout: Layout, extents: tl.tensor, groups: Groups) -> None:
    worker, workers = tl.program_id(0) - 1, tl.num_programs(0) - 1
    if groups.cumulative:
        begin = _extent(extents, groups, 0, True)
        end = 0
        for first in range(0, groups.total + 1, SLOTS):
            index = first + tl.arange(0, SLOTS)
            end = tl.maximum(end, tl.max(_extent(extents, groups, index, index <= groups.total)))
        _zero_rows(out, layout, (0, 0, begin), worker, workers)
        _zero_rows(out, layout, (0, end, groups.limit), worker, workers)
    else:
        # Workers are dealt out to groups, so that each waits for as few lengths as possible.
        parts = tl.maximum(workers // tl.maximum(groups.total, 1), 1)
        for item in range(worker, groups.total * parts, workers):
            group = item // parts
            span = (group, _extent(extents, groups, group, True), groups.limit)
            _zero_rows(out, layout, span, item % parts, parts)


@triton.jit
def schedule_kernel(
    table: tl.tensor,
    extents: tl.tensor,
    order: tl.tensor,
    signals: tl.tensor,
    out: tl.tensor,
    postact: tl.tensor,
    groups: Groups,
    out_layout: Layout,
    postact_layout: Layout,
) -> None:
    """Program 0 fills the table. The others zero the outputs that have a layout."""
    let_next_start()
    if tl.program_id(0) == 0:
        _fill_table(table, extents, order, signals, groups)
    else:
        if out_layout is not None:
            _zero_outside(out, out_layout, extents, groups)
        if postact_layout is not None:
            _zero_outside(postact, postact_layout, extents, groups)
