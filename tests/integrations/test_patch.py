"""`patch`, on small models and on pretrained ones, against their own code."""

import copy
import enum
import gc
import pickle
import re
import warnings
import weakref
from functools import partial
from importlib import import_module

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import hybrid
from hybrid.integrations.transformers import patch
from tests import recipes, reference
from tests.helpers import DEVICE, GPU, HALF
from tests.ops.layers.cases import EXPERTS, HIDDEN, INNER, TOP_K

from .test_experts_registry import MIXTRAL, REGISTRY, Config
from .test_experts_registry import build as build_experts
from .test_transformers import MODELS, build, results, tokens  # noqa: F401

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(120, method="thread")  # the first import of a model is slow

LLAMA4 = {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER}
# The settings of each family, and how many modules of a layer move.
FAMILIES = {
    "llama": ({"mlp_bias": True}, 1),
    "gemma2": ({}, 1),
    "phi3": ({}, 1),
    "gpt2": ({"n_inner": INNER}, 1),
    "gpt_neox": ({}, 1),
    "qwen2_moe": (MODELS["qwen3_moe"] | {"shared_expert_intermediate_size": INNER}, 2),
    "gpt_oss": ({}, 1),
    "llama4_text": (LLAMA4, 2),
}


@pytest.fixture(autouse=True)
def _no_silent_fallback():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(its own code|reaches nothing)")
        yield


def fused_calls(launches):
    """How many GEMMs with an activation were launched since the last time."""
    count = sum(problem.epilogue.value == "act" for _, problem in launches)
    launches.clear()
    return count


def seeded(function, *args):
    """With the same dropout every time."""
    torch.manual_seed(1)
    with hybrid.use_backend("torch"):
        return function(*args)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, tokens, launches):  # noqa: F811
    settings, count = FAMILIES[family]
    model = build(family, "eager", **settings).train()
    expected = seeded(results, copy.deepcopy(model), tokens)
    before = dict(model.named_parameters())
    report = patch(model)
    assert len(report.moved) == 2 * count and not report.left
    assert list(before) == list(dict(model.named_parameters()))
    assert all(before[name] is p for name, p in model.named_parameters())
    torch.testing.assert_close(seeded(results, model, tokens), expected, rtol=1e-4, atol=2e-5)
    assert fused_calls(launches) == len(report.moved)


def test_in_16_bits_on_the_default_backend(tokens, launches):  # noqa: F811
    model = build("llama", "eager", HALF)
    exact, own = (
        results(copy.deepcopy(model).to(dtype), tokens) for dtype in (torch.float32, HALF)
    )
    patch(model)
    got = results(model, tokens)
    assert {backend == "torch" for backend, _ in launches} == {not GPU}
    for key in (key for key, value in got.items() if value.ndim > 1):
        reference.assert_accurate(*(found[key].flatten() for found in (got, exact, own)), key)


def test_gate_and_up_are_read_in_place(launches):
    patch(module := MLP())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        module.eval()(rows())
    assert {p.data_ptr() for p in module.parameters()} <= {t.data_ptr() for t in saved}
    assert launches[0][1].layouts.b_up is not None


# An activation that the reference knows, and halves that are whole blocks, as its one matrix's are.
PLAIN = {"activation_function": "gelu_pytorch_tanh", "inner": 128}
PLAIN["shared_expert_intermediate_size"] = 128


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("llama", "fp8"), ("qwen2_moe", "fp8"), ("gpt2", "mxfp8"), ("gpt_oss", "fp8_16bit_wgrad")],
)
def test_a_recipe(family, recipe, tokens, monkeypatch):  # noqa: F811
    """Against the same model with the recipe's layers in plain PyTorch."""
    monkeypatch.setattr("hybrid.integrations.transformers._patch.SMALLEST_LINEAR", 64)
    model = build(family, "eager", HALF, **FAMILIES[family][0] | PLAIN).eval()
    report, calls = patch(model, recipe), []
    assert all(how.endswith(f"recipe={recipe!r}") for how in report.moved.values())
    assert report.left["lm_head"] == "it is the LM head"
    assert not [name for name in report.moved if re.search(r"router|gate$", name)]

    def checked(name, op):
        def run(x, *routing, **plan):
            calls.append(f"ops.{name}, recipe={plan['recipe']!r}")
            out = op(x, *routing, **plan)
            wide = {key: widened(value) for key, value in plan.items()}
            model = partial(getattr(recipes, name), widened(x).flatten(0, -2), *routing)
            exact, expected = model(**wide | {"recipe": None}), model(**wide)
            assert (out.flatten(0, -2) - expected).norm() < 0.6 * (exact - expected).norm()
            return out

        return run

    for name in ("linear", "mlp", "moe"):
        monkeypatch.setattr(hybrid.ops, name, checked(name, getattr(hybrid.ops, name)))
    got = results(model, tokens)
    assert sorted(calls) == sorted(report.moved.values())
    assert all(value.isfinite().all() and value.any() for value in got.values())


