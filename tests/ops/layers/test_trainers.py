"""`fuse_wgrad_accumulation`, `sm_count` and `out_dtype`."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from hybrid import ops
from tests import recipes, reference
from tests.helpers import DEVICE, HALF, Guard, assert_same_bits, indices, randn

from . import cases
from .cases import HIDDEN, INNER, TOKENS, evaluate, mlp_inputs, moe_inputs, normal
from .test_sorted_rows import grouped, grouped_inputs


def linear_inputs(**options):
    inputs = mlp_inputs(**options)
    return {"x": inputs["x"], "weight": inputs["w1"], "bias": inputs.get("b1")}


LAYERS = {
    "linear": (ops.linear, cases.linear, linear_inputs),
    "mlp": (ops.mlp, cases.mlp, mlp_inputs),
    "sorted": (ops.mlp, grouped, grouped_inputs),
    "moe": (ops.moe, cases.moe, moe_inputs),
}


def with_main_grads(inputs):
    """The weights as Megatron's DDP sets them up, with gradients from earlier micro-batches."""
    weights = {n: torch.nn.Parameter(t) for n, t in inputs.items() if n in ("weight", "w1", "w2")}
    for weight in weights.values():
        weight.main_grad = torch.randn(weight.shape, device=DEVICE)
        weight.grad_added_to_main_grad = False
    return weights


def assert_accumulated(weights, before, plain, inputs, grad, times=1):
    exact, own = (evaluate(plain, inputs, grad, list(weights), t) for t in (torch.float64, None))
    for name, weight in weights.items():
        added = (weight.main_grad - before[name]) / times
        reference.assert_accurate(added, exact[name], own[name], name)


def main_grads(weights):
    return {name: weight.main_grad.clone() for name, weight in weights.items()}


@pytest.mark.sanitize
@pytest.mark.parametrize("layer", LAYERS)
def test_micro_batches_add_to_main_grad_in_their_gemms(layer, native_backend, launches):
    op, plain, make = LAYERS[layer]
    inputs = make(bias=True)
    weights, x = with_main_grads(inputs), inputs["x"].clone().requires_grad_()
    before, hooked = main_grads(weights), []

    def megatrons_hook(weight):
        hooked.append(weight.grad_added_to_main_grad and weight.grad is not None)
        weight.grad = None

    for weight in weights.values():
        weight.register_post_accumulate_grad_hook(megatrons_hook)
    outs = [op(**inputs | weights | {"x": x}, fuse_wgrad_accumulation=True) for _ in range(2)]
    grad = torch.randn_like(outs[0])
    for out in outs:  # the second graph must survive the first one's write
        out.backward(grad)
    assert hooked == [True] * 2 * len(weights)
    adding = [name for name, p in launches if p.layouts.c and p.layouts.c.dtype is torch.float32]
    assert adding == [native_backend] * len(hooked)
    assert_accumulated(weights, before, plain, inputs, grad, times=2)
    assert_same_bits(x.grad, 2 * evaluate(op, inputs, grad, ["x"])["x"])


WRAPPERS = {
    "compiled": partial(torch.compile, fullgraph=True, backend="aot_eager"),
    "checkpointed": lambda op: partial(checkpoint, op, use_reentrant=False),
    "offloaded": lambda op: partial(under, torch.autograd.graph.save_on_cpu(), op),
    "compiled, in a checkpoint": lambda op: WRAPPERS["checkpointed"](WRAPPERS["compiled"](op)),
}


def under(context, op, **inputs):
    with context:
        return op(**inputs)


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize(
    ("layer", "how"),
    [
        ("sorted", "compiled"),
        ("moe", "checkpointed"),
        ("mlp", "offloaded"),
        ("linear", "compiled, in a checkpoint"),
    ],
)
def test_main_grad_in_other_modes(layer, how):
    torch.compiler.reset()
    op, plain, make = LAYERS[layer]
    inputs = make()
    weights, grad = with_main_grads(inputs), torch.randn_like(plain(**inputs))
    before = main_grads(weights)
    WRAPPERS[how](op)(**inputs | weights, fuse_wgrad_accumulation=True).backward(grad)
    assert all(weight.grad_added_to_main_grad for weight in weights.values())
    assert_accumulated(weights, before, plain, inputs, grad)


