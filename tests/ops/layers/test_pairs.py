"""``w1=(gate, up)``: two weights that the kernels read in place."""

from functools import partial

import pytest
import torch

import hybrid
from hybrid import QuantizedTensor, ops
from tests import reference
from tests.helpers import assert_same_bits
from tests.ops.quantized_gemm.cases import quantized
from tests.spies import forget_plans

from . import cases
from .cases import normal

LAYERS = {
    "mlp": (ops.mlp, cases.mlp, cases.mlp_inputs),
    "moe": (ops.moe, cases.moe, cases.moe_inputs),
}


def apart(inputs):
    """With w1 and b1 as gate and up, each in memory of its own."""
    inputs = dict(inputs)
    inputs["gate"], inputs["up"] = (half.clone() for half in inputs.pop("w1").chunk(2, -2))
    if "b1" in inputs:
        inputs["gate_b"], inputs["up_b"] = (half.clone() for half in inputs.pop("b1").chunk(2, -1))
    return inputs


def paired(op, gate, up, gate_b=None, up_b=None, **others):
    return op(w1=(gate, up), b1=(gate_b, up_b), **others)


def joined(plain, gate, up, gate_b=None, up_b=None, **others):
    b1 = None if gate_b is None else torch.cat([gate_b, up_b], -1)
    return plain(w1=torch.cat([gate, up], -2), b1=b1, **others)


def check(layer, inputs, trained=None):
    op, plain, _ = LAYERS[layer]
    return cases.check(partial(paired, op), partial(joined, plain), inputs, trained)


@pytest.mark.sanitize
@pytest.mark.parametrize(("layer", "transposed"), [("mlp", True), ("moe", False)])
def test_outputs_and_gradients_with_no_copy(backend, launches, layer, transposed):
    check(layer, apart(LAYERS[layer][2](bias=True, transposed=transposed, inner=72)))
    assert {name for name, _ in launches} == {backend}
    first = launches[0][1].layouts
    assert first.b == first.b_up and first.bias_up
    assert first.b.tma_addressable(row_major=transposed)  # a copy would be contiguous


@pytest.mark.parametrize("trained", [["up"], ["gate_b"], ["gate", "up_b"]])
def test_a_half_may_be_frozen(trained):
    check("mlp", apart(cases.mlp_inputs(bias=True, transposed=True, inner=72)), trained)


@pytest.mark.parametrize("tokens", [1, cases.TOKENS])
def test_halves_may_differ_in_layout(tokens):
    inputs = apart(cases.mlp_inputs(tokens, bias=True))
    with hybrid.use_backend("triton"), hybrid.batch_invariant():
        expected = paired(ops.mlp, **inputs)
    inputs["up"], inputs["gate_b"] = inputs["up"].T.contiguous().T, inputs["gate_b"].float()
    with hybrid.use_backend("triton"):
        torch.testing.assert_close(paired(ops.mlp, **inputs), expected, atol=2e-2, rtol=2e-2)


