"""The layers under autocast, checkpointing, torch.compile and torch.library's own checks."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import ops
from hybrid._plan.layers.layer import LayerInputs, LayerOptions
from tests.helpers import HALF, assert_same_bits, indices
from tests.ops.layers.cases import TOKENS, evaluate, mlp_inputs, moe_inputs, normal


def linear_case(tokens):
    inputs = mlp_inputs(tokens, bias=True)
    named = {"x": inputs["x"], "weight": inputs["w1"], "bias": inputs["b1"]}
    return ops.linear, named | {"activation": "swiglu"}


def mlp_case(tokens):
    return ops.mlp, mlp_inputs(tokens, bias=True)


def sorted_case(tokens):
    inputs = mlp_inputs(tokens, (4,), bias=True) | {"row_scale": normal(tokens)}
    return ops.mlp, inputs | {"cu_seqlens_m": indices([0, 3, 3, 20, tokens])}


def moe_case(tokens):
    options = {"activation": "swiglu_oai", "gate_interleave": 1}
    return ops.moe, moe_inputs(tokens, bias=True, transposed=True) | options


def rows_case(tokens):
    offs = indices([3, 3, 20, tokens - 2])
    return ops.grouped_mm, {"a": normal(tokens, 104), "b": normal(4, 88, 104).mT, "offs": offs}


def depth_case(tokens):
    offs = indices([3, 3, 20, tokens - 2])
    return ops.grouped_mm, {"a": normal(tokens, 72).T, "b": normal(tokens, 88), "offs": offs}


def columns_case(tokens):
    offs = indices([3, 3, 20, tokens - 2])
    return ops.grouped_mm, {"a": normal(4, 72, 104), "b": normal(tokens, 104).T, "offs": offs}


LAYERS = [linear_case, mlp_case, sorted_case, moe_case]
CASES = [*LAYERS, rows_case, depth_case, columns_case]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_same_results(function, op, inputs, trained=None):
    grad = torch.randn_like(op(**inputs))
    expected = evaluate(op, inputs, grad, trained)
    for name, value in evaluate(function, inputs, grad, trained).items():
        assert_same_bits(value, expected[name], name)


@pytest.mark.parametrize("case", CASES)
def test_autocast(case, device):
    op, inputs = case(TOKENS)
    grad = torch.randn_like(op(**inputs))
    expected = evaluate(op, inputs, grad)
    with torch.autocast(device.type, HALF):
        got = evaluate(op, inputs, grad, dtype=torch.float32)
    assert_same_bits(got.pop("out"), expected["out"])
    for name, value in got.items():
        assert value.dtype == torch.float32
        assert_same_bits(value.to(HALF), expected[name], name)


@pytest.mark.parametrize("case", [*LAYERS, depth_case])
def test_fp32_layer_stays_fp32_when_backward_runs_under_autocast(case, device):
    op, inputs = case(TOKENS)
    grad = torch.randn_like(op(**inputs))
    op = partial(op, backend="torch")
    expected = evaluate(op, inputs, grad, dtype=torch.float32)
    with torch.autocast(device.type, HALF):
        got = evaluate(
            torch.autocast(device.type, enabled=False)(op), inputs, grad, None, torch.float32
        )
    for name, value in got.items():
        assert_same_bits(value, expected[name], name)


@pytest.mark.parametrize("case", [*LAYERS, depth_case])
def test_backward_runs_on_the_backend_of_forward(case, backend, launches):
    op, inputs = case(TOKENS)
    next(iter(inputs.values())).requires_grad_()
    out = op(**inputs)
    launches.clear()
    with hybrid.use_backend("triton" if backend == "torch" else "torch"):
        out.sum().backward()
    assert {name for name, _ in launches} == {backend}


@pytest.mark.parametrize("case", [*LAYERS, depth_case])
def test_double_backward_raises(case):
    op, inputs = case(TOKENS)
    x = next(iter(inputs.values())).requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{op.__name__} has no double backward"):
        torch.autograd.grad(op(**inputs).sum(), x, create_graph=True)


@pytest.mark.parametrize("case", CASES)
def test_activation_checkpointing(case):
    op, inputs = case(TOKENS)
    assert_same_results(partial(checkpoint, op, use_reentrant=False), op, inputs)


def test_reentrant_checkpointing():
    op, inputs = moe_case(TOKENS)
    grad, x = torch.randn_like(inputs["x"]), inputs.pop("x").requires_grad_()
    checkpoint(partial(op, **inputs), x, use_reentrant=True).backward(grad)
    assert_same_bits(x.grad, evaluate(op, inputs | {"x": x}, grad)["x"])


@pytest.mark.parametrize(
    ("case", "compiler"), [*((case, "aot_eager") for case in CASES), (moe_case, "inductor")]
)
@pytest.mark.timeout(120, method="thread")
def test_compiles_once_for_all_token_counts(case, compiler):
    op, inputs = case(40)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=compiler)
    assert_same_results(compiled, op, inputs)
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in (56, 136):
            assert_same_results(compiled, *case(tokens))


@pytest.mark.parametrize("trained", ["x", "w2", "topk_weights"])
def test_compiled_with_frozen_inputs(trained):
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    assert_same_results(compiled, *moe_case(TOKENS), [trained])


def test_compiled_inference_stores_no_preactivation(launches):
    op, inputs = moe_case(TOKENS)
    inputs["w1"].requires_grad_()
    with torch.inference_mode():
        out = torch.compile(op, fullgraph=True, backend="aot_eager")(**inputs)
        assert_same_bits(out, op(**inputs))
    assert launches[0][1].layouts.out is None


@pytest.mark.parametrize("case", LAYERS)
def test_opcheck(case):
    op, inputs = case(TOKENS)
    options = LayerOptions(
        inputs.pop("activation", "swiglu"), inputs.pop("gate_interleave", None), None
    )
    if "cu_seqlens_m" in inputs:
        options = options._replace(grouping="cu_seqlens_m")
    names = {"weight": "w1", "bias": "b1", "cu_seqlens_m": "extents"}
    tensors = LayerInputs(**{names.get(name, name): t for name, t in inputs.items()})
    forward = getattr(torch.ops.hybrid, op.__name__)
    backward = getattr(torch.ops.hybrid, f"{op.__name__}_backward")

    out, *kept = forward(True, *options, *tensors)
    needs = [t is not None and t.is_floating_point() for t in tensors]
    results = [
        torch.library.opcheck(backward, (needs, torch.randn_like(out), kept, *options, *tensors)),
        torch.library.opcheck(forward, (False, *options, *tensors)),
    ]
    leaves = [t.requires_grad_() if need else t for t, need in zip(tensors, needs, strict=True)]
    results.append(torch.library.opcheck(forward, (True, *options, *leaves)))
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}
