"""`load` on checkpoints that are written from their layouts, against the dequantized models."""

import copy
import json
import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest
import torch

import hybrid
from hybrid.integrations.transformers import load
from tests.helpers import DEVICE, HALF, randn

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from . import checkpoints as c  # noqa: E402


@dataclass
class Case:
    model: str
    scheme: dict
    layout: Any
    formats: set
    targets: str = c.PROJECTIONS
    convert: Any = None
    config: dict = field(default_factory=dict)

    def tensors(self):
        model = c.build(self.model, **self.config)
        return model.config, *c.quantized_tensors(model, self.layout, self.targets, self.convert)

    def write(self, folder, shards=1):
        """The checkpoint's folder, and the dequantized model."""
        config, stored, values = self.tensors()
        path = c.save(folder / "quantized", config, stored, self.scheme, shards)
        return path, c.dequantized_model(folder / "plain", config, values)


BLOCK, INT4 = {"fp8_128x128"}, {"int4"}
PER_TENSOR = partial(c.fp8, block=(None, None), scale="weight_scale")
CASES = {
    "fp8_qwen3": Case("qwen3_moe", c.FP8, partial(c.fp8, dtype=torch.bfloat16), BLOCK),
    "fp8_deepseek_v3": Case("deepseek_v3", c.FP8, c.fp8, BLOCK),
    "fp8_deepseek_v32": Case("deepseek_v32", c.FP8, c.fp8, BLOCK, config=c.MODELS["deepseek_v3"]),
    "fp8_mamba": Case("mamba", c.FP8, c.fp8, BLOCK, config={"tie_word_embeddings": False}),
    "fp8_partial_blocks": Case(
        "qwen3_moe", c.FP8, c.fp8, BLOCK, config={"moe_intermediate_size": 192}
    ),
    "fp8_per_tensor": Case("mixtral", {"quant_method": "fp8"}, PER_TENSOR, {"fp8_tensor"}),
    "fp8_stacked": Case("gpt_oss", c.FP8, c.stacked_fp8, BLOCK, c.STACKED),
    "mxfp8": Case(
        "llama",
        {"quant_method": "mxfp8"},
        partial(c.fp8, block=(1, 32), dtype=torch.float8_e8m0fnu),
        {"mxfp8"},
    ),
    "gpt_oss": Case("gpt_oss", c.MXFP4, c.mxfp4, {"mxfp4"}, c.STACKED),
    "deepseek_v4": Case("deepseek_v4", c.FP8, None, {"mxfp4", *BLOCK}, convert=c.deepseek_v4),
    "deepseek_v4_fp32_scales": Case(
        "deepseek_v4",
        c.FP8,
        None,
        {"mxfp4", *BLOCK},
        convert=partial(c.deepseek_v4, dtype=torch.float32),
    ),
    "modelopt": Case("qwen3_moe", c.NVFP4, c.modelopt_nvfp4, {"nvfp4"}),
    "w4a16": Case("qwen3_moe", c.compressed(), c.w4a16, INT4),
    "w4a16_reordered": Case(
        "llama", c.compressed(actorder="group"), partial(c.w4a16, order=torch.randperm), INT4
    ),
    "gptq": Case("mixtral", c.GPTQ, c.gptq, INT4),
    "gptq_reordered": Case(
        "qwen3_moe", c.GPTQ | {"desc_act": True}, None, INT4, convert=c.reordered_gptq
    ),
    "gptq_v2_whole_rows": Case(
        "llama",
        c.GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1},
        partial(c.gptq, group=-1, writer="v2"),
        INT4,
    ),
    "gptqmodel_partial_groups": Case(
        "llama",
        c.GPTQ | {"meta": {"quantizer": ["gptqmodel:2.2.0"]}, "group_size": 256},
        partial(c.gptq, group=256, writer="gptqmodel"),
        INT4,
        config={"intermediate_size": 320, "attention_bias": True},
    ),
    "gptq_router_head_and_embedding": Case(
        "qwen3_moe",
        c.GPTQ | {"desc_act": True},
        None,
        INT4,
        rf"{c.PROJECTIONS}|.*mlp\.gate|lm_head|.*embed_tokens",
        c.reordered_gptq,
        {"num_experts": 8},
    ),
    "awq": Case("qwen3_moe", c.AWQ, c.awq, INT4),
    "awq_tied": Case("llama", c.AWQ, c.awq, INT4, config={"tie_word_embeddings": True}),
}
TOKENS = torch.randint(c.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits.double().cpu()


def errors(got, exact):
    """Each token's relative error."""
    return ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).flatten()


