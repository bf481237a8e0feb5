"""Gradients through quantized weights: those that their dequantized values would give."""

from functools import partial

import pytest
import torch

from hybrid import ops
from hybrid._core.formats import NAMES
from hybrid._plan.passes import chunks
from tests.helpers import HALF, assert_same_bits, factors
from tests.ops.quantized_gemm.cases import values, weights
from tests.spies import forget_plans

from . import cases
from .cases import EXPERTS, evaluate, mlp_inputs, moe_inputs, normal
from .test_sorted_rows import grouped, grouped_inputs

SIZES = {"hidden": 128, "inner": 128, "bias": True}


def frozen(inputs, format):
    return inputs | {n: weights(format, *inputs[n].shape) for n in ("w1", "w2") if n in inputs}


def check(op, plain, inputs):
    """As `cases.check`, to bf16's bound."""
    exact = inputs | {name: values(inputs[name]) for name in ("w1", "w2") if name in inputs}
    floats = (name for name, t in inputs.items() if torch.is_tensor(t) and t.is_floating_point())
    trained, grad = list(floats), torch.randn_like(op(**inputs))
    expected = [evaluate(plain, exact, grad, trained, t) for t in (torch.float64, torch.bfloat16)]
    cases.poison_free_memory()
    got = evaluate(op, inputs, grad, trained)
    assert all(got[name].dtype == inputs[name].dtype for name in trained)
    cases.assert_results_accurate(
        got, expected[0], {n: t.to(got[n].dtype) for n, t in expected[1].items()}
    )
    return got


def as_linear(function, x, w1, b1, **options):
    return function(x, w1, b1, **options)


@pytest.mark.parametrize("format", NAMES)
def test_moe_in_every_format(format):
    check(ops.moe, cases.moe, frozen(moe_inputs(**SIZES), format))


@pytest.mark.sanitize
def test_sorted_rows_on_each_backend(backend, launches):
    """The interpreter cannot multiply bf16, which NVFP4 does not need."""
    check(ops.mlp, grouped, frozen(grouped_inputs(**SIZES), "nvfp4"))
    assert {name for name, _ in launches} == {backend}


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4", "int4"])
def test_dense(format):
    inputs = frozen(mlp_inputs(**SIZES), format)
    check(ops.mlp, cases.mlp, inputs | {"row_scale": factors(cases.TOKENS)})
    first = {name: inputs[name] for name in ("x", "w1", "b1")} | {"activation": "swiglu"}
    check(partial(as_linear, ops.linear), partial(as_linear, cases.linear), first)


@pytest.mark.parametrize("format", ["fp8_row", "fp8_128x128", "nvfp4", "int4"])
def test_the_scratch_is_bounded(format, monkeypatch, launches):
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 2 * 256 * 128 * 2)
    forget_plans(monkeypatch)
    check(ops.moe, cases.moe, frozen(moe_inputs(**SIZES), format))
    wide = {"x": normal(9, 640), "w1": weights(format, 256, 640), "b1": normal(256)}
    check(partial(as_linear, ops.linear), partial(as_linear, cases.linear), wide)
    plain = [p for _, p in launches if p.b_format is None]
    assert len(plain) >= -(-EXPERTS // 4) + -(-EXPERTS // 2) + 3
    assert max(p.groups * p.k * p.layouts.b.pitch(True) for p in plain) <= chunks.SCRATCH_BYTES


def test_quantizing_an_activation_passes_the_gradient_straight_through():
    x, weight = normal(9, 256).requires_grad_(), weights("fp8_128x128", 128, 256)
    grad = normal(9, 128)
    results = (ops.linear(x, weight, activation_format=each) for each in ("fp8_1x128", None))
    assert_same_bits(*(torch.autograd.grad(y, x, grad)[0] for y in results))


def test_no_dequantized_weight_is_kept():
    inputs, saved = frozen(moe_inputs(**SIZES), "mxfp4"), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        ops.moe(**inputs | {"x": inputs["x"].requires_grad_()})
    assert saved and not [t.shape for t in saved if t.ndim == 3 and t.dtype is HALF]


def test_compiled():
    torch.compiler.reset()
    inputs, grad = frozen(moe_inputs(**SIZES), "mxfp4"), normal(cases.TOKENS, 128)
    expected = evaluate(ops.moe, inputs, grad)
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    for name, value in evaluate(compiled, inputs, grad).items():
        assert_same_bits(value, expected[name], name)
