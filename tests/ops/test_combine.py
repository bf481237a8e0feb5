"""`combine`, the weighted sum that undoes `route`."""

import math

import pytest
import torch

from hybrid import ops
from tests.helpers import DEVICE, assert_same_bits, indices, randn
from tests.ops.layers import cases
from tests.ops.layers.cases import EXPERTS, HIDDEN, check, evaluate, moe_inputs, normal


def plain(y, rows, weights=None):
    live = (rows >= 0) & (rows < len(y))
    chosen = y[rows.where(live, 0)].where(live[..., None], 0)
    weights = live if weights is None else weights.where(live, 0)
    return (chosen * weights[..., None]).sum(1).to(y.dtype)


def arguments(tokens=37, top_k=3, width=100):
    """Two choices are skipped, and what they and the unused rows hold is NaN."""
    count = tokens * top_k + 2
    order = torch.randperm(count, device=DEVICE)
    y, weights = randn(count, width), randn(tokens, top_k, dtype=torch.float32)
    y[order[:2]] = y[order[-2:]] = weights[0, :2] = math.nan
    order[:2] = indices([-1, 2**40], torch.int64)
    return {"y": y, "rows": order[:-2].view(tokens, top_k).T.contiguous().T, "weights": weights}


@pytest.mark.sanitize
@pytest.mark.parametrize("weighted", [True, False])
def test_output_and_gradients(backend, weighted):
    inputs = arguments()
    got = check(ops.combine, plain, inputs if weighted else inputs | {"weights": None})
    assert not got["y"][inputs["y"].isnan()].any()


@pytest.mark.parametrize("trained", ["y", "weights"])
def test_one_gradient(trained):
    check(ops.combine, plain, arguments(), [trained])


@pytest.mark.parametrize(("count", "tokens", "top_k"), [(0, 4, 2), (4, 0, 2), (4, 4, 0)])
def test_nothing_to_sum(backend, count, tokens, top_k):
    rows = torch.full((tokens, top_k), -1, device=DEVICE)
    inputs = {"y": normal(count, 8), "rows": rows, "weights": normal(tokens, top_k)}
    got = evaluate(ops.combine, inputs, normal(tokens, 8))
    assert got["out"].shape == (tokens, 8) and not any(t.any() for t in got.values())


def by_parts(x, topk_ids, topk_weights, w1, w2):
    cu_seqlens, a_idx, rows = ops.route(topk_ids, EXPERTS)
    return ops.combine(ops.mlp(x[a_idx], w1, w2, cu_seqlens_m=cu_seqlens), rows, topk_weights)


def test_route_mlp_and_combine_make_a_moe():
    inputs = moe_inputs()
    inputs["topk_ids"][::4, 1] = -1
    check(by_parts, cases.moe, inputs)


def test_compiles_once_for_all_sizes():
    torch.compiler.reset()
    compiled = torch.compile(ops.combine, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((37, "default"), (52, "fail_on_recompile")):
        inputs, grad = arguments(tokens), normal(tokens, 100)
        with torch.compiler.set_stance(stance):
            got = evaluate(compiled, inputs, grad)
        for name, value in evaluate(ops.combine, inputs, grad).items():
            assert_same_bits(got[name], value, name)


def test_opcheck():
    y, rows, weights = arguments().values()
    y, weights = (t.nan_to_num().requires_grad_() for t in (y, weights))
    calls = {
        "combine": (y, rows, weights),
        "spread": (normal(37, 100), rows, weights.detach(), len(y)),
        "row_dots": (normal(37, 100), y.detach(), rows),
    }
    for name, call in calls.items():
        verdicts = torch.library.opcheck(getattr(torch.ops.hybrid, name), (*call, "torch"))
        assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_rows():
    inputs, grad = arguments(), normal(37, 100)
    evaluate(ops.combine, inputs, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = evaluate(ops.combine, inputs, grad)
    for name, value in arguments().items():
        inputs[name].copy_(value)
    graph.replay()
    for name, value in evaluate(ops.combine, inputs, grad).items():
        assert_same_bits(got[name], value, name)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": normal(2, 3, HIDDEN)}, ValueError, "y has shape"),
        ({"rows": normal(37, 3)}, TypeError, "rows has dtype"),
        ({"rows": indices([0, 1])}, ValueError, "rows has shape"),
        ({"weights": normal(37, 2)}, ValueError, r"weights has shape .*expected \(37, 3\)"),
        ({"weights": torch.empty(37, 3, device="meta")}, ValueError, "weights is on meta"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        ops.combine(**arguments() | change)


def test_a_repeated_row_has_no_gradient_when_indices_are_checked(monkeypatch):
    monkeypatch.setenv("HYBRID_CHECK", "1")
    out = ops.combine(normal(3, 8).requires_grad_(), indices([[1, 2], [1, -1]]))
    with pytest.raises(ValueError, match="lists a row twice"):
        out.sum().backward()
