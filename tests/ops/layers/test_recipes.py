"""Training in FP8: each layer against the recipe in plain PyTorch, and the guarantees."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hybrid
from hybrid import _backends, ops
from tests import recipes, reference
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits, cumulative

from .cases import evaluate, mlp_inputs, moe_inputs, normal, poison_free_memory
from .test_pairs import apart, paired

each_recipe = pytest.mark.parametrize("recipe", recipes.RECIPES)
SIZES = {"hidden": 160, "inner": 128}
MOE = {"experts": 3, "top_k": 2, **SIZES}


def distance(x, y):
    """For each matrix of a batch."""
    difference = (x.double() - y).flatten(1) if x.ndim == 3 else (x.double() - y).flatten()
    return difference.norm(dim=-1)


def check(name, inputs, recipe, trained=None, size=1.0, clean=None, **options):
    """Each result must be much nearer to the recipe's than that is to the unquantized one.

    It cannot be equal: rounding an intermediate to 16 bits moves some of its FP8 codes by one.
    """
    op, model = (partial(getattr(module, name), **options) for module in (ops, recipes))
    clean = clean or inputs
    wide = {key: t.double() if t.is_floating_point() else t for key, t in clean.items()}
    grad = (torch.randn_like(model(**wide, recipe=None)) * size).to(
        next(iter(inputs.values())).dtype
    )
    exact, expected = (
        evaluate(partial(model, recipe=each), clean, grad, trained, torch.float64)
        for each in (None, recipe)
    )
    poison_free_memory()
    got = evaluate(partial(op, recipe=recipe), inputs, grad, trained)
    for key, value in got.items():
        assert key == "out" or value.dtype == inputs[key].dtype
        rounding = torch.finfo(HALF).eps * distance(torch.zeros_like(value), expected[key])
        bound = 0.6 * distance(exact[key], expected[key]) + rounding
        assert (distance(value, expected[key]) <= bound).all(), key
    return got


def assert_on_tensor_cores(launches, backend, recipe, count):
    """Every GEMM ran on `backend`, and on Hopper none was dequantized first."""
    assert [name for name, _ in launches] == [backend] * count
    if backend == "cute_sm90" and recipe == "fp8":
        assert all(problem.a_format for _, problem in launches)


@each_recipe
@pytest.mark.parametrize("tokens", [1, 127, 129])
def test_linear_is_exact_on_its_quantized_operands(backend, launches, recipe, tokens):
    inputs = {"x": normal(tokens, 160), "weight": normal(96, 160, scale=0.1), "bias": normal(96)}
    grad, model = normal(tokens, 96), partial(recipes.linear, recipe=recipe)
    exact = evaluate(model, inputs, grad, dtype=torch.float64)
    own = evaluate(model, {name: t.float() for name, t in inputs.items()}, grad)
    poison_free_memory()
    for name, got in evaluate(partial(ops.linear, recipe=recipe), inputs, grad).items():
        reference.assert_accurate(got, exact[name], own[name].bfloat16(), name)
    assert_on_tensor_cores(launches, backend, recipe, 3)


@each_recipe
def test_mlp(backend, launches, recipe):
    inputs = mlp_inputs(129, **SIZES) | {"row_scale": normal(129, dtype=torch.float32)}
    check("mlp", inputs, recipe)
    assert_on_tensor_cores(launches, backend, recipe, 6)


@each_recipe
@pytest.mark.sanitize
def test_moe_with_small_and_empty_experts_among_nans(backend, launches, recipe):
    if not GPU and backend == "triton" and recipe != "fp8":
        pytest.skip("the interpreter is slow")
    inputs = moe_inputs(140, **MOE)
    ids = torch.tensor([[0, 2]] * 44 + [[2, -1]] * 85 + [[-1, 3]] * 11, device=DEVICE)
    clean = inputs | {"topk_ids": ids}
    x = inputs["x"].masked_fill(ids[:, :1] < 0, math.nan)
    got = check("moe", clean | {"x": x}, recipe, clean=clean)
    assert not got["w1"][1].any() and not got["w2"][1].any()
    assert_on_tensor_cores(launches, backend, recipe, 6)


@pytest.mark.parametrize(
    ("activation", "gate_interleave", "inner", "bias"),
    [
        ("swiglu", None, 96, False),
        ("swiglu_oai", 1, 96, True),
        ("geglu", 32, 128, True),
        ("gelu", None, 128, False),
    ],
)
def test_gate_layouts_and_biases(activation, gate_interleave, inner, bias):
    layout = {"gated": activation != "gelu", "transposed": gate_interleave == 1}
    inputs = moe_inputs(70, **MOE | {"inner": inner}, bias=bias, **layout)
    check("moe", inputs, "fp8", activation=activation, gate_interleave=gate_interleave)


@pytest.mark.parametrize("tokens", [1, 127])
def test_128_experts(tokens):
    check("moe", moe_inputs(tokens, 128, 2, hidden=32, inner=128 if GPU else 16), "fp8")


@pytest.mark.parametrize("recipe", ["fp8", "mxfp8"])
def test_tiny_gradients(backend, recipe):
    if not GPU and backend == "triton":
        pytest.skip("the interpreter gets bf16 wrong")
    inputs = moe_inputs(**MOE, dtype=torch.bfloat16, router_dtype=torch.float32)
    assert check("moe", inputs, recipe, size=1e-20)["w1"].abs().max() > 1e-21


@pytest.mark.parametrize("trained", [["x"], ["w1"], ["w2"], ["topk_weights"]], ids=str)
def test_one_gradient_alone(trained):
    check("moe", moe_inputs(**MOE), "fp8", trained)


def test_no_tokens(backend):
    got = evaluate(partial(ops.moe, recipe="fp8"), moe_inputs(0, **MOE), normal(0, 160))
    assert got["x"].shape == (0, 160) and not got["w1"].any() and not got["w2"].any()


@each_recipe
def test_grouped_mm(backend, launches, recipe):
    inputs = {"a": normal(190, 160), "b": normal(3, 160, 96, scale=0.1), "bias": normal(3, 96)}
    clean = inputs | {"offs": cumulative([44, 0, 129])[1:]}
    poisoned = torch.cat([inputs["a"][:173], inputs["a"][173:] * math.nan])
    check("grouped_mm", clean | {"a": poisoned}, recipe, clean=clean)
    assert_on_tensor_cores(launches, backend, recipe, 3)


def test_the_other_forms_of_grouped_mm():
    a, b, offs = normal(2, 40, 64), normal(2, 64, 32), cumulative([40, 40])[1:]
    rows = ops.grouped_mm(a.flatten(0, 1), b, offs=offs, recipe="fp8")
    assert_same_bits(ops.grouped_mm(a, b, recipe="fp8"), rows.view(2, 40, 32))
    assert_same_bits(ops.grouped_mm(b.mT, a.flatten(0, 1).T, offs=offs, recipe="fp8"), rows.T)
    with pytest.raises(ValueError, match="recipe is given; expected a or b to have 3 dimensions"):
        ops.grouped_mm(a[0], b[0], offs=offs, recipe="fp8")


@pytest.mark.parametrize("inner", [128, 96])
def test_a_pair_of_weights(inner):
    """Each half is quantized on its own, which a whole number of blocks hides."""
    inputs = mlp_inputs(hidden=160, inner=inner)
    grad, recipe = normal(*inputs["x"].shape), "fp8" if inner == 128 else "mxfp8"
    expected = evaluate(partial(ops.mlp, recipe=recipe), inputs, grad)
    got = evaluate(partial(paired, ops.mlp, recipe=recipe), apart(inputs), grad)
    got["w1"] = torch.cat([got.pop("gate"), got.pop("up")])
    for name, value in got.items():
        assert distance(value, expected[name]) <= 2**-7 * expected[name].double().norm(), name


@pytest.mark.parametrize("trained", [["up"], ["gate"], ["gate", "up"]])
def test_the_halves_of_a_pair_share_one_transposed_x(monkeypatch, trained):
    inputs = moe_inputs(**MOE)
    grad = torch.randn_like(inputs["x"])
    whole = evaluate(partial(ops.moe, recipe="fp8"), inputs, grad, ["w1"])["w1"]
    expected = dict(zip(("gate", "up"), whole.chunk(2, 1), strict=True))
    light, sources = _backends.adapter("triton" if GPU else "torch"), []

    def quantize_transposed(x, *rest, real=light.quantize_transposed):
        sources.append(x.data_ptr())
        real(x, *rest)

    monkeypatch.setattr(light, "quantize_transposed", quantize_transposed)
    got = evaluate(partial(paired, ops.moe, recipe="fp8"), apart(inputs), grad, trained)
    assert sources.count(inputs["x"].data_ptr()) == 1
    for name in trained:
        torch.testing.assert_close(got[name], expected[name])


def test_fp32_weights_are_quantized_as_they_are():
    inputs = mlp_inputs(**SIZES, dtype=torch.float32)
    got = check("mlp", inputs | {"x": inputs["x"].to(HALF)}, "fp8")
    inputs["w1"].requires_grad_()
    with torch.autocast(DEVICE.type, HALF):
        assert_same_bits(ops.mlp(**inputs, recipe="fp8").detach(), got["out"])


def step(function, inputs):
    return tuple(evaluate(function, inputs, inputs["x"].flip(0)).values())


def test_compiled_and_checkpointed_calls_give_the_same_bits():
    layer, inputs = partial(ops.moe, recipe="fp8"), moe_inputs(**MOE)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    expected = step(layer, inputs)
    for function in (layer, compiled, partial(checkpoint, layer, use_reentrant=False)):
        assert_same_bits(step(function, inputs), expected)
    fewer = inputs | {name: inputs[name][:33] for name in ("x", "topk_ids", "topk_weights")}
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(step(compiled, fewer), step(layer, fewer))


@pytest.mark.gpu
@each_recipe
def test_a_graph_of_both_passes_follows_new_routing_and_weights(recipe):
    layer, inputs, graph = partial(ops.moe, recipe=recipe), moe_inputs(140, **MOE), None
    with hybrid.cache_quantized_weights():
        step(layer, inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = step(layer, inputs)
    for skipped in (-1, 1):
        for name, fresh in moe_inputs(140, **MOE).items():
            inputs[name].copy_(fresh)
        inputs["topk_ids"].masked_fill_(inputs["topk_ids"] == skipped, -1)
        graph.replay()
        assert_same_bits(captured, step(layer, inputs))


@pytest.fixture
def copies(monkeypatch):
    """A weak reference to each quantized copy of a 3-D weight."""
    light, copies = _backends.adapter("triton" if GPU else "torch"), []

    def quantize(x, format, round_up, data, *rest, real=light.quantize, **more):
        copies.extend([weakref.ref(data)] * (x.ndim == 3))
        real(x, format, round_up, data, *rest, **more)

    monkeypatch.setattr(light, "quantize", quantize)
    return copies


def test_a_fused_optimizer_ends_the_caching():
    x, weight = normal(8, 32), normal(32, 32).float().requires_grad_()
    with hybrid.cache_quantized_weights():
        ops.linear(x, weight, recipe="fp8").sum().backward()
        torch.optim.SGD([weight], lr=0.1, fused=True).step()
        got = ops.linear(x, weight, recipe="fp8").detach()
    assert_same_bits(got, ops.linear(x, weight, recipe="fp8").detach())


def test_an_operator_caches_only_parameters(copies):
    """Compiled code fills one buffer with each layer's cast weight, unseen by its version."""
    layer, inputs = partial(ops.moe, recipe="fp8"), moe_inputs(**MOE)
    inputs["w1"].requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with hybrid.cache_quantized_weights(), torch.no_grad():
        compiled(**inputs)
        inputs["w2"].data.mul_(2)
        got = compiled(**inputs)
    assert len(copies) == 3
    assert_same_bits(got, torch.no_grad()(layer)(**inputs))


