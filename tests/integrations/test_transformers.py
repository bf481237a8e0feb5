"""Models built small from their configs, on our experts and on transformers' eager ones."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import hybrid
from tests import reference
from tests.autograd.subclasses import Fp8Training
from tests.conftest import HOPPER
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits
from tests.ops.layers.cases import EXPERTS, HIDDEN, INNER, TOKENS, TOP_K, moe_inputs

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(120, method="thread")  # the first import of a model is slow

MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    "mixtral": {"num_local_experts": EXPERTS},
    "olmoe": {"num_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
}
VOCABULARY = 64


def build(
    name, implementation="hybrid", dtype=torch.float32, hidden=HIDDEN, inner=INNER, **overrides
):
    hybrid.integrations.transformers.register()
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=inner,
        num_experts_per_tok=TOP_K,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=HIDDEN // 2,
        initializer_range=0.1,
        use_cache=False,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        **MODELS.get(name, {}) | overrides,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        config, experts_implementation=implementation, attn_implementation="eager"
    )
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):  # they start at zero, which would test nothing
            parameter.detach().normal_()
    return model.to(DEVICE, dtype)


def experts_of(model):
    return [module for key, module in model.named_modules() if key.endswith(".experts")]


def results(model, tokens):
    out = model(tokens, labels=tokens)
    out.loss.backward()
    return {"logits": out.logits.detach(), **{k: p.grad for k, p in model.named_parameters()}}


@pytest.fixture
def tokens():
    return torch.randint(VOCABULARY, (3, TOKENS // 3), device=DEVICE)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_in_fp32(name, tokens, launches):
    with hybrid.use_backend("torch"):
        got = results(build(name), tokens)
    assert len(launches) == 2 * 6
    torch.testing.assert_close(got, results(build(name, "eager"), tokens), rtol=1e-4, atol=2e-5)


def hold_routing(chosen):
    """Records the experts that each router picks, or repeats the picks already in `chosen`.

    In 16 bits, a rounding can flip a near tie between experts, which changes a token entirely.
    """
    recorded = iter(list(chosen))

    class Topk(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is not torch.topk:
                return result
            ids = next(recorded, result.indices)
            chosen.append(ids)
            return args[0].gather(-1, ids), ids

    return Topk()


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_in_16_bits(name, tokens, launches):
    """Each is at most twice as far from the fp32 model's as that of eager experts is."""
    chosen = []
    with hold_routing(chosen):
        exact = results(build(name, "eager", HALF).float(), tokens)
    assert len(chosen) == 2
    with hold_routing(chosen):
        own = results(build(name, "eager", HALF), tokens)
    with hold_routing(chosen):
        got = results(build(name, "hybrid", HALF), tokens)
    best = "torch" if not GPU else "cute_sm90" if HOPPER else "triton"
    assert [backend for backend, _ in launches] == [best] * 12
    # The ratio of two errors is mostly noise on a few numbers, so vectors are judged together.
    vectors = [key for key, value in got.items() if value.ndim == 1]
    for found in (got, exact, own):
        found["vectors"] = torch.cat([found.pop(key) for key in vectors])
    for key, value in got.items():
        reference.assert_accurate(value.flatten(), exact[key].flatten(), own[key].flatten(), key)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_sentinel_ids_add_nothing(name):
    ours, theirs = (experts_of(build(name, kind))[0] for kind in ("hybrid", "batched_mm"))
    inputs = moe_inputs(dtype=torch.float32, router_dtype=torch.float32)
    x, ids, weights = 4 * inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
    ids[::2, 1] = ids[3] = EXPERTS
    with hybrid.use_backend("torch"):
        got = ours(x, ids, weights)
    expected = theirs(x, ids % EXPERTS, weights.where(ids < EXPERTS, 0))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_that_were_given_a_subclass_still_run(name):
    experts, inputs = experts_of(build(name, dtype=HALF))[0], moe_inputs()
    arguments = inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
    expected = experts(*arguments)
    torch.nn.utils.parametrize.register_parametrization(experts, "down_proj", torch.nn.Identity())
    assert_same_bits(experts(*arguments), expected)


def fp8_experts(quantization=(), **constants):
    """A module as transformers makes it for an FP8 checkpoint, with random contents."""
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    hybrid.integrations.transformers.register()
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCABULARY, hidden_size=256, moe_intermediate_size=128, num_hidden_layers=1,
        num_experts=EXPERTS, num_experts_per_tok=TOP_K, **constants,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="hybrid")
    scheme = transformers.FineGrainedFP8Config(**dict(quantization))
    replace_with_fp8_linear(model, quantization_config=scheme, pre_quantized=True)
    experts = model.model.layers[0].mlp.experts.to_empty(device=DEVICE)
    for name, parameter in experts.named_parameters():
        values = torch.randn(parameter.shape, device=DEVICE)
        parameter.detach().copy_(2 ** (values.round() - 4) if "scale" in name else values)
    return experts