def widened(value):
    if isinstance(value, tuple):
        value = torch.cat(value)
    return value.detach().double() if torch.is_tensor(value) else value


def test_a_recipe_that_does_not_fit_leaves_the_module_and_a_wrong_one_the_model():
    odd = nn.Sequential(nn.Linear(HIDDEN, 40), nn.GELU(), nn.Linear(40, HIDDEN))
    model = nn.ModuleDict({"plain": MLP(), "odd": type("OddMLP", (nn.Sequential,), {})(*odd)})
    with pytest.raises(ValueError, match="recipe is 'fp4'"):
        patch(model, "fp4")
    assert type(model.plain) is MLP
    report = patch(model, "mxfp8")
    assert list(report.moved) == ["plain"] and "a weight has 40 values" in report.left["odd"]


def module_of(path, *args, **settings):
    family, name = path.split(".")
    kind = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), name)
    module = kind(Config(**settings), *args)
    for parameter in module.parameters():
        parameter.detach().normal_(std=0.1)
    return module


def assert_same_step(module, unpatched, *inputs):
    found = []
    for function in (module, unpatched):
        out = seeded(function, *inputs)
        leaves = [t for t in (*inputs, *function.parameters()) if t.requires_grad]
        found.append([out, *seeded(torch.autograd.grad, out.sin().sum(), leaves)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("path", "args", "settings"),
    [
        ("step3p7.Step3p7Experts", [0.5], {}),
        ("longcat_flash.LongcatFlashExperts", [], {"n_routed_experts": 3, "zero_expert_num": 2}),
        ("dbrx.DbrxExperts", [], {"ffn_act_fn": {"name": "silu"}}),
        ("aria.AriaExperts", [], {"moe_topk": TOP_K}),
    ],
)
def test_experts_outside_the_registry(path, args, settings, launches):
    if any(name.endswith(path[path.index(".") :]) for name in REGISTRY):
        pytest.skip("this transformers has it in the registry")
    experts = module_of(path, *args, **settings)
    unpatched, logits = copy.deepcopy(experts), torch.randn(9, EXPERTS, requires_grad=True)
    assert list(patch(experts).moved.values()) == ["ops.moe"]
    weights, ids = logits.detach().topk(TOP_K)
    routing = [logits] if "Aria" in path else [ids, weights.requires_grad_()]
    assert_same_step(experts, unpatched, torch.randn(9, HIDDEN, requires_grad=True), *routing)
    assert fused_calls(launches) == 1


class MLP(nn.Module):
    def __init__(self, body=None):
        super().__init__()
        self.up, self.gate = nn.Linear(HIDDEN, INNER), nn.Linear(HIDDEN, INNER)
        self.down, self.act, self.drop = nn.Linear(INNER, HIDDEN), nn.SiLU(), nn.Dropout(0.5)
        self.body = body

    def hidden(self, x):
        return self.up(x) * self.act(self.gate(x))

    def forward(self, x):
        return self.body(self, x) if self.body else self.drop(self.down(self.hidden(x)))


def rows():
    return torch.randn(2, 5, HIDDEN, requires_grad=True)


@pytest.mark.parametrize(
    "make",
    [
        MLP,
        lambda: MLP(lambda m, x: m.down(m.hidden(x).clamp(-0.1, 0.1))),
        lambda: MLP(lambda m, x: m.down(m.drop(m.hidden(x)))).eval(),
        lambda: nn.Sequential(nn.Linear(HIDDEN, 192), nn.GELU(), nn.Linear(192, 192)),
    ],
)
def test_any_module_that_computes_an_mlp(make, launches):
    unpatched = make()
    patch(module := copy.deepcopy(unpatched))
    assert_same_step(module, unpatched, rows())
    assert fused_calls(launches) == 1


def test_the_gate_is_found_whichever_projection_runs_first(launches):
    patch(module := MLP())
    module(x=rows())
    assert launches[0][1].activation.name == "swiglu"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ParametrizedLinear(nn.Linear):
    """Named as `parametrize` names its classes."""

    def forward(self, x):
        return 2 * super().forward(x)


def with_lora(module):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["up"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, module)


EXTRAS = {
    "gate has hooks": lambda m: m.gate.register_forward_hook(lambda _, args, y: 2 * y),
    "down has hooks": lambda m: m.down.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "act has hooks": lambda m: m.act.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "forward of act was replaced": lambda m: setattr(m.act, "forward", torch.tanh),
    "up is a .*Doubled": lambda m: setattr(m.up, "__class__", Doubled),
    "up is a peft": with_lora,
    "up is a .*ParametrizedLinear": lambda m: setattr(m.up, "__class__", ParametrizedLinear),
    "PReLU.weight is a Parameter": lambda m: setattr(m, "act", nn.PReLU()),
    "random": lambda m: setattr(m, "body", lambda m, x: m.down(m.drop(m.hidden(x)))),
    "calls add": lambda m: setattr(m, "body", lambda m, x: x + m.down(m.hidden(x))),
    "calls mul": lambda m: setattr(m, "body", lambda m, x: m.down(m.hidden(x * 2))),
    "has a bias": lambda m: setattr(m.up, "bias", None),
}


@pytest.mark.parametrize("reason", EXTRAS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_what_goes_beyond_the_mlp_is_kept(reason, when, launches):
    model = nn.ModuleDict({"plain": MLP(), "extra": MLP()})
    unpatched = copy.deepcopy(model.extra)
    seeded(EXTRAS[reason], unpatched)
    if when == "before":
        seeded(EXTRAS[reason], model.extra)
        report = patch(model)
        assert list(report.moved) == ["plain"] and re.search(f"extra .*{reason}", str(report))
        assert_same_step(model.extra, unpatched, rows())
    else:
        patch(model)
        seeded(EXTRAS[reason], model.extra)
        with pytest.warns(UserWarning, match=f"runs its own code.*{reason}"):
            assert_same_step(model.extra, unpatched, rows())
    assert not launches


Mode = enum.Enum("Mode", ["PLAIN", "DOUBLED"])


class Varied(MLP):
    """Each method may serve as its forward."""

    def __init__(self):
        super().__init__()
        self.mode, self.scale, self.closure = Mode.DOUBLED, 2.0, lambda h: h * self.scale
        self.gain = nn.Parameter(torch.ones(()))
        parametrize.register_parametrization(self, "gain", nn.Tanh())

    def compares_an_object(self, x):
        return self.down(self.hidden(x) * (2 if self.mode == Mode.DOUBLED else 1))

    def asks_a_helper(self, x):
        return self.down(self.hidden(x) * scale_of(self))

    def calls_a_closure(self, x):
        return self.down(self.closure(self.hidden(x)))

    def reads_a_parametrization(self, x):
        return self.down(self.hidden(x) * getattr(self, "gain", 1))

    def inspects_a_projection(self, x):
        return self.down(self.hidden(x) * (2 if hasattr(self.up, "bias") else 1))

    def keeps_its_activation(self, x):
        self.kept = self.hidden(x)
        return self.down(self.kept)

    def freezes_its_gate(self, x):
        with torch.no_grad():
            gate = self.gate(x)
        return self.down(self.act(gate) * self.up(x))

    def disables_autocast(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.down(self.hidden(x))

    def scales_by_width(self, x):
        return self.down(self.hidden(x) / x.shape[-1])

    def flattens(self, x):
        return self.down(self.hidden(x).flatten(0, -2))

    def clamps_in_fp16(self, x):
        hidden = self.hidden(x)
        return self.down(hidden.clamp(-1, 1) if hidden.dtype == torch.float16 else hidden)

    def hooks_its_output(self, x):
        if (out := self.down(self.hidden(x))).requires_grad:
            out.register_hook(torch.neg)
        return out

    def checks_a_class_and_casts(self, x):
        hidden = self.hidden(x) * (self.scale if isinstance(self.up, nn.Linear) else 1)
        return self.down(hidden.to(self.down.weight.dtype))


def scale_of(module):
    return getattr(module, "scale", 1.0)


def varied(forward):
    return type("VariedMLP", (Varied,), {"forward": forward})()


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (Varied.compares_an_object, "mode is a Mode"),
        (Varied.asks_a_helper, "scale is read from outside"),
        (Varied.calls_a_closure, "closure is a function that captures"),
        (Varied.reads_a_parametrization, "gain is a parametrization"),
        (Varied.inspects_a_projection, "Linear.bias is read"),
        (Varied.keeps_its_activation, "sets VariedMLP.kept"),
        (Varied.freezes_its_gate, "gate under its own no_grad"),
        (Varied.disables_autocast, "autocast"),
        (Varied.scales_by_width, "shape"),
        (Varied.flattens, "shape"),
        (Varied.clamps_in_fp16, "depends on its dtype"),
        (Varied.hooks_its_output, "requires_grad"),
        (lambda self, x, residual: x, r"takes \(x, residual\)"),
    ],
)
def test_code_that_a_trace_would_get_wrong_is_left(forward, reason):
    with pytest.raises(ValueError, match=f"VariedMLP .* its own code .*{reason}"):
        patch(varied(forward))


def test_code_may_ask_for_a_projections_class_and_dtype(launches):
    module = varied(Varied.checks_a_class_and_casts)
    exact, x = copy.deepcopy(module).double(), rows()
    patch(module)
    torch.testing.assert_close(seeded(module, x), exact(x.double()).float())
    assert fused_calls(launches) == 1


def test_a_config_field_that_cannot_be_read_matters_only_if_it_is():
    class Uneven:
        @property
        def scale(self):
            raise RuntimeError("it differs between layers")

    model = nn.ModuleDict()
    model["other"] = varied(lambda m, x: m.down(m.hidden(x) * m.scale * m.config.alpha))
    model["reads"] = varied(lambda m, x: m.down(m.hidden(x) * m.config.scale))
    model.other.config = model.reads.config = Uneven()
    Uneven.alpha = 0.5
    report = patch(model)
    assert list(report.moved) == ["other"] and "config.scale" in report.left["reads"]


def test_a_recipe_reaches_no_router_no_head_and_no_layer_that_is_never_called(launches):
    class Model(nn.ModuleDict):
        def get_output_embeddings(self):
            return self.embed_out

    model = Model({"mlp": MLP(), "router": MLP(), "attention": nn.MultiheadAttention(128, 2)})
    model["embed_out"] = nn.ModuleDict({"base_layer": nn.Linear(128, 128)})
    exact, x = copy.deepcopy(model.router).double().eval(), rows()
    assert list(patch(model).moved) == ["mlp", "router"]
    report = patch(model, "fp8")
    assert list(report.moved) == ["mlp"] and report.left["router"] == "it is a router"
    torch.testing.assert_close(model.router.eval()(x), exact(x.double()).float())
    assert not launches


@pytest.mark.parametrize("when", ["before", "after"])
def test_its_own_hooks_and_parametrizations_still_apply(when, launches):
    unpatched = MLP()
    module = copy.deepcopy(unpatched)
    if when == "after":
        patch(module)
    for m in (module, unpatched):
        m.register_forward_hook(lambda _, args, y: y + args[0])
        parametrize.register_parametrization(m.down, "weight", nn.Tanh())
    patch(module)
    assert_same_step(module, unpatched, rows())
    assert fused_calls(launches) == 1


def test_parametrized_experts_can_be_patched_and_then_released(launches):
    experts = build_experts(MIXTRAL)
    experts.config._experts_implementation = "eager"
    parametrize.register_parametrization(experts, "down_proj", nn.Tanh())
    patch(experts)
    parametrize.remove_parametrizations(experts, "down_proj")
    experts(torch.randn(9, HIDDEN), *torch.randn(9, EXPERTS).topk(TOP_K)[::-1])
    assert fused_calls(launches) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_has_its_own_weights(duplicate, launches):
    patch(module := MLP())
    other, x = duplicate(module), rows()
    expected = seeded(module, x)
    module.down.weight.detach().zero_()
    assert torch.equal(seeded(other, x), expected) and fused_calls(launches) == 2


def test_a_patched_module_is_freed_at_once():
    patch(module := MLP())
    module(rows())
    gc.disable()
    try:
        weight = weakref.ref(module.up.weight)
        del module
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("gemma2", None), ("gpt2", None), ("llama4_text", None), ("llama", "fp8")],
)
def test_patched_modules_compile_whole(family, recipe, launches):
    torch.compiler.reset()
    model = build(family, "eager", HALF, **FAMILIES[family][0]).eval()
    module = model.get_submodule(next(iter(patch(model, recipe).moved)))
    x = rows().detach().to(DEVICE, HALF)
    got = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")(x)
    assert fused_calls(launches) == FAMILIES[family][1]
    torch.testing.assert_close(got, module(x), rtol=0, atol=0)