def weights_of(model):
    weights = {name: getattr(module, "weight", None) for name, module in model.named_modules()}
    return {name: w for name, w in weights.items() if isinstance(w, hybrid.QuantizedTensor)}


def assert_same_model(path, plain, formats, bound=2e-5):
    """In fp32, and with plain activations, only the order of the sums differs."""
    with hybrid.use_backend("torch"):
        model, info = load(
            path, "cpu", dtype=torch.float32, quantize_activations=False, output_loading_info=True
        )
        assert errors(logits(model), logits(plain)).max() < bound
    assert {weight.format for weight in weights_of(model).values()} == formats
    assert not info["unexpected_keys"]
    return model


@pytest.mark.offline
@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_those_of_the_dequantized_model(name, tmp_path):
    model = assert_same_model(*CASES[name].write(tmp_path, shards=3), CASES[name].formats)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert tied == (name == "awq_tied")


@pytest.mark.offline
@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("fp8_qwen3", "FineGrainedFP8Config"),
        ("deepseek_v4_fp32_scales", "FineGrainedFP8Config"),
        ("gpt_oss", "Mxfp4Config"),
    ],
)
def test_the_logits_are_those_of_transformers_own_dequantization(name, config, tmp_path):
    pytest.importorskip("accelerate")
    path, _ = CASES[name].write(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        path,
        dtype=torch.float32,
        quantization_config=getattr(transformers, config)(dequantize=True),
    )
    assert_same_model(path, theirs.float(), CASES[name].formats)


@pytest.mark.parametrize("name", ["modelopt", "fp8_per_tensor", "fp8_partial_blocks"])
def test_gate_and_up_keep_their_own_scales(name, tmp_path, launches):
    path, plain = CASES[name].write(tmp_path)
    model = load(path, DEVICE, dtype=HALF, quantize_activations=False)
    inputs = randn(40, c.HIDDEN), torch.randint(c.EXPERTS, (40, 2)), torch.rand(40, 2)
    with torch.no_grad():
        got = model.model.layers[0].mlp.experts(*(t.to(DEVICE) for t in inputs))
        exact = plain.model.layers[0].mlp.experts(inputs[0].float().cpu(), *inputs[1:])
    assert launches[0][1].layouts.b_up is not None
    assert errors(got.cpu(), exact).max() < 0.01


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("name", ["awq", "gptq_router_head_and_embedding"])
def test_a_gpu_repacks_as_the_cpu_does(name, tmp_path):
    path, plain = CASES[name].write(tmp_path)
    model, expected = (load(path, device, dtype=torch.float16) for device in (DEVICE, "cpu"))
    exactly = {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **exactly)
    assert errors(logits(model), logits(plain)).median() < 0.01