@pytest.mark.parametrize(("n", "k"), [(0, 32), (32, 0)])
@hybrid.use_backend("triton")
def test_an_empty_weight(n, k):
    inputs = {"x": normal(5, k), "weight": normal(n, k)}
    got = evaluate(partial(ops.linear, recipe="fp8"), inputs, normal(5, n))
    assert got["x"].shape == (5, k) and not got["x"].any() and not got["out"].any()


def test_cached_weights(copies):
    layer, inputs = partial(ops.moe, recipe="fp8"), moe_inputs(**MOE)
    with hybrid.cache_quantized_weights():
        first = step(layer, inputs)
        with hybrid.cache_quantized_weights():
            assert_same_bits(step(partial(checkpoint, layer, use_reentrant=False), inputs), first)
        assert len(copies) == 4 and all(copy() is not None for copy in copies)
        inputs["w2"].mul_(2)
        changed = step(layer, inputs)
        assert len(copies) == 6
    gc.collect()
    assert all(copy() is None for copy in copies)
    assert_same_bits(step(layer, inputs), changed)
    assert len(copies) == 10 and all(copy() is None for copy in copies)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"recipe": "fp4"}, ValueError, "recipe is 'fp4'; expected None, or one of 'fp8', "),
        ({"recipe": ["fp8"]}, ValueError, r"recipe is \['fp8'\]"),
        ({"activation_format": "mxfp8"}, ValueError, "activation_format is 'mxfp8'; expected None"),
        ({"quantized": "w2"}, TypeError, "w2 is quantized; expected a plain tensor, since recipe"),
        ({"recipe": "mxfp8", "inner": 40}, ValueError, "w1 has 80 values .* a multiple of 32"),
    ],
)
def test_errors(changes, error, message):
    options = {"recipe": "fp8"} | changes
    inputs = mlp_inputs(inner=options.pop("inner", 64))
    if name := options.pop("quantized", None):
        inputs[name] = ops.quantize(inputs[name], "fp8_128x128")
    with pytest.raises(error, match=message):
        ops.mlp(**inputs, **options)