def test_main_grad_of_a_flat_fp32_parameter_under_autocast():
    """Megatron's GroupedMLP keeps all experts in one matrix, as (in, out), and views it."""
    inputs, grad = grouped_inputs(), normal(TOKENS, HIDDEN)
    flat = with_main_grads({name: inputs[name].mT.float().flatten(0, 1) for name in ("w1", "w2")})
    views = {name: p.view(inputs[name].mT.shape).mT for name, p in flat.items()}
    for parameter in flat.values():
        parameter.main_grad.zero_()
    with torch.autocast(DEVICE.type, HALF):
        out = ops.mlp(**inputs | views, fuse_wgrad_accumulation=True)
    out.backward(grad)
    exact, own = (evaluate(grouped, inputs, grad, dtype=t) for t in (torch.float64, None))
    for name, parameter in flat.items():
        got = parameter.main_grad.view(inputs[name].mT.shape).mT
        reference.assert_accurate(got, exact[name], own[name], name)


def copying_hooks(pack=torch.Tensor.detach):
    copy = partial(torch.clone, memory_format=torch.contiguous_format)
    return torch.autograd.graph.saved_tensors_hooks(lambda t: copy(pack(t)), lambda t: t)


@pytest.mark.parametrize("how", ["viewed outside compiled code", "viewed inside", "copied"])
def test_main_grad_of_a_transposed_square_parameter(how):
    torch.compiler.reset()
    inputs, grad = {"x": normal(TOKENS, HIDDEN)}, normal(TOKENS, HIDDEN)
    inputs["weight"] = normal(HIDDEN, HIDDEN)
    weights = with_main_grads(inputs)
    before, parameter = main_grads(weights), weights["weight"]
    layer = partial(ops.linear, inputs["x"], fuse_wgrad_accumulation=True)
    if how == "copied":
        out = under(copying_hooks(), layer, weight=parameter.T)
    elif how == "viewed inside":
        out = WRAPPERS["compiled"](lambda weight: layer(weight.T))(parameter)
    else:
        out = WRAPPERS["compiled"](layer)(parameter.T)
    out.backward(grad)
    assert parameter.grad_added_to_main_grad
    assert_accumulated(weights, before, lambda x, weight: x @ weight, inputs, grad)


def test_compiled_code_refuses_an_offloaded_parameter():
    torch.compiler.reset()
    inputs, layer = linear_inputs(), WRAPPERS["compiled"](ops.linear)
    with copying_hooks():
        out = layer(**inputs | with_main_grads(inputs), fuse_wgrad_accumulation=True)
    with pytest.raises(ValueError, match="weight has no main_grad in backward"):
        out.sum().backward()


