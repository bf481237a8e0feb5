"""Every experts class in transformers' registry, and other gates, against their eager code."""

import inspect
import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import hybrid
from tests.ops.layers.cases import EXPERTS, HIDDEN, INNER, moe_inputs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(120, method="thread")  # the first import of a model is slow
ACT2FN = import_module("transformers.activations").ACT2FN

REGISTRY = [
    f"{file.parent.name}.{file.stem}.{name}"
    for file in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", file.read_text(), re.M)
]
MIXTRAL = "mixtral.modeling_mixtral.MixtralExperts"


class Config(SimpleNamespace):
    """Answers to every model's name for each size."""

    def __getattr__(self, name):
        if name == "swiglu_limits":  # one for each layer
            return [1.5]
        sizes = {"latent": None, "intermediate": INNER, "ffn": INNER, "experts": EXPERTS}
        sizes |= {"limit": 1.5, "alpha": 1.3, "_act": "silu", "hidden_size": HIDDEN}
        sizes |= {"softcap": 2.0, "_eps": 1e-3}
        for word, value in sizes.items():
            if word in name:
                return value
        raise AttributeError(name)


def build(path, **settings):
    hybrid.integrations.transformers.register()
    module, _, name = path.rpartition(".")
    kind = getattr(import_module(f"transformers.models.{module}"), name)
    further = {"intermediate_size": INNER, "layer_idx": 0}
    more = {key: further[key] for key in inspect.signature(kind).parameters if key in further}
    experts = kind(Config(_experts_implementation="hybrid", **settings), **more)
    for parameter in experts.parameters():
        parameter.detach().normal_(std=0.1)
    return experts


def arguments():
    """Large enough to reach every clamp."""
    inputs = moe_inputs(16, dtype=torch.float32, router_dtype=torch.float32)
    x, ids, weights = (inputs[name].cpu() for name in ("x", "topk_ids", "topk_weights"))
    return (5 * x).requires_grad_(), ids, weights.requires_grad_()


def assert_matches_eager(experts, launches, run=None):
    x, ids, weights = arguments()
    results, grad = [], torch.randn_like(x)
    launches.clear()
    for experts.config._experts_implementation in ("eager", "hybrid"):
        with hybrid.use_backend("torch"):
            out = (run if results and run is not None else experts)(x, ids, weights)
            results.append(
                [out, *torch.autograd.grad(out, [x, weights, *experts.parameters()], grad)]
            )
    assert len(launches) >= 6
    for expected, got in zip(*results, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=5e-6 * expected.abs().max().item())


def test_the_walk_finds_the_registry():
    assert len(REGISTRY) >= 55 and MIXTRAL in REGISTRY


@pytest.mark.parametrize("path", REGISTRY, ids=lambda path: path.rpartition(".")[2])
def test_outputs_and_gradients(path, launches):
    assert_matches_eager(build(path), launches)


@pytest.mark.parametrize("act", [name for name in ACT2FN if name not in ("prelu", "xielu")])
@pytest.mark.parametrize("path", [MIXTRAL, "nemotron_h.modeling_nemotron_h.NemotronHExperts"])
def test_every_activation_that_has_no_parameter(path, act, launches):
    assert_matches_eager(build(path, hidden_act=act, mlp_hidden_act=act), launches)


