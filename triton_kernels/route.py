"""A prefix sum of lengths, and a stable sort of the router's choices by expert.

Choices are numbered token by token. One whose id names no expert gets the key `experts`, and so
sorts last. A few choices are sorted in one launch, by comparing all pairs. Many take a counting
sort: rank each choice within its span, sum the counts over spans and then experts, and place.

Given a schedule table, either way also fills it for every height of tile, with a program for each.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dependent import let_next_start
from .schedule import HEIGHTS, load_clamped, running_maximum, write_slots, zero_counters

INT32_MAX = tl.constexpr(2**31 - 1)
SCAN = tl.constexpr(1024)  # values per step of a prefix sum
CHUNK = tl.constexpr(128)  # choices compared at a time
QUERIES = tl.constexpr(32)  # per program of the one-launch sort
BINS = tl.constexpr(256)  # experts, and choices, per step of the one-launch sort's histogram
SPANS = tl.constexpr(256)  # at most, which bounds the table of counts
EXPERTS = tl.constexpr(8)  # per program of the sum over spans
PLACED = tl.constexpr(512)  # per program of the last launch


class Choices(NamedTuple):
    total: Any
    per_token: Any
    token_stride: Any
    choice_stride: Any
    experts: Any
    mapped: Any  # the length of the expert map, if ids go through one


@triton.jit
def _begin_offsets(offsets: tl.tensor, table: tl.tensor, groups: tl.tensor) -> tl.tuple:
    """Returns the rows and the tiles before the first group."""
    tl.store(offsets, 0)
    if table is not None:
        zero_counters(table, groups)
    return tl.zeros((), tl.int64), tl.zeros((), tl.int32)


@triton.jit
def _append_offsets(
    offsets: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    before: tl.tuple,
) -> tl.tuple:
    """Adds a run of groups. What several programs store is the same in all of them."""
    rows, tiles = before
    end = tl.minimum(rows + tl.cumsum(length, 0), INT32_MAX).to(tl.int32)
    tl.store(offsets + 1 + group, end, group < groups)
    if table is not None:
        entries = (group, end - length.to(tl.int32), length.to(tl.int32))
        tiles = write_slots(table, groups, tl.program_id(0), group, entries, tiles)
    return rows + tl.sum(length), tiles


@triton.jit
def cu_seqlens_kernel(
    lengths: tl.tensor, offsets: tl.tensor, table: tl.tensor, groups: tl.tensor, stride: tl.tensor
) -> None:
    before = _begin_offsets(offsets, table, groups)
    for first in range(0, groups, SCAN):
        group = first + tl.arange(0, SCAN)
        length = tl.load(lengths + group.to(tl.int64) * stride, group < groups, other=0)
        length = tl.minimum(tl.maximum(length, 0), INT32_MAX).to(tl.int64)
        before = _append_offsets(offsets, table, groups, group, length, before)


@triton.jit
def schedule_groups_kernel(
    cu_seqlens: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    limit: tl.tensor,
) -> None:
    """The table of a caller's groups, and their offsets as a running maximum up to `limit`."""
    let_next_start()
    floor = load_clamped(cu_seqlens, stride, 0, True, limit)
    tl.store(offsets, floor)
    zero_counters(table, groups)
    before = floor.to(tl.int64), tl.zeros((), tl.int32)
    for first in range(0, groups, SCAN):
        group = first + tl.arange(0, SCAN)
        start = load_clamped(cu_seqlens, stride, group, group < groups, limit)
        start = tl.maximum(running_maximum(start), floor)
        floor = tl.max(start)
        end = load_clamped(cu_seqlens, stride, group + 1, group < groups, limit)
        length = tl.maximum(end - start, 0).to(tl.int64)
        before = _append_offsets(offsets, table, groups, group, length, before)


