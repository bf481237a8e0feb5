"""A call keeps none of its tensors alive, reads no freed memory, and sees every refitted weight."""

import gc
import weakref

import pytest
import torch

from hybrid import QuantizedTensor, ops
from tests import reference
from tests.helpers import HALF, assert_same_bits, randn
from tests.ops.layers.cases import evaluate, moe_inputs, normal
from tests.ops.quantized_gemm.cases import values, weights
from tests.spies import forget_plans

from .every_op import CASES, results

FREED = "has a storage of 0 bytes|storage of size 0"  # the latter if PyTorch makes a view first


@pytest.fixture
def no_gc():
    gc.disable()
    yield
    gc.enable()


def storages(tensors):
    return [weakref.ref(t.untyped_storage()) for t in tensors]


@pytest.mark.parametrize("name", CASES)
def test_a_call_that_plans_leaves_no_cycle_around_its_tensors(name, device, monkeypatch, no_gc):
    case = CASES[name]
    results(case, case.inputs())  # an import may leave cycles around the frames that it ran in
    forget_plans(monkeypatch)
    inputs = case.inputs()
    held = storages([*inputs.values(), *results(case, inputs).values()])
    del inputs
    assert [storage() for storage in held] == [None] * len(held)


@pytest.mark.gpu
def test_new_token_counts_hold_no_memory(backend, no_gc):
    def step(tokens):
        inputs = moe_inputs(tokens)
        # Autograd's own thread may hold the gradients for a moment after they are returned.
        with torch.autograd.set_multithreading_enabled(False):
            evaluate(ops.moe, inputs, inputs["x"])

    step(64)
    before = torch.cuda.memory_allocated()
    for tokens in range(65, 95):
        step(tokens)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("name", CASES)
def test_a_freed_storage_is_refused_though_the_call_is_planned(name):
    case = CASES[name]
    inputs = case.inputs()
    case.function(**inputs)
    for argument, tensor in inputs.items():
        # As FSDP's parameters are: views into a flat buffer, so that their addresses are not 0.
        flat = tensor.new_zeros(tensor.numel() + 64)
        freed = flat[64:].view(tensor.shape)
        flat.untyped_storage().resize_(0)
        with pytest.raises((ValueError, RuntimeError), match=FREED):
            case.function(**inputs | {argument: freed})


@pytest.mark.parametrize("name", ["gemm", "linear", "mlp", "moe", "grouped_m", "grouped_k"])
def test_a_weight_that_is_freed_before_backward_is_refused(name):
    inputs = CASES[name].inputs()
    first, weight = (inputs[n] for n in inputs if n in ("a", "x", "b", "weight", "w1"))
    first.requires_grad_()
    out = CASES[name].function(**inputs)
    out.backward(out.detach(), retain_graph=True)
    weight.untyped_storage().resize_(0)
    with pytest.raises((ValueError, RuntimeError), match=FREED):
        out.backward(out.detach())


def parameters(q):
    parts = (q.data, q.scales, q.global_scale)
    return [t if t is None else torch.nn.Parameter(t.clone(), requires_grad=False) for t in parts]


@pytest.mark.parametrize("format", ["fp8_128x128", "fp8_row", "mxfp8", "nvfp4"])
def test_a_refitted_weight_is_wholly_old_or_wholly_new(format, backend):
    old, new = weights(format, 128, 128), weights(format, 128, 128)
    x = ops.quantize(randn(8, 128), "fp8_1x128" if format.startswith("fp8") else format)

    def product(weight):
        return ops.gemm(x, weight.T, out_dtype=HALF)

    def refitted(write):
        data, scales, global_scale = held = parameters(old)
        wrapped = QuantizedTensor(data, scales, format, global_scale)
        assert_same_bits(product(wrapped), product(old))
        for parameter, value in zip(held, parameters(new), strict=True):
            if parameter is not None:
                write(parameter, value.data)
        return product(wrapped)

    exact = values(x) @ values(new).T
    reference.assert_accurate(product(new), exact, exact.bfloat16())
    assert_same_bits(refitted(lambda p, value: setattr(p, "data", value)), product(old))
    assert_same_bits(refitted(lambda p, value: p.data.copy_(value)), product(new))
    assert_same_bits(refitted(lambda p, value: p.copy_(value)), product(new))


def test_a_layer_follows_an_assignment_to_its_weight(backend):
    x, weight, new = normal(8, 64), torch.nn.Parameter(normal(32, 64)), normal(32, 64)
    ops.linear(x, weight)
    weight.data = new
    assert_same_bits(ops.linear(x, weight).detach(), ops.linear(x, new))
