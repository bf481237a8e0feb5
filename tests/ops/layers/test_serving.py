"""`out`, a quantized `x`, and `expert_map`."""

import math
from functools import partial

import pytest
import torch

from hybrid import ops
from tests import reference
from tests.helpers import DEVICE, Guard, assert_same_bits, indices, poisoned
from tests.ops.quantized_gemm.cases import poison_rows, values, weights

from . import cases
from .cases import EXPERTS, HIDDEN, TOKENS, check, mlp_inputs, moe_inputs, normal
from .test_sorted_rows import OFFSETS, grouped_inputs, masked_inputs
from .test_trainers import LAYERS, linear_inputs

SIZES = {"hidden": 128, "inner": 128}


def written(layer):
    rows = torch.arange(TOKENS, device=DEVICE)
    return (rows >= OFFSETS[0]) & (rows < OFFSETS[-1]) if layer == "sorted" else rows >= 0


@pytest.mark.sanitize
@pytest.mark.parametrize("layer", LAYERS)
def test_out(layer, native_backend):
    op, _, make = LAYERS[layer]
    inputs, rows = make(bias=True), written(layer)
    expected = op(**inputs)
    for out in (torch.full_like(expected, math.nan), poisoned(*expected.shape)):
        guard = Guard(out)
        assert op(**inputs, out=out) is out
        guard.assert_intact(rows)
        assert_same_bits(out[rows], expected[rows])


@pytest.mark.parametrize("layer", LAYERS)
def test_out_in_fp32_and_compiled(layer):
    torch.compiler.reset()
    op, plain, make = LAYERS[layer]
    inputs, rows = make(), written(layer)
    own = plain(**inputs)
    exact = plain(**{n: t.double() if n[0] in "xw" else t for n, t in inputs.items()})
    outs = [torch.full_like(own, math.nan, dtype=torch.float32) for _ in range(2)]
    op(**inputs, out=outs[0])
    torch.compile(op, fullgraph=True, backend="aot_eager")(**inputs, out=outs[1])
    reference.assert_accurate(outs[0][rows], exact[rows], own[rows])
    assert_same_bits(*outs)


@pytest.mark.parametrize("tokens", [2, TOKENS])
@pytest.mark.parametrize("layer", ["mlp", "moe"])
def test_out_may_be_x_with_any_leading_dimensions(layer, tokens, native_backend):
    op, _, make = LAYERS[layer]
    inputs = {n: t if n[0] == "w" else t[None] for n, t in make(tokens).items()}
    expected = op(**inputs)
    assert op(**inputs, out=inputs["x"]) is inputs["x"]
    assert_same_bits(inputs["x"], expected)


@pytest.mark.parametrize(
    ("layer", "make_out", "error", "message"),
    [
        ("linear", lambda t: t["x"], ValueError, "out (overlaps x|has shape)"),
        ("mlp", lambda t: t["w1"][:TOKENS], ValueError, "out overlaps w1"),
        ("mlp", lambda t: normal(1, HIDDEN).expand(TOKENS, -1), ValueError, "overlap itself"),
        ("moe", lambda t: normal(TOKENS, 8), ValueError, r"out has shape .*expected \(75, 96\)"),
        ("sorted", lambda t: normal(9, 2 * HIDDEN)[:, ::2], ValueError, "out has shape"),
        ("moe", lambda t: t["x"].int(), TypeError, "out has dtype"),
        ("mlp", lambda t: t["x"].clone().requires_grad_(), ValueError, "out is a leaf"),
    ],
)
def test_a_bad_out_is_refused_and_not_written(layer, make_out, error, message):
    op, _, make = LAYERS[layer]
    inputs = make()
    before = (out := make_out(inputs)).detach().clone()
    with pytest.raises(error, match=message):
        op(**inputs, out=out)
    assert_same_bits(out.detach(), before)


def scattered(rows):
    """With two leading dimensions, which no view joins."""
    return rows.unflatten(0, (-1, 3)).transpose(0, 1)


