"""What the ops keep for backward, under autocast and under selective checkpointing."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from hybrid import ops
from tests.helpers import DEVICE, HALF, assert_same_bits
from tests.ops.every_op import CASES, DIFFERENTIABLE, K, M, N, assert_same_results, results
from tests.ops.layers.cases import normal

autocast = partial(torch.autocast, DEVICE.type, HALF)


class Saved(torch.autograd.graph.saved_tensors_hooks):
    """Watches the 16-bit memory that graphs save, and holds none of it."""

    def __init__(self):
        self.sizes = {}
        super().__init__(self.pack, lambda tensor: tensor)

    def pack(self, tensor):
        if tensor.dtype == HALF:
            self.sizes[StorageWeakRef(tensor.untyped_storage())] = tensor.numel()
        return tensor.detach()

    def copies_of(self, weight):
        return sum(n == weight.numel() and not ref.expired() for ref, n in self.sizes.items())


def fp32_weight():
    return torch.nn.Parameter(normal(N, K, dtype=torch.float32))


@pytest.mark.parametrize(
    ("name", "weight"),
    [("gemm", "b"), ("grouped_m", "b"), ("linear", "weight"), ("mlp", "w1"), ("moe", "w2")],
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_calls_on_one_weight_keep_one_copy(name, weight, transposed, frozen):
    case = CASES[name]
    inputs = case.inputs()
    expected = results(case, inputs)
    values = inputs.pop(weight).float()
    parameter = torch.nn.Parameter(values.mT.contiguous() if transposed else values, not frozen)
    next(iter(inputs.values())).requires_grad_()
    saved = Saved()
    with autocast(), saved:
        outputs = [
            case.function(**inputs, **{weight: parameter.mT if transposed else parameter})
            for _ in range(8)
        ]
    assert saved.copies_of(parameter) == 1
    torch.autograd.backward(outputs, [expected["out"]] * 8)
    assert saved.copies_of(parameter) == 0
    torch.testing.assert_close(outputs[-1], expected["out"])
    if not frozen:
        grad = parameter.grad.mT if transposed else parameter.grad
        torch.testing.assert_close((grad / 8).to(HALF), expected[weight])


def fused_step(weight):
    weight.grad = torch.randn_like(weight)
    torch.optim.AdamW([weight], lr=1.0, fused=True).step()


WRITES = {
    "data.copy_": lambda weight: weight.data.copy_(torch.randn_like(weight)),
    "data =": lambda weight: setattr(weight, "data", torch.randn_like(weight)),
    "in place": lambda weight: weight.detach().normal_(),
    "fused optimizer": fused_step,
}


@pytest.mark.parametrize("write", WRITES)
def test_the_copy_is_never_stale(write):
    x, weight = normal(M, K).requires_grad_(), fp32_weight()
    with autocast():
        before = ops.linear(x, weight)
        WRITES[write](weight)
        after = ops.linear(x, weight)
    assert not torch.equal(before, after)
    expected = ops.linear(x, weight.detach().to(HALF))
    assert_same_bits(after, expected)
    assert_same_bits(*(torch.autograd.grad(out.sum(), x)[0] for out in (after, expected)))


@pytest.mark.parametrize(
    ("write", "grad_mode"), [("in place", True), ("data =", True), ("data.copy_", False)]
)
def test_an_earlier_graph_keeps_the_weight_of_its_forward(write, grad_mode):
    x, weight = normal(M, K).requires_grad_(), fp32_weight()
    expected = ops.linear(x, weight.detach().to(HALF))
    with autocast():
        earlier = ops.linear(x, weight)
        WRITES[write](weight)
        with torch.set_grad_enabled(grad_mode):
            ops.linear(x, weight)
    assert_same_bits(*(torch.autograd.grad(out.sum(), x)[0] for out in (earlier, expected)))


def test_slices_of_one_weight_have_their_own_copies():
    x, weight = normal(M, K).requires_grad_(), fp32_weight()
    with autocast():
        got = [ops.linear(x, part) for part in [*weight.chunk(2), weight[::2]] * 2]
    cast = weight.detach().to(HALF)
    for out, part in zip(got, [*cast.chunk(2), cast[::2].contiguous()] * 2, strict=True):
        expected = ops.linear(x, part)
        assert_same_bits(*(torch.autograd.grad(y, x, y.detach())[0] for y in (out, expected)))


def test_threads_and_streams_share_a_weight():
    x, weight = normal(M, K), fp32_weight()
    expected = ops.linear(x, weight.detach().to(HALF)).cpu()

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None), autocast():
            outputs = [ops.linear(x, weight) for _ in range(8)]
            return [out.cpu() for out in outputs]

    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(run, range(4)):
            for out in outputs:
                assert_same_bits(out.detach(), expected)


@pytest.mark.gpu
def test_a_cuda_graph_casts_the_weight_at_each_replay_into_its_own_memory():
    x, weight = normal(M, K), fp32_weight()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), autocast():
        warm_up = ops.linear(x, weight)
    with torch.cuda.graph(graph, stream=stream), autocast():
        out = ops.linear(x, weight)
    del warm_up
    with torch.cuda.stream(stream):
        bystanders = [torch.zeros_like(weight, dtype=HALF) for _ in range(8)]
    torch.cuda.synchronize()
    WRITES["data.copy_"](weight)
    graph.replay()
    assert_same_bits(out, ops.linear(x, weight.detach().to(HALF)))
    assert not any(t.any() for t in bystanders)


def selectively(function, policy):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, function, use_reentrant=False, context_fn=contexts)


def as_function(saved):
    return lambda context, op, *args, **kwargs: (
        CheckpointPolicy.MUST_SAVE if op in saved else CheckpointPolicy.PREFER_RECOMPUTE
    )


class Operators(TorchDispatchMode):
    """Counts the operators that run."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.name()] += 1
        return op(*args, **kwargs or {})