def test_the_cast_of_a_parameter_with_gaps_is_saved_and_not_held():
    inputs, grad, saved = linear_inputs(), normal(TOKENS, 2 * INNER), []
    padded = torch.nn.functional.pad(inputs["weight"].float(), (0, 8))
    weights = with_main_grads({"weight": padded[:, :HIDDEN]})
    before = main_grads(weights)

    def pack(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    with torch.autocast(DEVICE.type, HALF), copying_hooks(pack):
        out = ops.linear(inputs["x"].clone(), **weights, fuse_wgrad_accumulation=True)
    assert saved and all(storage() is None for storage in saved)
    out.backward(grad)
    assert_accumulated(weights, before, cases.linear, inputs, grad)


def test_the_flags_of_megatrons_protocol():
    inputs, grad = mlp_inputs(), normal(TOKENS, HIDDEN)
    weights = with_main_grads(inputs)
    w1, w2 = weights.values()
    w1.main_grad = randn(*w1.shape, dtype=torch.float32).fill_(torch.nan)
    w1.overwrite_main_grad = w1.zero_out_wgrad = True
    del w2.grad_added_to_main_grad
    before, guard = main_grads(weights) | {"w1": 0}, Guard(w1.main_grad)
    cases.poison_free_memory()
    ops.mlp(**inputs | weights, fuse_wgrad_accumulation=True).backward(grad)
    assert not w1.grad.any() and w2.grad is None
    guard.assert_intact()
    assert_accumulated(weights, before, cases.mlp, inputs, grad)


def test_a_frozen_weight_needs_no_main_grad_and_no_rows_add_nothing():
    inputs = mlp_inputs(0, (2,)) | {"cu_seqlens_m": indices([0, 0, 0])}
    weights = with_main_grads({"w2": inputs["w2"]})
    before = main_grads(weights)
    ops.mlp(**inputs | weights, fuse_wgrad_accumulation=True).sum().backward()
    assert_same_bits(weights["w2"].main_grad, before["w2"])


@pytest.mark.sanitize
@pytest.mark.parametrize("recipe", recipes.RECIPES)
@pytest.mark.parametrize("layer", LAYERS)
def test_main_grad_and_sm_count_with_a_recipe(layer, recipe, launches):
    """It gains the gradient that fp32 weights with the same values would get."""
    op, _, make = LAYERS[layer]
    inputs, op = make(hidden=128, inner=128), partial(op, recipe=recipe, sm_count=6)
    weights, grad = with_main_grads(inputs), torch.randn_like(op(**inputs))
    before, wide = main_grads(weights), {name: inputs[name].float() for name in weights}
    op(**inputs | weights, fuse_wgrad_accumulation=True).backward(grad)
    assert {problem.sm_count for _, problem in launches} == {6}
    expected = evaluate(op, inputs | wide, grad, list(weights))
    for name, weight in weights.items():
        added = weight.main_grad - before[name]
        assert (added - expected[name]).norm() < 1e-3 * expected[name].norm()


@pytest.mark.sanitize
@pytest.mark.parametrize("recipe", recipes.RECIPES)
@pytest.mark.parametrize("bias", [False, True])
def test_sorted_rows_with_a_recipe(recipe, bias):
    inputs, grad = grouped_inputs(hidden=128, inner=128, bias=bias), normal(TOKENS, 128)
    outside = [0, 1, *range(TOKENS - 4, TOKENS)]
    inputs["x"][outside] = inputs["row_scale"][outside] = grad[outside] = torch.nan
    exact, expected = (
        evaluate(partial(grouped, mlp=recipes.mlp, recipe=r), inputs, grad, None, torch.float64)
        for r in (None, recipe)
    )
    cases.poison_free_memory()
    for name, value in evaluate(partial(ops.mlp, recipe=recipe), inputs, grad).items():
        rounding = torch.finfo(HALF).eps * expected[name].norm()
        bound = 0.6 * (exact[name] - expected[name]).norm() + rounding
        assert (value - expected[name]).norm() <= bound, name


@pytest.mark.parametrize("recipe", recipes.RECIPES)
def test_fp32_logits_with_a_recipe(recipe):
    inputs, grad = linear_inputs(bias=True), normal(TOKENS, 2 * INNER)
    exact = evaluate(partial(recipes.linear, recipe=recipe), inputs, grad, None, torch.float64)
    got = evaluate(partial(ops.linear, recipe=recipe, out_dtype=torch.float32), inputs, grad)
    assert got["out"].dtype is torch.float32 and not torch.equal(got["out"], got["out"].to(HALF))
    for name, value in got.items():
        assert (value - exact[name]).norm() < 2**-7 * exact[name].norm(), name


@pytest.mark.gpu
@pytest.mark.parametrize("layer", ["sorted", "moe"])
def test_a_cuda_graph_adds_to_main_grad_in_each_replay(layer):
    op, plain, make = LAYERS[layer]
    inputs, grad = make(), normal(TOKENS, HIDDEN)

    def step(weights):
        out = op(**inputs | weights, fuse_wgrad_accumulation=True)
        torch.autograd.grad(out, list(weights.values()), grad)

    step(with_main_grads(inputs))
    graph, weights = torch.cuda.CUDAGraph(), with_main_grads(inputs)
    before = main_grads(weights)
    with torch.cuda.graph(graph):
        step(weights)
    graph.replay()
    graph.replay()
    assert_accumulated(weights, before, plain, inputs, grad, times=2)


def test_bad_main_grads_are_refused_before_any_is_written():
    inputs = mlp_inputs()
    weights = with_main_grads(inputs)
    before, run = main_grads(weights), partial(ops.mlp, **inputs, fuse_wgrad_accumulation=True)
    with pytest.raises(TypeError, match="fuse_wgrad_accumulation is 1; expected a bool"):
        run(fuse_wgrad_accumulation=1)
    with pytest.raises(ValueError, match="w2 has no main_grad"):
        run(w2=inputs["w2"].clone().requires_grad_())
    with pytest.raises(ValueError, match="w2 is part of a parameter"):
        run(w2=weights["w2"][:8])
    weights["w1"].main_grad = weights["w1"].main_grad.flatten()
    with pytest.raises(ValueError, match=r"w1.main_grad has shape .*expected \(128, 96\)"):
        run(**weights).sum().backward()
    assert_same_bits(weights["w2"].main_grad, before["w2"])


def grouped_mm_inputs(a, b, **_):
    return {"a": normal(*a), "b": normal(*b), "offs": indices([8, 8, 40])}


CALLS = {name: (op, make) for name, (op, _, make) in LAYERS.items()} | {
    "grouped rows": (ops.grouped_mm, partial(grouped_mm_inputs, (48, 64), (3, 64, 32))),
    "grouped depth": (ops.grouped_mm, partial(grouped_mm_inputs, (32, 48), (48, 64))),
    "grouped columns": (ops.grouped_mm, partial(grouped_mm_inputs, (3, 32, 64), (64, 48))),
}


@pytest.mark.parametrize("name", CALLS)
def test_sm_count_holds_in_backward(name, launches):
    op, make = CALLS[name]
    inputs = make()
    grad = torch.randn_like(op(**inputs))
    expected = evaluate(op, inputs, grad)
    launches.clear()
    got = evaluate(partial(op, sm_count=6), inputs, grad)
    assert len(launches) >= 3 and {problem.sm_count for _, problem in launches} == {6}
    torch.testing.assert_close(got, expected, rtol=5e-2, atol=5e-2)
    for bad, error in ((0, ValueError), (True, TypeError), (6.0, TypeError)):
        with pytest.raises(error, match="sm_count is"):
            op(**inputs, sm_count=bad)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_fp32_logits(activation, backend):
    inputs = linear_inputs(bias=True) | {"activation": activation}
    grad = normal(TOKENS, INNER if activation else 2 * INNER)
    exact, own = (evaluate(cases.linear, inputs, grad, dtype=t) for t in (torch.float64, None))
    got = evaluate(partial(ops.linear, out_dtype=torch.float32), inputs, grad)
    out = got.pop("out")
    assert out.dtype is torch.float32
    bound = 1e-3 if activation else 1e-4
    torch.testing.assert_close(out.double(), exact.pop("out"), rtol=bound, atol=bound)
    cases.assert_results_accurate(got, exact, own)


def test_out_dtype_compiled_and_refused():
    torch.compiler.reset()
    inputs, grad = linear_inputs(), normal(TOKENS, 2 * INNER)
    op = partial(ops.linear, out_dtype=torch.float32)
    got = evaluate(torch.compile(op, fullgraph=True, backend="aot_eager"), inputs, grad)
    for name, value in evaluate(op, inputs, grad).items():
        assert_same_bits(got[name], value, name)
    for bad in (torch.int32, "float32"):
        with pytest.raises(TypeError, match="out_dtype is"):
            ops.linear(**inputs, out_dtype=bad)