def test_nothing_to_move_is_an_error():
    with pytest.raises(ValueError, match=r"no experts or MLP.*a module of its own"):
        patch(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    with pytest.raises(ValueError, match=r"(?s)no experts or MLP.*float64"):
        patch(MLP().double())
    with pytest.raises(TypeError, match="model has type str"):
        patch("gpt2")


def test_an_experts_implementation_that_reaches_nothing_warns():
    with pytest.warns(UserWarning, match="reaches nothing in Llama4ForCausalLM.*patch") as caught:
        model = build("llama4_text", **LLAMA4)
    assert sum("reaches nothing" in str(warning.message) for warning in caught) == 1
    with pytest.warns(UserWarning, match="reaches nothing"):
        model.set_experts_implementation("hybrid")
    build("mixtral").set_experts_implementation("hybrid")


@pytest.mark.network
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_pretrained_models_give_their_own_logits_and_gradients(name, launches):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("Most of a model's time goes into products.", return_tensors="pt").input_ids
    expected = results(model, ids.to(DEVICE))
    model.zero_grad()
    assert len(patch(model).moved) == model.config.num_hidden_layers
    got = results(model, ids.to(DEVICE))
    assert fused_calls(launches) == model.config.num_hidden_layers
    for key, value in expected.items():
        assert (got[key] - value).norm() <= 1e-3 * value.norm(), key