def check_quantized(tokens, halves, of_x=None):
    """The up half is larger, and ends within a block, so that the other's scales would show."""
    (experts, inner, hidden), dequantized = halves[0].shape, {}
    inputs = apart(cases.moe_inputs(tokens, experts, 2, bias=True, hidden=hidden, inner=inner))
    inputs["gate"], inputs["up"] = halves
    if of_x:
        inputs["w2"] = ops.quantize(inputs["w2"], halves[0].format)
    cases.poison_free_memory()
    got = paired(partial(ops.moe, activation_format=of_x), **inputs)
    for name, t in inputs.items():
        t = t.dequantize(torch.float32) if isinstance(t, QuantizedTensor) else t
        dequantized[name] = t.double() if t.is_floating_point() else t
    exact = joined(cases.moe, **dequantized)
    if of_x:  # each of two roundings to e4m3 is off by about 3%
        assert ((got - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.1
        return
    rounded = {n: t.bfloat16() if t.is_floating_point() else t for n, t in dequantized.items()}
    reference.assert_accurate(got, exact, joined(cases.moe, **rounded), depth=hidden)


def halves_in(format, inner=160, hidden=256):
    return [quantized(format, 3, inner, hidden, scale=s * hidden**-0.5) for s in (1, 5)]


@pytest.mark.parametrize(
    ("format", "of_x"),
    [
        ("nvfp4", None),
        ("fp8_128x128", None),
        ("fp8_128x128", "fp8_1x128"),
        ("fp8_tensor", "fp8_row"),
    ],
)
def test_each_half_has_its_own_scales(backend, launches, format, of_x):
    check_quantized(20, halves_in(format), of_x)
    assert {name for name, _ in launches} == {backend}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_128x128"])
def test_few_tokens(launches, format):
    with hybrid.use_backend("triton"):
        check_quantized(1, halves_in(format, 32, 128))
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("scratch", [2**28, 2**18])
def test_dequantizing_first(monkeypatch, scratch):
    monkeypatch.setattr("hybrid._plan.passes._rows_per_matrix", lambda problem: 2**30)
    monkeypatch.setattr("hybrid._plan.passes.chunks.SCRATCH_BYTES", scratch)
    forget_plans(monkeypatch)
    check_quantized(20, halves_in("nvfp4"))


def test_only_one_half_has_a_global_scale():
    gate, up = halves_in("nvfp4", 32, 128)
    check_quantized(20, [gate, QuantizedTensor(up.data, up.scales, "nvfp4")])


def test_gradients_pass_through_a_quantized_pair():
    inputs = apart(cases.mlp_inputs(bias=True, dtype=torch.bfloat16))
    halves = {name: ops.quantize(inputs[name], "mxfp4") for name in ("gate", "up")}
    values = {name: q.dequantize(inputs["x"].dtype) for name, q in halves.items()}
    op = lambda **given: paired(ops.mlp, **given | halves)  # noqa: E731
    cases.check(op, partial(joined, cases.mlp), inputs | values, ["x", "gate_b", "up_b", "w2"])


def test_weight_gradients_are_added_to_main_grad():
    inputs, grad = apart(cases.mlp_inputs()), normal(cases.TOKENS, cases.HIDDEN)
    expected = cases.evaluate(partial(paired, ops.mlp), inputs, grad)
    for name in ("gate", "up"):
        inputs[name].requires_grad_().main_grad = torch.ones_like(inputs[name], dtype=torch.float32)
    paired(ops.mlp, **inputs, fuse_wgrad_accumulation=True).backward(grad)
    for name in ("gate", "up"):
        added = (inputs[name].main_grad - 1).to(grad.dtype)
        torch.testing.assert_close(added, expected[name], atol=1e-3, rtol=1e-2)


def test_compiled_code_gives_the_same_bits():
    inputs, grad = apart(cases.moe_inputs(bias=True, inner=72)), normal(cases.TOKENS, cases.HIDDEN)
    layer = partial(paired, ops.moe)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    got, expected = (cases.evaluate(f, inputs, grad) for f in (compiled, layer))
    for name, value in got.items():
        assert_same_bits(value, expected[name], name)


W, B = torch.zeros(32, 32), torch.zeros(32)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w1": (W, W, W)}, ValueError, "w1 has 3 items; expected"),
        ({"w1": (W, None)}, TypeError, r"w1\[1\] has type NoneType"),
        ({"w1": ((W, W), W)}, TypeError, r"w1\[0\] has type tuple"),
        ({"w1": (W, W[:16])}, ValueError, r"w1\[1\] has shape \(16, 32\); expected \(32, 32\)"),
        ({"w1": (W, W[0, 0])}, ValueError, r"w1\[1\] has shape \(\); expected 2 dimensions"),
        ({"w1": (W, W.half())}, TypeError, r"w1\[1\] has dtype torch.float16"),
        ({"w1": (W, "mxfp4")}, ValueError, r"w1\[1\] has format 'mxfp4'; expected None"),
        ({"b1": torch.zeros(64)}, TypeError, "b1 has type Tensor; expected a pair"),
        ({"b1": (B, None)}, TypeError, r"b1\[1\] has type NoneType"),
        ({"b1": (None, B)}, TypeError, "b1 has type NoneType"),
        ({"b1": (B, B[:8])}, ValueError, r"b1\[1\] has shape \(8,\)"),
        ({"w1": torch.zeros(64, 32), "b1": (B, B)}, TypeError, "b1 has type tuple"),
        ({"activation": "gelu"}, ValueError, "w1 is a pair; expected one tensor"),
        ({"gate_interleave": 1}, ValueError, "w1 is a pair; expected one tensor"),
    ],
)
def test_bad_pairs_are_refused(changes, error, message):
    arguments = {"w1": (W, W)} | changes
    if isinstance(arguments["w1"][1], str):
        arguments["w1"] = (W, ops.quantize(W, arguments["w1"][1]))
    with pytest.raises(error, match=message):
        ops.mlp(W, w2=W, **arguments)