@pytest.mark.offline
@pytest.mark.parametrize("name", ["modelopt", "gptq_reordered"])
def test_gradients_pass_through_the_frozen_weights(name, tmp_path):
    path, plain = CASES[name].write(tmp_path)
    models = load(path, "cpu", dtype=torch.float32), plain
    for model in models:
        model(TOKENS, labels=TOKENS).loss.backward()
    got, exact = (model.get_input_embeddings().weight.grad for model in models)
    assert (got - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.offline
@pytest.mark.parametrize("name", ["fp8_qwen3", "w4a16"])
def test_lora_trains_as_on_the_dequantized_model(name, tmp_path):
    peft = pytest.importorskip("peft")
    path, plain = CASES[name].write(tmp_path)
    gradients = []
    for base in (load(path, "cpu", dtype=torch.float32, quantize_activations=False), plain):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config)
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
    got, exact = gradients
    assert (got - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.offline
@pytest.mark.filterwarnings("ignore:The following .*_pattern keys")
def test_no_adapter_goes_where_the_experts_would_bypass_it(tmp_path):
    peft = pytest.importorskip("peft")
    path, _ = CASES["w4a16"].write(tmp_path)
    model = peft.get_peft_model(load(path, "cpu"), peft.LoraConfig(target_modules="all-linear"))
    with hybrid.use_backend("torch"):
        model(TOKENS, labels=TOKENS).loss.backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.offline
def test_fp8_activations_are_quantized_as_the_checkpoint_asks(tmp_path):
    path, plain = CASES["fp8_qwen3"].write(tmp_path)
    with hybrid.use_backend("torch"):
        error = errors(logits(load(path, "cpu", dtype=torch.float32)), logits(plain))
    assert 0.01 < error.median() < 0.1  # e4m3 rounds by 3%, at the input of each of four GEMMs


@pytest.mark.offline
def test_modules_that_the_checkpoint_leaves_out_stay_plain(tmp_path):
    skipped = ["model.layers.0.mlp", "model.layers.1.self_attn.o_proj", "lm_head"]
    targets = rf"(?!{'|'.join(skipped)}){c.PROJECTIONS}"
    scheme = c.FP8 | {"modules_to_not_convert": skipped}
    case = Case("qwen3_moe", scheme, c.fp8, BLOCK, targets, config={"num_hidden_layers": 2})
    names = weights_of(assert_same_model(*case.write(tmp_path), BLOCK))
    assert len(names) == 4 + 3 + 2
    assert not any(name.startswith(tuple(skipped)) for name in names)


@pytest.mark.offline
def test_an_unquantized_checkpoint_loads_as_usual(tmp_path):
    plain = c.build("qwen3_moe")
    plain.save_pretrained(tmp_path)
    model = load(tmp_path, "cpu")
    assert not model.is_quantized
    assert torch.equal(logits(model), logits(plain))


@pytest.mark.offline
def test_modelopt_may_keep_its_config_in_a_file_of_its_own(tmp_path):
    path, plain = Case("llama", {}, c.modelopt_nvfp4, set()).write(tmp_path)
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}
    (path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_model(path, plain, {"nvfp4"})


@pytest.mark.offline
def test_keywords_reach_transformers(tmp_path):
    pytest.importorskip("accelerate")
    path, _ = CASES["awq"].write(tmp_path)
    options = {"attn_implementation": "eager", "use_cache": False, "local_files_only": True}
    model = load(tmp_path, subfolder="quantized", device_map="cpu", dtype="float16", **options)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16}
    assert model.config.quantization_config == c.AWQ
    offloading = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match="device_map offloads"):
        load(path, device_map=offloading, offload_folder=tmp_path / "offload")
    with pytest.raises(ValueError, match="since device_map is given"):
        load(path, "cpu", device_map="auto")
    with pytest.raises(ValueError, match="tp_plan is given"):
        load(path, tp_plan="auto")


@pytest.mark.parametrize("name", ["fp8_qwen3", "gpt_oss", "modelopt", "gptq_reordered"])
def test_a_loaded_model_is_an_ordinary_module(name, tmp_path):
    path, _ = CASES[name].write(tmp_path)
    model = load(path, "cpu")
    for file in path.glob("*.safetensors"):
        file.unlink()
    with hybrid.use_backend("torch"):
        expected = logits(model)
        save_file(model.state_dict(), tmp_path / "state")
        other = copy.deepcopy(model)
        for tensor in other.state_dict().values():
            tensor.zero_()
        assert torch.equal(logits(model), expected)
        other.load_state_dict(load_file(tmp_path / "state"))
        assert torch.equal(logits(other), expected)

    other.to(DEVICE, torch.float16)  # which must leave the scales alone
    assert {parameter.dtype for parameter in other.parameters()} == {torch.float16}
    for key, weight in weights_of(other).items():
        assert weight.device == DEVICE
        original = weights_of(model)[key].dequantize(torch.float32, backend="torch")
        assert torch.equal(weight.to("cpu").dequantize(torch.float32, backend="torch"), original)
    assert all(tensor.is_meta for tensor in other.to("meta").state_dict().values())


