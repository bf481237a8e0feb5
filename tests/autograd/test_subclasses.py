"""A tensor subclass works, unless it gives products a meaning that the kernels would drop."""

from contextlib import nullcontext

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tests.helpers import DEVICE, HALF, assert_same_bits
from tests.ops.every_op import CASES, DIFFERENTIABLE, assert_same_results, results

from .subclasses import FakeQuantized, Forwarding, Fp8Training, Marker, QuantizedInference, Wrapper

HARMLESS = {
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "marker": lambda t: t.as_subclass(Marker),
    "forwarding": lambda t: t.as_subclass(Forwarding),
    "wrapper": Wrapper,
    "collective": AsyncCollectiveTensor,
}
REFUSED = {
    "FakeQuantized": lambda t: t.as_subclass(FakeQuantized),
    "Fp8Training": Fp8Training,
    "QuantizedInference": QuantizedInference,
}
WEIGHTS = [
    ("gemm", "a"),
    ("gemm", "b"),
    ("gemm_act", "b"),
    ("gemm_dact", "b"),
    ("gemm_symmetric", "a"),
    ("grouped_m", "b"),
    ("grouped_n", "a"),
    ("linear", "weight"),
    ("mlp", "w2"),
    ("moe", "w1"),
    ("quantize", "x"),
]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def plain(tensor):
    return tensor.clone().as_subclass(torch.Tensor)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kind", HARMLESS)
def test_harmless_subclasses_work(name, kind):
    case = CASES[name]
    inputs = case.inputs()
    got = case.function(**{key: HARMLESS[kind](t) for key, t in inputs.items()})
    assert_same_bits(plain(got), case.function(**inputs))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("kind", ["marker", "forwarding", "wrapper"])
def test_harmless_subclasses_train(name, kind):
    case = CASES[name]
    inputs = case.inputs()
    got = results(case, {key: HARMLESS[kind](t) for key, t in inputs.items()})
    assert_same_results({key: plain(t) for key, t in got.items()}, results(case, inputs))


@pytest.mark.parametrize(("name", "weight"), [("gemm", "b"), ("moe", "w1")])
@pytest.mark.parametrize("kind", ["marker", "forwarding", "wrapper"])
def test_harmless_weights_compile_whole(name, weight, kind):
    case = CASES[name]
    inputs = case.inputs()
    # On torch 2.11, AOTAutograd's aliasing check fails on the other two in any operator.
    compiler = "aot_eager" if kind == "wrapper" else "eager"
    compiled = torch.compile(case.function, fullgraph=True, backend=compiler)
    got = compiled(**inputs | {weight: HARMLESS[kind](inputs[weight])})
    assert_same_bits(plain(got), case.function(**inputs))


@pytest.mark.parametrize(("name", "weight"), WEIGHTS)
@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("autocast", [False, True])
def test_weights_that_redefine_products_are_refused(name, weight, kind, autocast):
    inputs = CASES[name].inputs()
    inputs[weight] = REFUSED[kind](inputs[weight].float() if autocast else inputs[weight])
    mode = torch.autocast(DEVICE.type, HALF) if autocast else nullcontext()
    with mode, pytest.raises(TypeError, match=f"{weight} is a {kind}, a tensor subclass"):
        CASES[name].function(**inputs)


@pytest.mark.parametrize(("name", "weight"), [("gemm", "b"), ("grouped_m", "b"), ("moe", "w1")])
@pytest.mark.parametrize("kind", REFUSED)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_refuses_them_too(name, weight, kind, fullgraph):
    inputs = CASES[name].inputs()
    compiled = torch.compile(CASES[name].function, fullgraph=fullgraph, backend="aot_eager")
    inputs[weight] = REFUSED[kind](inputs[weight])
    with pytest.raises(Exception, match=f"{weight} is a {kind}, a tensor subclass"):
        compiled(**inputs)
