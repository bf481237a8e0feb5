from functools import partial

import pytest
import torch

from hybrid import ops
from tests.helpers import HALF, assert_same_bits, randn

from . import cases
from .cases import HIDDEN, INNER, TOKENS, check, evaluate, mlp_inputs, normal


def linear_inputs(**options):
    inputs = mlp_inputs(bias=True, **options)
    return {"x": inputs["x"], "weight": inputs["w1"], "bias": inputs["b1"]}


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_linear(backend, launches, activation):
    check(ops.linear, cases.linear, linear_inputs() | {"activation": activation})
    assert [name for name, _ in launches] == [backend] * 3


def test_mlp(backend, launches):
    check(ops.mlp, cases.mlp, mlp_inputs(bias=True))
    assert [name for name, _ in launches] == [backend] * 6


@pytest.mark.parametrize(
    ("activation", "gate_interleave"), [(None, None), ("gelu", None), ("geglu", 1), ("glu", 32)]
)
def test_activation_and_gate_layout_reach_both_passes(activation, gate_interleave):
    options = {"activation": activation, "gate_interleave": gate_interleave, "backend": "torch"}
    plain = {"activation": activation, "gate_interleave": gate_interleave}
    for op, function, inputs in (
        (ops.linear, cases.linear, linear_inputs()),
        (ops.mlp, cases.mlp, mlp_inputs(gated=gate_interleave is not None)),
    ):
        check(partial(op, **options), partial(function, **plain), inputs)


@pytest.mark.parametrize(
    ("trained", "gemms"), [("x", 2), ("w1", 2), ("b1", 1), ("w2", 1), ("b2", 0)]
)
def test_mlp_computes_only_the_gradient_that_is_needed(launches, trained, gemms):
    check(ops.mlp, cases.mlp, mlp_inputs(bias=True), [trained])
    assert len(launches) == 2 + gemms


@pytest.mark.parametrize(("trained", "kept"), [("x", []), ("weight", ["x"])])
def test_linear_keeps_its_input_only_for_the_weight(trained, kept):
    inputs = linear_inputs()
    inputs[trained].requires_grad_()
    out = ops.linear(**inputs)
    saved = [t.shape for t in out.grad_fn.saved_tensors if t is not None]
    assert saved == [inputs[name].shape for name in (*kept, "weight", "bias")]


@pytest.mark.parametrize("leading", [(), (0,), (3, 25), (2, 0, 4)])
def test_leading_dimensions(leading):
    x = normal(*leading, HIDDEN)
    check(ops.linear, cases.linear, linear_inputs() | {"x": x})
    check(ops.mlp, cases.mlp, mlp_inputs(bias=True) | {"x": x})


@pytest.mark.parametrize("trained", [None, ["weight"], ["x"]])
def test_leading_dimensions_that_no_view_joins(trained):
    inputs = linear_inputs() | {"x": normal(25, 3, HIDDEN).transpose(0, 1)}
    grad = normal(25, 3, len(inputs["weight"])).transpose(0, 1)
    check(ops.linear, cases.linear, inputs, trained, grad)


def test_an_output_with_leading_dimensions_may_be_changed_in_place():
    inputs = mlp_inputs() | {"x": normal(3, 25, HIDDEN)}
    check(lambda **t: ops.mlp(**t).mul_(2), lambda **t: cases.mlp(**t) * 2, inputs)


def test_a_change_to_x_with_leading_dimensions_is_noticed_in_backward():
    x = normal(3, 25, HIDDEN).requires_grad_().clone()
    out = ops.linear(x, normal(INNER, HIDDEN).requires_grad_())
    x.mul_(2)
    with pytest.raises(RuntimeError, match="needed for gradient computation has been modified"):
        out.sum().backward()


def test_sizes_that_nothing_divides():
    inputs = mlp_inputs(hidden=37, inner=21)
    check(ops.mlp, cases.mlp, inputs)
    check(ops.mlp, cases.mlp, inputs | {"x": normal(3, 25, 37)})


def test_weight_gradients_have_their_weights_strides():
    inputs = mlp_inputs(transposed=True)
    got = check(partial(ops.mlp, backend="torch"), cases.mlp, inputs)
    assert [got[w].stride() for w in ("w1", "w2")] == [inputs[w].stride() for w in ("w1", "w2")]


@pytest.mark.parametrize("layout", ["expanded", "strided", "misaligned"])
def test_an_odd_gradient_keeps_the_tuned_layout(backend, launches, layout):
    grad = {
        "expanded": normal().expand(TOKENS, HIDDEN),
        "strided": normal(TOKENS, 2 * HIDDEN)[:, ::2],
        "misaligned": randn(TOKENS, HIDDEN, offset=1),
    }[layout]
    check(ops.mlp, cases.mlp, mlp_inputs(bias=True), grad=grad)
    for _, problem in launches:
        assert problem.layouts.a.aligned
        assert sorted((problem.layouts.a.row_stride, problem.layouts.a.col_stride)) in (
            [1, HIDDEN],
            [1, INNER],
            [1, 2 * INNER],
        )


def test_the_output_may_be_changed_in_place():
    inputs, grad = linear_inputs(), normal(TOKENS, 2 * INNER)
    got = evaluate(lambda **named: ops.linear(**named).mul_(2), inputs, grad)
    assert_same_bits(got["x"], evaluate(ops.linear, inputs, 2 * grad)["x"])


def test_fp32_bias_gets_an_fp32_gradient():
    inputs, grad = linear_inputs(), normal(TOKENS, 2 * INNER)
    inputs["bias"] = inputs["bias"].float()
    got = evaluate(partial(ops.linear, backend="torch"), inputs, grad)
    assert got["out"].dtype == HALF
    torch.testing.assert_close(got["bias"], grad.double().sum(0).float())


@pytest.mark.parametrize(
    ("op", "name", "change", "error"),
    [
        (ops.linear, "x", lambda x: x.tolist(), TypeError),
        (ops.linear, "weight", lambda w: w.T, ValueError),
        (ops.linear, "weight", lambda w: w[None], ValueError),
        (ops.linear, "weight", lambda w: w.float(), TypeError),
        (ops.linear, "bias", lambda b: b[1:], ValueError),
        (ops.linear, "gate_interleave", lambda _: 1, ValueError),
        (ops.mlp, "w1", lambda w: w.to("meta"), ValueError),
        (ops.mlp, "w2", lambda w: w.T, ValueError),
        (ops.mlp, "b2", lambda b: b.int(), TypeError),
        (ops.mlp, "activation", lambda _: torch.relu, ValueError),
    ],
)
def test_bad_argument_is_named_before_any_launch(launches, op, name, change, error):
    inputs = linear_inputs() if op is ops.linear else mlp_inputs(bias=True)
    with pytest.raises(error, match=rf"^{name} .*expected"):
        op(**inputs | {name: change(inputs.get(name))})
    assert not launches


def test_a_gate_needs_an_even_width():
    with pytest.raises(ValueError, match=r"weight.T has 7 columns; expected a multiple of 2"):
        ops.linear(normal(4, 8), normal(7, 8), activation="swiglu")
