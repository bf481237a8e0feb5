"""The schedule table, its signals and its zeroing, against a loop in Python."""

import dataclasses
import itertools

import pytest
import torch

from hybrid.activations import ACTIVATIONS
from hybrid.backends.schedule import plan_schedule
from hybrid.problem import Epilogue, Grouping, Matrix, Operands, Problem, Vector

TILE_ROWS = 16


def matrix(x):
    group_stride = x.stride(0) if x.dim() == 3 else 0
    return Matrix(x.dtype, *x.shape[-2:], group_stride, *x.stride()[-2:], x.data_ptr() % 16 == 0)


def vector(x):
    return None if x is None else Vector(x.dtype, 0, x.stride(0))


def strided(values, device):
    return values.to(device).repeat_interleave(2)[::2]


def schedule(grouping, groups, out, extents=None, order=None, signals=None, **changes):
    m, n = out.shape[-2:]
    problem = Problem(
        Epilogue.LINEAR, grouping, groups, m, n, m, matrix(out), matrix(out), matrix(out),
        ACTIVATIONS[None], sm_count=3, extents=vector(extents), group_order=vector(order),
        signals=vector(signals),
    )  # fmt: skip
    operands = Operands(out, out, out, extents=extents, group_order=order, signals=signals)
    return plan_schedule(dataclasses.replace(problem, **changes), TILE_ROWS)(operands).tolist()


def table_of(ranges, order=None):
    order = [] if order is None else order.tolist()
    order = order if sorted(order) == list(range(len(ranges))) else range(len(ranges))
    starts, lengths = zip(*(ranges[group] for group in order), strict=True)
    tile_ends = itertools.accumulate(-(-length // TILE_ROWS) for length in lengths)
    return [0, 0, 0, 0, *tile_ends, *order, *starts, *lengths, *[0] * len(ranges)]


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
