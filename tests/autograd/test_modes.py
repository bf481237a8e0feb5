"""Every op under PyTorch's modes, tracers and transforms: the eager result, or a clear refusal."""

from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from hybrid import ops
from tests.helpers import DEVICE, HALF, assert_same_bits
from tests.ops.every_op import CASES, DIFFERENTIABLE, PRODUCT, TOP_K, assert_same_results, results
from tests.ops.layers import cases


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def positional(case):
    """The case as a function of positional tensors, and those tensors."""
    inputs = case.inputs()
    names = list(inputs)

    def function(*tensors):
        return case.function(**dict(zip(names, tensors, strict=True)))

    return function, tuple(inputs.values())


def metadata(tensors):
    return {name: (t.shape, t.stride(), t.dtype) for name, t in tensors.items()}


def on_meta(inputs):
    return {name: t.to("meta") for name, t in inputs.items()}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("forced", [None, "triton"])
def test_meta_tensors(name, forced):
    case = CASES[name]
    inputs = case.inputs()
    with hybrid.use_backend(forced) if forced else nullcontext():
        got = results(case, on_meta(inputs))
    assert all(t.is_meta for t in got.values())
    assert metadata(got) == metadata(results(case, inputs))


@pytest.mark.parametrize("name", CASES)
def test_fake_tensors(name):
    case = CASES[name]
    inputs = case.inputs()
    with FakeTensorMode() as mode:
        got = results(case, {key: mode.from_tensor(t) for key, t in inputs.items()})
    assert metadata(got) == metadata(results(case, inputs))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("meta", [False, True])
def test_flops(name, meta):
    case = CASES[name]
    inputs = case.inputs()
    with FlopCounterMode(display=False) as counter:
        results(case, on_meta(inputs) if meta else inputs)
    assert counter.get_total_flops() == case.flops * (3 if case.differentiable else 1)


def count_flops(function, inputs, trained):
    inputs = {name: t.detach().requires_grad_(name == trained) for name, t in inputs.items()}
    with FlopCounterMode(display=False) as counter:
        function(**inputs).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("trained", ["x", "w1", "b1", "w2", "b2"])
def test_flops_of_only_the_gradients_that_are_needed(trained):
    dense, experts = CASES["mlp"].inputs(), CASES["moe"].inputs()
    expected = count_flops(cases.mlp, dense, trained)
    assert count_flops(ops.mlp, dense, trained) == expected
    assert count_flops(ops.moe, experts, trained) == TOP_K * expected


@pytest.mark.parametrize(
    ("name", "trained", "products"),
    [
        ("linear", "x", 2),
        ("linear", "weight", 2),
        ("linear", "bias", 1),
        ("ragged", "b", 2),
        ("ragged", "bias", 1),
        ("grouped_k", "a", 2),
        ("moe", "topk_weights", 3 * TOP_K),
    ],
)
def test_flops_with_one_trained_input(name, trained, products):
    assert count_flops(CASES[name].function, CASES[name].inputs(), trained) == products * PRODUCT