@pytest.mark.parametrize("layer", ["linear", "mlp"])
def test_an_out_whose_rows_no_view_joins(layer):
    op, plain, make = LAYERS[layer]
    inputs = {n: t for n, t in make(tokens=6, inner=HIDDEN // 2).items() if t is not None}
    inputs["x"] = inputs["x"].view(3, 2, HIDDEN)
    guard = Guard(out := scattered(poisoned(6, HIDDEN)))
    assert op(**inputs, out=out) is out
    guard.assert_intact()
    exact = plain(**{n: t.double() for n, t in inputs.items()})
    reference.assert_accurate(out, exact, plain(**inputs))

    weight = inputs["weight" if layer == "linear" else "w1"]
    before = weight.clone()
    for bad, message in (
        (scattered(weight[:6]), "out overlaps w"),
        (normal(HIDDEN).expand_as(out), "overlap itself"),
        (out.clone().requires_grad_(), "out is a leaf"),
    ):
        with pytest.raises(ValueError, match=message):
            op(**inputs, out=bad)
    assert_same_bits(weight, before)


def test_a_strided_out_that_was_freed_is_refused():
    out = normal(HIDDEN, TOKENS).T
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="out has a storage of 0 bytes"):
        ops.mlp(**mlp_inputs(), out=out)


def quantized_weights(inputs, format="fp8_128x128"):
    return inputs | {n: weights(format, *t.shape) for n, t in inputs.items() if n[0] == "w"}


MAKERS = {name: (op, make) for name, (op, _, make) in LAYERS.items()}
MAKERS["masked"] = ops.mlp, lambda **sizes: masked_inputs(**sizes)[0]


@pytest.mark.sanitize
@pytest.mark.parametrize("layer", MAKERS)
def test_a_quantized_x_is_what_the_layer_would_have_made(layer, launches):
    op, make = MAKERS[layer]
    inputs = quantized_weights(make(**SIZES, dtype=torch.bfloat16))
    expected = op(**inputs, activation_format="fp8_1x128")
    x = ops.quantize(inputs["x"], "fp8_1x128")
    if layer == "sorted":
        poison_rows(x, ~written(layer))
    launches.clear()
    assert_same_bits(op(**inputs | {"x": x}, activation_format="fp8_1x128"), expected)
    assert {problem.layouts.a.dtype for _, problem in launches} == {torch.float8_e4m3fn}


@pytest.mark.parametrize(
    ("x_format", "format", "tokens"),
    [("fp8_1x128", "fp8_128x128", 2), ("fp8_row", "fp8_row", TOKENS), ("nvfp4", "nvfp4", TOKENS)],
)
def test_a_quantized_x_against_float64(x_format, format, tokens):
    inputs = quantized_weights(moe_inputs(tokens, **SIZES), format)
    inputs["x"] = ops.quantize(inputs["x"], x_format)
    exact, own = (
        cases.moe(**inputs | {n: values(inputs[n]).to(dtype) for n in ("x", "w1", "w2")})
        for dtype in (torch.float64, torch.bfloat16)
    )
    reference.assert_accurate(ops.moe(**inputs), exact, own)


def test_a_quantized_x_with_leading_dimensions_compiled():
    torch.compiler.reset()
    inputs, x = quantized_weights(mlp_inputs(**SIZES)), normal(3, 25, 128)
    got = torch.compile(ops.mlp, fullgraph=True, backend="aot_eager")(
        **inputs | {"x": ops.quantize(x, "fp8_1x128")}
    )
    flat = ops.mlp(**inputs | {"x": ops.quantize(x.flatten(0, 1), "fp8_1x128")})
    assert_same_bits(got, flat.view(3, 25, 128))


def test_inference_only_calls_say_so():
    inputs = linear_inputs(**SIZES, bias=True)
    inputs["bias"].requires_grad_()
    x = ops.quantize(inputs["x"], "fp8_1x128")
    with pytest.raises(TypeError, match="expected a QuantizedTensor, since x is one"):
        ops.linear(**inputs | {"x": x})
    with pytest.raises(NotImplementedError, match="a quantized x has no backward"):
        ops.linear(**quantized_weights(inputs) | {"x": x}).sum().backward()
    with pytest.raises(NotImplementedError, match="an output argument has no backward"):
        ops.linear(**inputs, out=normal(TOKENS, 256)).sum().backward()


MAP = [3, -1, 0, 4, -1, -1, 1, 2, 99]  # the last is no local expert either


def mapped(topk_ids, expert_map, **inputs):
    table = dict(enumerate(expert_map.tolist()))
    local = [[table.get(id, -1) for id in row] for row in topk_ids.tolist()]
    return cases.moe(topk_ids=indices(local), **inputs)


def mapped_inputs(tokens=TOKENS):
    ids = torch.randint(-1, len(MAP) + 1, (tokens, cases.TOP_K), device=DEVICE)
    ids[0, 0] = 0
    expert_map = indices([[local, 0] for local in MAP], torch.int64)[:, 0]
    return moe_inputs(tokens, EXPERTS, bias=True) | {"topk_ids": ids, "expert_map": expert_map}


@pytest.mark.sanitize
def test_expert_map(native_backend):
    check(ops.moe, mapped, mapped_inputs())


def test_expert_map_with_few_tokens(native_backend):
    inputs = mapped_inputs(3)
    exact = mapped(**{n: t.double() if t.is_floating_point() else t for n, t in inputs.items()})
    reference.assert_accurate(ops.moe(**inputs), exact, mapped(**inputs))


def test_expert_map_compiled_and_refused():
    torch.compiler.reset()
    inputs = mapped_inputs()
    check(torch.compile(ops.moe, fullgraph=True, backend="aot_eager"), mapped, inputs)
    with pytest.raises(TypeError, match="expert_map has type list"):
        ops.moe(**inputs | {"expert_map": MAP})
    with pytest.raises(ValueError, match="expert_map has shape"):
        ops.moe(**inputs | {"expert_map": indices([MAP])})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, TOKENS, 1000])