@triton.jit
def _keys(ids: tl.tensor, expert_map: tl.tensor, choices: Choices, index: tl.tensor) -> tl.tensor:
    ids += (index // choices.per_token).to(tl.int64) * choices.token_stride
    ids += (index % choices.per_token).to(tl.int64) * choices.choice_stride
    live = index < choices.total
    expert = tl.load(ids, live, other=0)
    if expert_map is not None:
        live &= (expert >= 0) & (expert < choices.mapped)
        expert = tl.load(expert_map + expert, live, other=0)
    known = live & (expert >= 0) & (expert < choices.experts)
    return tl.where(known, expert, choices.experts).to(tl.int32)


@triton.jit
def _count_experts(
    ids: tl.tensor, expert_map: tl.tensor, offsets: tl.tensor, table: tl.tensor, choices: Choices
) -> None:
    before, lanes = _begin_offsets(offsets, table, choices.experts), tl.arange(0, BINS)
    for first_expert in range(0, choices.experts, BINS):
        count = tl.zeros((BINS,), tl.int32)
        for first in range(0, choices.total, BINS):
            key = _keys(ids, expert_map, choices, first + lanes) - first_expert
            inside = (key >= 0) & (key < tl.minimum(choices.experts - first_expert, BINS))
            count += tl.histogram(tl.where(inside, key, 0), BINS, inside)
        expert = first_expert + lanes
        before = _append_offsets(offsets, table, choices.experts, expert, count, before)


@triton.jit
def _sort_choices(
    ids: tl.tensor,
    expert_map: tl.tensor,
    a_idx: tl.tensor,
    rows: tl.tensor,
    choices: Choices,
    block: tl.tensor,
) -> None:
    """A choice's row is the number of choices that sort before it."""
    query = block * QUERIES + tl.arange(0, QUERIES)
    key = _keys(ids, expert_map, choices, query)
    before = tl.zeros((CHUNK, QUERIES), tl.int32)
    for first in range(0, choices.total, CHUNK):
        index = first + tl.arange(0, CHUNK)
        earlier = (index[:, None] < query[None, :]).to(tl.int32)
        before += (_keys(ids, expert_map, choices, index)[:, None] < key[None, :] + earlier).to(
            tl.int32
        )
    row, routed, live = tl.sum(before, 0), key < choices.experts, query < choices.total
    tl.store(rows + query, tl.where(routed, row, -1), live)
    tl.store(a_idx + row, tl.where(routed, query // choices.per_token, -1), live)


@triton.jit
def route_few_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    a_idx: tl.tensor,
    rows: tl.tensor,
    choices: Choices,
) -> None:
    """The first programs count each expert's choices, and the others sort QUERIES choices each."""
    let_next_start()
    COUNTERS: tl.constexpr = 1 if table is None else HEIGHTS
    if tl.program_id(0) < COUNTERS:
        _count_experts(ids, expert_map, offsets, table, choices)
    else:
        _sort_choices(ids, expert_map, a_idx, rows, choices, tl.program_id(0) - COUNTERS)


@triton.jit
def rank_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    ranks: tl.tensor,
    choices: Choices,
    span: tl.tensor,
) -> None:
    """Counts one span's choices of each expert, and ranks each among those of its expert."""
    counts += tl.program_id(0).to(tl.int64) * choices.experts
    lanes = tl.arange(0, CHUNK)
    for first in range(0, choices.experts, CHUNK):
        tl.store(counts + first + lanes, 0, first + lanes < choices.experts)
    begin = tl.program_id(0) * span
    for first in range(begin, begin + tl.minimum(span, choices.total - begin), CHUNK):
        key = _keys(ids, expert_map, choices, first + lanes)
        routed = key < choices.experts
        # One sum counts the equal keys before each lane, and, in higher bits, the rest of them.
        weight = tl.where(lanes[:, None] < lanes[None, :], 1, CHUNK)
        equal = tl.sum(tl.where(key[:, None] == key[None, :], weight, 0), 0)
        tl.debug_barrier()  # the last stores of counts, before these loads
        rank = tl.load(counts + key, routed, other=0) + equal % CHUNK
        tl.store(ranks + first + lanes, rank, routed)
        tl.debug_barrier()  # those loads, before each expert's last choice updates its count
        tl.store(counts + key, rank + 1, routed & (equal // CHUNK == 1))


@triton.jit
def sum_spans_kernel(
    counts: tl.tensor, totals: tl.tensor, spans: tl.tensor, experts: tl.tensor
) -> None:
    """Replaces each count by the sum of those in earlier spans."""
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    span = tl.arange(0, SPANS)
    counts += span.to(tl.int64)[:, None] * experts + expert[None, :]
    live = (span < spans)[:, None] & (expert < experts)[None, :]
    count = tl.load(counts, live, other=0)
    tl.store(totals + expert, tl.sum(count, 0), expert < experts)
    tl.store(counts, tl.cumsum(count, 0) - count, live)


@triton.jit
def place_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    a_idx: tl.tensor,
    rows: tl.tensor,
    choices: Choices,
    span: tl.tensor,
) -> None:
    """Turns the ranks in `rows` into sorted rows, and inverts them into `a_idx`."""
    let_next_start()
    index = tl.program_id(0) * PLACED + tl.arange(0, PLACED)
    key = _keys(ids, expert_map, choices, index)
    routed = key < choices.experts
    row = tl.load(offsets + key, routed) + tl.load(rows + index, routed)
    row += tl.load(counts + (index // span).to(tl.int64) * choices.experts + key, routed)
    live = index < choices.total
    tl.store(rows + index, tl.where(routed, row, -1), live)
    tl.store(a_idx + row, index // choices.per_token, routed)
    tl.store(a_idx + index, -1, live & (index >= tl.load(offsets + choices.experts)))