@contextmanager
def deterministic():
    """It also fills each empty tensor with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def deterministic_anomaly_detection():
    with deterministic(), torch.autograd.set_detect_anomaly(True):
        yield


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


class Forwarding(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


MODES = {
    "deterministic": deterministic_anomaly_detection,
    "default float64": partial(default_dtype, torch.float64),
    "default bfloat16": partial(default_dtype, torch.bfloat16),
    "default device": partial(torch.device, "meta"),
    "function mode": Forwarding,
    "dispatch mode": partial(FlopCounterMode, display=False),
    "saved-tensor hooks": partial(
        torch.autograd.graph.saved_tensors_hooks, lambda t: [t.clone()], lambda box: box[0]
    ),
    "save_on_cpu": torch.autograd.graph.save_on_cpu,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", MODES)
def test_modes_that_change_no_result(name, mode):
    case = CASES[name]
    inputs = case.inputs()
    with MODES[mode]():
        got = results(case, inputs)
    assert_same_results(got, results(case, inputs))


@pytest.mark.parametrize("name", CASES)
def test_inference_mode(name):
    function, tensors = positional(CASES[name])
    with torch.inference_mode():
        copies = [t.clone() for t in tensors]
        got = function(*copies)
    assert_same_bits(got, function(*tensors))
    assert_same_bits(got, function(*copies))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_saved_tensor_hooks_see_all_that_backward_keeps(name):
    """Backward gives the same gradients after the inputs have been overwritten."""
    case = CASES[name]
    inputs = case.inputs()

    def function(**leaves):
        copies = {key: t.clone() for key, t in leaves.items()}
        with MODES["saved-tensor hooks"]():
            out = case.function(**copies)
        for t in copies.values():
            t.detach().zero_()
        return out

    assert_same_results(results(case, inputs, function), results(case, inputs))


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


TRACERS = {
    "export": lambda f, tensors: torch.export.export(Module(f), tensors, strict=False).module(),
    "strict": lambda f, tensors: torch.export.export(Module(f), tensors, strict=True).module(),
    "make_fx": lambda f, tensors: make_fx(f)(*tensors),
    "symbolic": lambda f, tensors: make_fx(f, tracing_mode="symbolic")(*tensors),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_graphs_run_on_new_inputs(name, tracer):
    function, tensors = positional(CASES[name])
    graph = TRACERS[tracer](function, tensors)
    assert "ops.hybrid." in graph.code
    _, tensors = positional(CASES[name])
    assert_same_bits(graph(*tensors), function(*tensors))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_exported_graphs_train(name):
    """Although nothing required a gradient when they were traced."""
    case = CASES[name]
    graph, inputs = TRACERS["export"](*positional(case)), case.inputs()
    train = partial(results, case, inputs, lambda **leaves: graph(*leaves.values()))
    if name == "grouped_k":
        with pytest.raises(NotImplementedError, match="cu_seqlens_k has no backward"):
            train()
    else:
        assert_same_results(train(), results(case, inputs))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*trace")
def test_jit_trace_is_refused(name):
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace cannot record"):
        torch.jit.trace(*positional(CASES[name]))


TRANSFORMS = {
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, x])),
    "functionalize": lambda f, x: torch.func.functionalize(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "jacrev": lambda f, x: torch.func.jacrev(f)(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,)),
}


@pytest.mark.parametrize("name", CASES)
def test_func_transforms_are_refused(name):
    function, (first, *rest) = positional(CASES[name])
    for transform in list(TRANSFORMS.values())[: None if first.is_floating_point() else 2]:
        with pytest.raises(NotImplementedError, match=r"under a torch\.func transform"):
            transform(lambda x: function(x, *rest), first)


@pytest.mark.parametrize("transform", ["vmap", "grad", "jvp"])
def test_compiled_func_transforms_are_refused(transform):
    x, weight, _ = CASES["linear"].inputs().values()

    def run(x):
        return TRANSFORMS[transform](lambda x: ops.linear(x, weight), x)

    with pytest.raises(Exception, match=r"under a torch\.func transform"):
        torch.compile(run, backend="aot_eager", fullgraph=True)(x)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_batched_gradients_are_refused(name):
    function, (first, *rest) = positional(CASES[name])
    out = function(first.requires_grad_(), *rest)
    with pytest.raises(NotImplementedError, match="is_grads_batched=False"):
        torch.autograd.grad(out, first, torch.stack([out, out]).detach(), is_grads_batched=True)


@pytest.mark.parametrize("name", ["gemm_into", "masked_fp8", "moe"])
def test_exported_graphs_can_be_functionalized(name):
    function, tensors = positional(CASES[name])
    program = torch.export.export(Module(function), tensors).run_decompositions({})
    _, tensors = positional(CASES[name])
    assert_same_bits(program.module()(*tensors), function(*tensors))


def test_parametrized_weights():
    x = CASES["linear"].inputs()["x"]
    module = parametrizations.weight_norm(torch.nn.Linear(x.shape[1], 64, device=DEVICE))
    parameters = list(module.parameters())
    with torch.autocast(DEVICE.type, HALF):
        outputs = [ops.linear(x, module.weight, module.bias), module(x)]
    grad = torch.randn_like(outputs[0])
    ours, theirs = (torch.autograd.grad(out, parameters, grad) for out in outputs)
    for got, expected in zip(ours, theirs, strict=True):
        assert (got - expected).norm() < 2**-6 * expected.norm()