def followed_by_sine(function):
    """The sine's backward needs the function's output, which is saved or else recomputed."""
    return lambda **inputs: function(**inputs).sin()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("form", [list, as_function])
def test_a_policy_can_name_the_ops(name, form):
    case = CASES[name]
    inputs, function = case.inputs(), followed_by_sine(case.function)
    for saved, passes in [(hybrid.checkpoint_ops(), 3), ([], 4)]:
        with FlopCounterMode(display=False) as counter:
            got = results(case, inputs, selectively(function, form(saved)))
        assert counter.get_total_flops() == passes * case.flops
        assert_same_results(got, results(case, inputs, function))


def test_a_policy_can_name_one_layer():
    inputs = CASES["moe"].inputs()
    weight = normal(K, K)

    def block(x, **rest):
        return ops.moe(ops.linear(x, weight), **rest).sin()

    with Operators() as seen:
        results(CASES["moe"], inputs, selectively(block, hybrid.checkpoint_ops(ops.moe)))
    (moe,), (linear,) = hybrid.checkpoint_ops(ops.moe), hybrid.checkpoint_ops(ops.linear)
    assert (seen.counts[moe.name()], seen.counts[linear.name()]) == (1, 2)


@pytest.mark.parametrize("saved", [False, True])
def test_compiled_code_follows_the_policy(saved):
    torch.compiler.reset()
    case = CASES["mlp"]
    inputs, function = case.inputs(), followed_by_sine(case.function)
    block = selectively(lambda *tensors: function(**dict(zip(inputs, tensors, strict=True))),
                        hybrid.checkpoint_ops() if saved else [])  # fmt: skip
    compiled = torch.compile(
        lambda **leaves: block(*leaves.values()), fullgraph=True, backend="aot_eager"
    )
    assert_same_results(results(case, inputs, compiled), results(case, inputs, function))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results(case, inputs, compiled)
    (mlp,) = hybrid.checkpoint_ops(ops.mlp)
    assert sum(event.name == mlp.name() for event in profile.events()) == (1 if saved else 2)


def test_an_output_argument_is_written_again_in_recomputation():
    a, b = CASES["gemm_into"].inputs().values()
    scale = normal(M, N).requires_grad_()

    def block(scale):
        return scale * ops.gemm(a, b, out=a.new_zeros(M, N))

    selectively(block, hybrid.checkpoint_ops())(scale).sum().backward()
    assert_same_bits(scale.grad, ops.gemm(a, b))


@pytest.mark.parametrize("function", [ops.route, F.linear, "moe", [ops.moe]])
def test_only_products_can_be_named(function):
    with pytest.raises(ValueError, match=r"functions holds .*expected any of ops\.gemm"):
        hybrid.checkpoint_ops(function)


@pytest.mark.parametrize("name", ["gemm", "grouped_m", "linear", "mlp", "moe"])
def test_backward_fills_no_gradient_of_an_unused_output(name):
    case = CASES[name]
    leaves = {key: t.requires_grad_(t.is_floating_point()) for key, t in case.inputs().items()}
    out = selectively(case.function, hybrid.checkpoint_ops())(**leaves)
    with Operators() as seen:
        out.backward(out.detach())
    assert any(op.startswith("hybrid::") for op in seen.counts)
    assert not [op for op in seen.counts if "zero" in op or "fill" in op]


class StopGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.parametrize("name", ["gemm", "linear", "mlp", "moe"])
def test_an_undefined_gradient_stays_undefined(name):
    case = CASES[name]
    leaves = {key: t.requires_grad_(t.is_floating_point()) for key, t in case.inputs().items()}
    StopGradient.apply(case.function(**leaves)).sum().backward()
    assert all(t.grad is None for t in leaves.values())