def test_a_cuda_graph_replays_with_a_new_map(tokens):
    inputs, out = mapped_inputs(tokens), normal(tokens, HIDDEN)
    ops.moe(**inputs, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.moe(**inputs, out=out)
    inputs["expert_map"].copy_(indices(MAP[::-1]))
    graph.replay()
    exact = mapped(**{n: t.double() if t.is_floating_point() else t for n, t in inputs.items()})
    reference.assert_accurate(out, exact, mapped(**inputs))


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_counts():
    inputs = quantized_weights(masked_inputs(**SIZES)[0])
    inputs["x"] = ops.quantize(inputs["x"].nan_to_num(1), "fp8_1x128")
    run = partial(ops.mlp, **inputs, expected_m=8, activation_format="fp8_1x128")
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = run()
    inputs["masked_m"].copy_(indices([0, 33, 1]))
    graph.replay()
    assert_same_bits(got, run())


def test_masked_compiled():
    torch.compiler.reset()
    inputs, _ = masked_inputs()
    compiled = torch.compile(ops.mlp, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**inputs, expected_m=8), ops.mlp(**inputs, expected_m=8))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"masked_m": indices([1] * EXPERTS)}, ValueError, "both given"),
        ({"cu_seqlens_m": None, "expected_m": 4}, ValueError, "expected_m is given alone"),
        ({"cu_seqlens_m": indices([0, 4])}, ValueError, r"cu_seqlens_m has shape .*\(6,\)"),
        ({"cu_seqlens_m": OFFSETS}, TypeError, "cu_seqlens_m has type list"),
        ({"cu_seqlens_m": None}, ValueError, "w1 has shape"),
        ({"row_scale": normal(TOKENS, 1)}, ValueError, "row_scale has shape"),
        ({"x": normal(1, TOKENS, HIDDEN)}, ValueError, "x has shape"),
        ({"expected_m": -1}, ValueError, "expected_m is -1"),
    ],
)
def test_bad_groups(change, error, message):
    with pytest.raises(error, match=message):
        ops.mlp(**grouped_inputs() | change)