@pytest.mark.offline
@pytest.mark.parametrize("name", ["fp8_qwen3", "gptq_reordered"])
def test_a_loaded_model_compiles_to_one_graph(name, tmp_path):
    model = load(CASES[name].write(tmp_path)[0], "cpu", dtype=torch.float32)
    layer, x = model.model.layers[0], torch.randn(1, 5, c.HIDDEN)

    def run(x):
        return layer.self_attn.q_proj(layer.mlp(x))

    with hybrid.use_backend("torch"), torch.no_grad():
        assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(x), run(x))


ATTENTION, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.2.up_proj"
DAMAGE = {
    "missing": lambda tensor: None,
    "short": lambda tensor: tensor[:-1],
    "wide": lambda tensor: tensor.float(),
    "halved": lambda tensor: tensor // 2,
    "added": lambda _: torch.ones(c.INNER),
}


@pytest.mark.offline
@pytest.mark.parametrize(
    ("name", "key", "damage"),
    [
        ("fp8_qwen3", f"{ATTENTION}.weight_scale_inv", "missing"),
        ("fp8_qwen3", f"{ATTENTION}.weight", "missing"),
        ("fp8_qwen3", f"{ATTENTION}.weight", "wide"),
        ("fp8_qwen3", f"{ATTENTION}.bias", "added"),
        ("fp8_qwen3", f"{EXPERT}.weight_scale_inv", "short"),
        ("fp8_qwen3", EXPERT, "missing"),
        ("fp8_qwen3", "model.norm.weight", "missing"),
        ("fp8_qwen3", "lm_head.weight", "short"),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj_scales", "short"),
        ("gpt_oss", "model.layers.0.mlp.experts.gate_up_proj_bias", "missing"),
        ("modelopt", f"{EXPERT}.weight_scale_2", "missing"),
        ("modelopt", f"{ATTENTION}.pre_quant_scale", "added"),
        ("awq", f"{EXPERT}.qzeros", "missing"),
        ("awq", f"{ATTENTION}.lora_A.weight", "added"),
        ("modelopt", f"{EXPERT}.input_quantizer._pre_quant_scale", "added"),
        ("gptq_reordered", f"{ATTENTION}.g_idx", "missing"),
        ("gptq_reordered", f"{ATTENTION}.g_idx", "halved"),
        ("w4a16_reordered", f"{ATTENTION}.weight_g_idx", "missing"),
    ],
)
def test_a_damaged_tensor_is_named(name, key, damage, tmp_path):
    config, stored, _ = CASES[name].tensors()
    damaged = DAMAGE[damage](stored.get(key))
    stored = {each: t for each, t in stored.items() if not f"{each}.".startswith(f"{key}.")}
    stored |= {} if damaged is None else {key: damaged}
    with pytest.raises(ValueError, match=re.escape(key)):
        load(c.save(tmp_path, config, stored, CASES[name].scheme), "cpu")


ROTATION = {"config_groups": {"v": {"apply": [{"location": "input"}]}}}


@pytest.mark.offline
@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (c.FP8 | {"weight_block_size": [64, 64]}, r"weight_block_size=\[64, 64\]"),
        (c.GPTQ | {"bits": 8}, "bits=8"),
        (c.GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (c.GPTQ | {"dynamic": {r"+:.*q_proj": {"bits": 8}}}, "q_proj has bits=8"),
        (c.GPTQ | {"sym": True}, "qzeros are not 8 in GPTQ version 1"),
        (c.AWQ | {"version": "gemv"}, "gemv"),
        (c.NVFP4 | {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (c.compressed(num_bits=8), "int8"),
        (c.compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (c.compressed() | {"transform_config": ROTATION}, "transform_config"),
        (None, "no quantization_config"),
    ],
)
def test_a_scheme_that_cannot_run_is_named(scheme, message, tmp_path):
    config, stored, _ = CASES["gptq"].tensors()
    with pytest.raises(ValueError, match=message):
        load(c.save(tmp_path, config, stored, scheme), "cpu")


@pytest.mark.offline
def test_a_module_that_is_no_plain_product_is_refused(tmp_path):
    case = Case("gpt2", c.GPTQ, c.gptq, INT4, r".*attn\.c_proj")  # a square, transposed weight
    config, stored, _ = case.tensors()
    with pytest.raises(ValueError, match=r"attn\.c_proj is quantized.*Conv1D"):
        load(c.save(tmp_path, config, stored, c.GPTQ), "cpu")
