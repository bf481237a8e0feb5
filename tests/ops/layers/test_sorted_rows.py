"""`mlp` on rows that its caller has sorted by expert, and with a scale for each row."""

import math
from functools import partial

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.problem import Grouping
from tests import reference
from tests.helpers import Guard, assert_same_bits, factors, indices, poisoned
from tests.ops.quantized_gemm.cases import values, weights

from . import cases
from .cases import EXPERTS, HIDDEN, TOKENS, check, evaluate, mlp_inputs, normal

OFFSETS = [2, 3, 3, 47, 60, TOKENS - 4]


def grouped(x, w1, w2, *, cu_seqlens_m, row_scale=None, b1=None, b2=None, mlp=cases.mlp, **options):
    out = x.new_zeros(len(x), w2.shape[1])
    for e, rows in enumerate(map(slice, cu_seqlens_m[:-1].tolist(), cu_seqlens_m[1:].tolist())):
        own = {"row_scale": (row_scale, rows), "b1": (b1, e), "b2": (b2, e)}
        own = {name: t[index] for name, (t, index) in own.items() if t is not None}
        out[rows] = mlp(x[rows], w1[e], w2[e], **own, **options)
    return out


def grouped_inputs(tokens=TOKENS, **options):
    offsets = indices([*OFFSETS[:-1], tokens - 4])
    inputs = mlp_inputs(tokens, (EXPERTS,), **options)
    return inputs | {"cu_seqlens_m": offsets, "row_scale": factors(tokens)}


@pytest.mark.sanitize
def test_output_and_gradients_with_nan_outside_the_groups(backend, launches):
    inputs, grad = grouped_inputs(bias=True), normal(TOKENS, HIDDEN)
    outside = [0, 1, *range(TOKENS - 4, TOKENS)]
    inputs["x"][outside] = inputs["row_scale"][outside] = grad[outside] = math.nan
    got = check(ops.mlp, grouped, inputs, grad=grad)
    assert not any(got[name][outside].any() for name in ("out", "x", "row_scale"))
    assert [(name, bool(p.layouts.table)) for name, p in launches] == [(backend, True)] * 6


@pytest.mark.parametrize("trained", ["x", "w1", "w2", "row_scale"])
def test_frozen_inputs(trained):
    check(ops.mlp, grouped, grouped_inputs(), [trained])


def test_a_dense_row_scale(backend):
    inputs = mlp_inputs(bias=True)
    inputs |= {"x": inputs["x"].view(3, -1, HIDDEN), "row_scale": factors(3, TOKENS // 3)}
    check(ops.mlp, cases.mlp, inputs)


def test_offsets_are_read_as_the_gemms_read_them(backend):
    inputs, grad = grouped_inputs(bias=True), normal(TOKENS, HIDDEN)
    odd = indices([[-5, 0], [30, 0], [10, 0], [40, 0], [2**40, 0], [50, 0]], torch.int64)[:, 0]
    clean = indices([0, 30, 30, 40, TOKENS, TOKENS])
    expected = evaluate(ops.mlp, inputs | {"cu_seqlens_m": clean}, grad)
    for name, value in evaluate(ops.mlp, inputs | {"cu_seqlens_m": odd}, grad).items():
        assert_same_bits(value, expected[name], name)


def test_no_rows():
    inputs = mlp_inputs(0, (2,), bias=True) | {"cu_seqlens_m": indices([0, 0, 0])}
    got = evaluate(ops.mlp, inputs, normal(0, HIDDEN))
    assert got["out"].shape == (0, HIDDEN) and not any(t.any() for t in got.values())


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_only_the_preactivation_and_the_table_are_kept(recipe):
    inputs, saved = grouped_inputs(), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops.mlp(**inputs | {"w1": inputs["w1"].requires_grad_()}, recipe=recipe)
    given = {t.data_ptr() for t in inputs.values()}
    kept = [tuple(t.shape) for t in saved if t.data_ptr() not in given and t.is_floating_point()]
    assert kept == [(TOKENS, inputs["w1"].shape[1])]


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_offsets(backend):
    inputs, grad = grouped_inputs(bias=True), normal(TOKENS, HIDDEN)
    evaluate(ops.mlp, inputs, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = evaluate(ops.mlp, inputs, grad)
    inputs["cu_seqlens_m"].copy_(indices([0, 0, 9, 9, 20, 33]))
    graph.replay()
    for name, value in evaluate(ops.mlp, inputs, grad).items():
        assert_same_bits(got[name], value, name)


COUNTS, CAPACITY = [5, 0, 40], 40


def masked_inputs(**options):
    inputs = mlp_inputs(len(COUNTS) * CAPACITY, (len(COUNTS),), **options)
    x, masked_m = inputs["x"].view(len(COUNTS), CAPACITY, -1), indices(COUNTS)
    live = torch.arange(CAPACITY, device=x.device) < masked_m[:, None]
    x[~live] = math.nan
    return inputs | {"x": x, "masked_m": masked_m}, live


@pytest.mark.sanitize
def test_masked(backend, launches):
    inputs, live = masked_inputs(bias=True)
    inputs["row_scale"] = factors(*live.shape)
    got = ops.mlp(**inputs, expected_m=8)
    assert [(n, p.grouping, p.expected_m) for n, p in launches] == [
        (backend, Grouping.MASKED, 8)
    ] * 2

    def plain(dtype):
        t = {name: value.to(dtype) for name, value in inputs.items() if name != "masked_m"}
        rows = {name: t[name][live] for name in ("x", "row_scale")}
        return grouped(**t | rows, cu_seqlens_m=ops.cu_seqlens(inputs["masked_m"]))

    reference.assert_accurate(got[live], plain(torch.float64), plain(got.dtype))
    assert not got[~live].any()
    for out in (torch.full_like(got, math.nan), poisoned(*got.shape)):
        guard = Guard(out)
        assert ops.mlp(**inputs, expected_m=8, out=out) is out
        guard.assert_intact(live)
        assert_same_bits(out[live], got[live])


@pytest.mark.sanitize
@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_tensor", "nvfp4"])
def test_dead_rows_reach_no_scale(format, backend):
    inputs, live = masked_inputs(hidden=128, inner=128)
    weight_format = "fp8_128x128" if format == "fp8_1x128" else format
    w1, w2 = (weights(weight_format, len(COUNTS), n, 128) for n in (256, 128))
    run = partial(ops.mlp, w1=w1, w2=w2, activation_format=format)
    assert hybrid.explain(run, inputs["x"], masked_m=inputs["masked_m"]).backend == backend
    cases.poison_free_memory(6e4)
    got = run(inputs["x"].nan_to_num(6e4), masked_m=inputs["masked_m"])
    clean = inputs["x"].nan_to_num(0)
    assert_same_bits(got, run(clean, masked_m=inputs["masked_m"]))
    rows = values(ops.quantize(clean, format))[live]
    exact = grouped(rows, values(w1), values(w2), cu_seqlens_m=ops.cu_seqlens(inputs["masked_m"]))
    step = 2**-2 if format == "nvfp4" else 2**-4  # the rounding of the hidden activations
    assert ((got[live] - exact).norm(dim=1) <= step * exact.norm(dim=1)).all()


def test_masked_has_no_backward():
    inputs, _ = masked_inputs()
    inputs["w1"].requires_grad_()
    with pytest.raises(NotImplementedError, match="masked_m has no backward"):
        ops.mlp(**inputs).sum().backward()