@pytest.mark.parametrize(
    ("path", "settings", "name"),
    [
        (MIXTRAL, {}, "swiglu"),
        (MIXTRAL, {"hidden_act": "gelu_pytorch_tanh"}, "geglu"),
        (
            "gpt_oss.modeling_gpt_oss.GptOssExperts",
            {"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
            "swiglu_oai",
        ),
    ],
)
def test_the_usual_gates_run_the_named_kernels(path, settings, name, launches):
    build(path, **settings)(*arguments())
    assert launches[0][1].activation.name == name


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gate_is_followed_through_changes_and_subclasses(compiled, launches):
    base = type(build("deepseek_v4.modeling_deepseek_v4.DeepseekV4Experts"))

    class Scaled(base):
        def _apply_gate(self, gate_up):
            return super()._apply_gate(gate_up) * self.config.alpha * getattr(self, "extra", 1)

    torch.compiler.reset()
    experts = build("deepseek_v4.modeling_deepseek_v4.DeepseekV4Experts", alpha=2.0)
    experts.__class__ = Scaled
    run = torch.compile(experts, fullgraph=True, backend="eager") if compiled else None
    for owner, name, value in [
        (experts, "act_fn", ACT2FN["gelu_pytorch_tanh"]),
        (experts, "act_fn", leaky := torch.nn.LeakyReLU(0.1)),
        (leaky, "negative_slope", 0.3),
        (experts, "limit", 0.5),
        (experts.config, "alpha", 3.0),
        (experts, "extra", 0.25),
        (Scaled, "_apply_gate", base._apply_gate),
    ]:
        setattr(owner, name, value)
        assert_matches_eager(experts, launches, run)


def test_a_norm_of_each_experts_output_comes_before_the_weighted_sum():
    experts, gains = build(MIXTRAL), torch.randn(EXPERTS, HIDDEN)
    experts.has_post_expert_norm = True
    experts._apply_post_expert_norm = lambda y, ids: F.rms_norm(y, (HIDDEN,), eps=1e-3) + gains[ids]
    x, ids, weights = arguments()
    valid = torch.rand(ids.shape) > 0.2
    with hybrid.use_backend("torch"):
        got = experts(x, ids.where(valid, EXPERTS), weights)
    gate, up = (experts.gate_up_proj.double()[ids] @ x.double()[:, None, :, None]).chunk(2, -2)
    each = (experts.down_proj.double()[ids] @ (F.silu(gate) * up))[..., 0]
    exact = (experts._apply_post_expert_norm(each, ids) * (weights * valid)[..., None]).sum(1)
    leaves, grad = [x, weights, *experts.parameters()], torch.randn_like(x)
    found = ([y.float(), *torch.autograd.grad(y.float(), leaves, grad)] for y in (got, exact))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_an_option_of_a_later_transformers_is_refused(monkeypatch):
    experts, module = build(MIXTRAL), import_module("hybrid.integrations.transformers._experts")
    assert not module._find_unknown_options()
    monkeypatch.setattr(module, "_find_unknown_options", lambda: (("has_shift", False),))
    experts.has_shift = True
    with pytest.raises(ValueError, match="it sets has_shift"):
        experts(*arguments())


def test_layers_share_compiled_code():
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for _ in range(3):
        torch.compile(build(MIXTRAL), fullgraph=True, backend=backend)(*arguments())
    assert len(graphs) == 1


def test_the_first_call_may_be_in_a_checkpoint_and_a_mode(launches):
    experts = build(MIXTRAL)
    experts.act_fn = torch.nn.ELU(0.123)

    def run(*inputs):
        with FlopCounterMode(display=False):
            return checkpoint(experts, *inputs, use_reentrant=False)

    assert_matches_eager(experts, launches, run)


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("act_fn", torch.nn.PReLU(), "PReLU.weight is a Parameter"),
        ("act_fn", torch.nn.Softmax(-1), "softmax"),
        ("_apply_gate", lambda gate_up: gate_up.tanh()[:, ::2], "tanh"),
        ("_apply_gate", lambda gate_up: gate_up.tanh_()[:, ::2], "tanh_"),
        ("_apply_gate", lambda gate_up: gate_up[:, ::2] * gate_up.chunk(2, 1)[1], "two ways"),
        ("_apply_gate", lambda gate_up: gate_up[:, 1:-1] * 2, "outside its activation"),
        ("_apply_gate", lambda gate_up: gate_up[:, ::2] / gate_up.shape[1], "shape"),
        ("is_concatenated", False, "is_concatenated"),
    ],
)
def test_what_cannot_be_fused_is_refused(attribute, value, message):
    experts = build(MIXTRAL)
    setattr(experts, attribute, value)
    with pytest.raises(ValueError, match=f"cannot run MixtralExperts.*{message}"):
        experts(*arguments())
