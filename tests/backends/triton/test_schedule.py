"""The schedule table, its signals and its zeroing, against a loop in Python."""

import itertools

import pytest
import torch

from hybrid._backends import triton
from hybrid._backends.triton.schedule import plan_schedule
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.layouts import layouts_of
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Problem, table_size

TILE_ROWS = 16


def strided(values, device):
    return values.to(device).repeat_interleave(2)[::2]


def read(table, groups, tile_rows=TILE_ROWS):
    """The header, the four arrays that every GEMM reads, and the tile ends of one height."""
    ends = table[4 + (tile_rows.bit_length()) * groups :][:groups]
    return table[: 4 + 4 * groups].tolist() + ends.tolist()


def schedule(grouping, groups, out, extents=None, order=None, signals=None, zero_out=False):
    m, n = out.shape[-2:]
    operands = Operands(out, out, out, extents=extents, group_order=order, signals=signals)
    problem = Problem(
        *(Epilogue.LINEAR, grouping, groups, m, n, m, layouts_of(operands), ACTIVATIONS[None]),
        sm_count=3,
        zero_padding=("out",) if zero_out else (),
    )
    return read(plan_schedule(problem, TILE_ROWS)(operands), groups)


def table_of(ranges, order=None, tile_rows=TILE_ROWS):
    order = [] if order is None else order.tolist()
    order = order if sorted(order) == list(range(len(ranges))) else range(len(ranges))
    starts, lengths = zip(*(ranges[group] for group in order), strict=True)
    tile_ends = itertools.accumulate(-(-length // tile_rows) for length in lengths)
    return [0, 0, 0, 0, *order, *starts, *lengths, *[0] * len(ranges), *tile_ends]


@pytest.mark.parametrize(
    ("tokens", "experts"), [(0, 3), (1, 128), (700, 300), (1100, 2), (1100, 1030)]
)
def test_routing_writes_the_table_of_every_height(device, tokens, experts):
    ids = torch.randint(-1, experts + 1, (tokens, 2), device=device)
    table = torch.full((table_size(experts) + 1,), -7, dtype=torch.int32, device=device)
    triton.route(ids, experts, table)
    lengths = [int((ids == expert).sum()) for expert in range(experts)]
    ranges = list(zip(itertools.accumulate([0, *lengths]), lengths, strict=False))
    for tile_rows in (8 << height for height in range(8)):
        assert read(table, experts, tile_rows) == table_of(ranges, None, tile_rows)
    assert table[-1] == -7 and (table[:-1] >= 0).all()


@pytest.mark.parametrize("groups", [1, 7, 1100])
@pytest.mark.parametrize("ordered", [None, "shuffled", "with a repeat"])
def test_offsets_become_disjoint_ranges_and_the_rest_is_zeroed(device, groups, ordered):
    torch.manual_seed(groups)
    m = 2000
    offsets = torch.randint(20, m - 30, (groups + 1,)).sort().values
    offsets[2::5] -= 40
    offsets[3::7] = -(2**40)
    order = strided(torch.randperm(groups), device) if ordered else None
    if ordered == "with a repeat":
        order[-1] = order[0]
    out = torch.ones(m, 24, dtype=torch.float16, device=device)

    table = schedule(Grouping.VARLEN_M, groups, out, strided(offsets, device), order, zero_out=True)

    clean = offsets.clamp(0, m).cummax(0).values.tolist()
    assert table == table_of([(a, b - a) for a, b in itertools.pairwise(clean)], order)
    expected = torch.zeros_like(out)
    expected[clean[0] : clean[-1]] = 1
    assert torch.equal(out, expected)


def test_offsets_past_the_end_are_clamped(device):
    offsets = torch.tensor([0, 5, 2**31 - 1, 7], dtype=torch.int32, device=device)
    out = torch.ones(40, 8, device=device)
    assert schedule(Grouping.VARLEN_K, 3, out, offsets) == table_of([(0, 5), (5, 35), (40, 0)])
    assert out.all()


@pytest.mark.parametrize("lengths", [[0, 33], [-3, 40, 17, 0, 99, 1, 16, 39]])
def test_masked_groups_are_signalled_when_empty_and_zeroed_past_their_length(device, lengths):
    masked_m = torch.tensor(lengths, dtype=torch.int32, device=device)
    signals = strided(torch.zeros(len(lengths), dtype=torch.int32), device)
    out = torch.ones(len(lengths), 40, 300, dtype=torch.float16, device=device)

    table = schedule(Grouping.MASKED, len(lengths), out, masked_m, None, signals, zero_out=True)

    clean = masked_m.clamp(0, 40)
    assert table == table_of([(0, length) for length in clean.tolist()])
    assert signals.tolist() == [3 * (length <= 0) for length in lengths]
    inside = torch.arange(40, device=device) < clean[:, None]
    assert torch.equal(out, inside[..., None].expand_as(out).half())


def test_every_group_is_signalled_when_there_are_no_columns(device):
    masked_m = torch.tensor([4, 0], dtype=torch.int32, device=device)
    signals = torch.zeros_like(masked_m)
    schedule(Grouping.MASKED, 2, torch.ones(2, 8, 0, device=device), masked_m, None, signals)
    assert signals.tolist() == [3, 3]


def test_a_batch_has_whole_groups(device):
    order = torch.tensor([2, 0, 1], device=device)
    out = torch.ones(3, 33, 8, device=device)
    assert schedule(Grouping.BATCH, 3, out, order=order) == table_of([(0, 33)] * 3, order)