@pytest.mark.parametrize(
    ("quantization", "constants"),
    [
        ({}, {}),
        ({"scale_fmt": "ue8m0"}, {}),
        ({}, {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}),
        ({}, {"hidden_act": "gelu_pytorch_tanh"}),
        ({}, {"swiglu_limit": 1.0}),
    ],
)
def test_fp8_experts_run_from_their_checkpoint_tensors(launches, quantization, constants):
    experts = fp8_experts(quantization, **constants)
    inputs = moe_inputs(hidden=256)
    x, routing = inputs["x"], (inputs["topk_ids"], inputs["topk_weights"])
    leaves = x.requires_grad_(), routing[1].requires_grad_()
    got = experts(x, *routing)
    assert [problem.layouts.a.dtype for _, problem in launches] == [torch.float8_e4m3fn] * 2

    for name in ("gate_up_proj", "down_proj"):  # transformers' own loop, on their values
        scales = getattr(experts, f"{name}_scale_inv").float()
        scales = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
        values = getattr(experts, name).double() * scales
        setattr(experts, name, torch.nn.Parameter(values))
    experts.config._experts_implementation = "eager"
    exact = experts(x.double(), *routing)
    # Both GEMMs' activations are rounded to e4m3, whose half step is 2**-4 at most.
    assert (got - exact).norm() / exact.norm() < 2**-4
    grads = (torch.autograd.grad(out, leaves, got.detach().sign()) for out in (got, exact))
    bound = 0.4 if "swiglu_limit" in constants else 2**-4  # rounding can flip a clamp's derivative
    for ours, theirs in zip(*grads, strict=True):
        assert (ours - theirs).float().norm() / theirs.float().norm() < bound


def test_lora_trains_through_fp8_experts(tokens):
    """The adapters come before the experts, so their gradients have to pass through them."""
    peft = pytest.importorskip("peft")
    model = build("qwen3_moe", hidden=256)
    for layer in model.model.layers:
        layer.mlp.experts = fp8_experts()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"]))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-2), []
    for _ in range(3):
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[0] > losses[1] > losses[2]


@pytest.mark.parametrize(
    ("quantization", "constants", "message"),
    [
        ({"activation_scheme": "static"}, {}, "static"),
        ({"weight_block_size": (64, 64)}, {}, r"\(64, 64\)"),
        ({}, {"hidden_act": "prelu"}, "is a Parameter"),
    ],
)
def test_other_fp8_experts_are_refused(quantization, constants, message):
    inputs = moe_inputs(hidden=256)
    with pytest.raises(ValueError, match=f"cannot run FP8Experts.*{message}"):
        fp8_experts(quantization, **constants)(
            inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
        )


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_compile_whole(name):
    experts, inputs = experts_of(build(name, dtype=HALF))[0], moe_inputs()
    arguments = inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*arguments), experts(*arguments))


@pytest.mark.parametrize("mode", ["eager", "compiled", "dynamic"])
@torch.no_grad()
def test_fp8_experts_follow_changes_to_their_gate(mode):
    experts, inputs = fp8_experts(), moe_inputs(hidden=256)
    arguments = inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
    attributes, run = set(vars(experts)), experts
    if mode != "eager":
        torch.compiler.reset()
        run = torch.compile(experts, fullgraph=True, backend="aot_eager", dynamic=mode == "dynamic")
    w1, w2 = (
        hybrid.QuantizedTensor(weight, scales, "fp8_128x128")
        for weight, scales in [
            (experts.gate_up_proj, experts.gate_up_proj_scale_inv),
            (experts.down_proj, experts.down_proj_scale_inv),
        ]
    )
    for activation, changes in [
        ("swiglu", {}),
        ("reglu", {"act_fn": torch.nn.ReLU()}),
        ("swiglu_oai", {"swiglu_alpha": 1.702, "swiglu_limit": 7.0, "limit": 7.0}),
    ]:
        for name, value in changes.items():
            setattr(experts, name, value)
        options = {"activation": activation, "activation_format": "fp8_1x128"}
        assert_same_bits(run(*arguments), hybrid.ops.moe(*arguments, w1, w2, **options))
    assert not [name for name in set(vars(experts)) - attributes if "hybrid" in name]
    experts.swiglu_alpha, experts.act_fn = None, torch.nn.Softmax(-1)
    with pytest.raises(Exception, match="cannot run FP8Experts"):
        run(*arguments)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("compiled", [False, True])
def test_experts_that_are_wrapped_for_fp8_training_are_refused(name, compiled):
    experts, inputs = experts_of(build(name, dtype=HALF))[0], moe_inputs()
    arguments = inputs["x"], inputs["topk_ids"], inputs["topk_weights"]
    torch.compiler.reset()
    run = torch.compile(experts, backend="aot_eager") if compiled else experts
    run(*arguments)
    experts.down_proj = torch.nn.Parameter(Fp8Training(experts.down_proj.detach()))
    with pytest.raises(ValueError, match=r"cannot run .*down_proj, a Fp8Training.*grouped_mm"):
        run(*arguments)


def test_a_loaded_model_switches_and_trains_under_autocast(tokens, launches):
    model = build("mixtral", "eager")
    model.set_experts_implementation("hybrid")
    with torch.autocast(DEVICE.type, HALF):
        got = results(model, tokens)
    assert [problem.layouts.a.dtype for _, problem in launches] == [HALF] * 12
    assert all(value.isfinite().all() and value.any() for value in got.values())


def test_the_example_trains_alike_both_ways(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_moe.py", "--steps", "6"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/train_moe.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    first, last = ([float(v) for v in line.split()[-2:]] for line in lines if "loss" in line)
    assert last[1] < first[1] - 0.1
    assert last[1] == pytest.approx(last[0], rel=0.05 if GPU else 1e-3)
