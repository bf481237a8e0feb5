"""The kernels that move rows, at sizes that take several blocks."""

import math

import pytest
import torch

from hybrid import ops
from hybrid._backends import adapter
from tests import reference
from tests.helpers import DEVICE, HALF, assert_same_bits, cumulative
from tests.ops.layers.cases import normal

EXPERTS = 6


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    module = adapter(request.param)
    assert request.param in module.__name__
    return module


def routing(tokens, top_k):
    """(ids, rows, the number of rows in use), with some choices skipped."""
    ids = torch.randint(-1, EXPERTS + 1, (tokens, top_k), device=DEVICE)
    cu_seqlens, _, rows = ops.route(ids, EXPERTS, backend="torch")
    return ids, rows, int(cu_seqlens[-1])


@pytest.mark.sanitize
@pytest.mark.parametrize(("top_k", "width"), [(1, 8), (4, 1024), (6, 2088), (9, 1031)])
@pytest.mark.parametrize("weighted", [False, True])
def test_combine(kernels, top_k, width, weighted):
    _, rows, used = routing(7, top_k)
    y = normal(7 * top_k, width)
    y[used:] = math.nan
    weights = torch.rand(7, top_k, device=DEVICE).where(rows >= 0, math.nan) if weighted else None
    terms = y.double()[rows] * (weights[..., None] if weighted else 1)
    exact = terms.where(rows[..., None] >= 0, 0).sum(1)
    reference.assert_accurate(kernels.combine(y, rows, weights), exact, exact.to(HALF))


@pytest.mark.gpu
def test_combine_past_two_billion_elements():
    tokens, width = 2**19 + 3, 4096
    y = torch.empty(tokens, width, dtype=HALF, device=DEVICE).normal_()
    rows = torch.arange(tokens - 1, -1, -1, dtype=torch.int32, device=DEVICE)[:, None]
    out = adapter("triton").combine(y, rows, None)
    for ours, theirs in ((out[:5], y[-5:]), (out[-5:], y[:5])):
        assert torch.equal(ours, theirs.flip(0))


@pytest.mark.sanitize
def test_weights_to_rows_and_back(kernels):
    _, rows, used = routing(301, 4)
    weights = normal(301, 4)
    by_row = kernels.sort_weights(weights, rows, used)
    assert_same_bits(by_row[rows[rows >= 0]], weights[rows >= 0].float())
    assert_same_bits(kernels.unsort(by_row, rows, HALF), weights.where(rows >= 0, 0))


@pytest.mark.sanitize
def test_bias_dots(kernels):
    ids, rows, _ = routing(9, 3)
    x, bias = normal(9, 2096), normal(EXPERTS, 2096)
    exact = (x.double()[:, None] * bias.double()[ids.clamp(0, EXPERTS - 1)]).sum(-1) * (rows >= 0)
    got = kernels.bias_dots(x, bias, ids)
    reference.assert_accurate(got.flatten(), exact.flatten(), exact.flatten(), depth=2096)


@pytest.mark.sanitize
@pytest.mark.parametrize("gathered", [False, True])
def test_group_sums(kernels, gathered):
    lengths = [0, 1, 300, 0, 128, 5]
    used = sum(lengths)
    x, idx, scale = normal(used + 9, 80), None, None
    x[used:] = math.nan
    terms = x.double()
    if gathered:
        idx = torch.randint(used, (used + 9,), dtype=torch.int32, device=DEVICE)
        scale = torch.rand(used + 9, device=DEVICE)
        idx[used:], scale[used:] = used, math.nan
        terms = terms[idx] * scale[:, None]
    exact = torch.stack([part.sum(0) for part in terms[:used].split(lengths)])
    got = kernels.group_sums(x, cumulative(lengths), idx, scale)
    reference.assert_accurate(got, exact, exact.float(), depth=300)
