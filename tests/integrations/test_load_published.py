"""`load` on miniatures of popular checkpoints, with their configs, names and extra tensors."""

import json
from functools import partial

import pytest
import torch

pytest.importorskip("transformers")

from . import checkpoints as c
from .test_load import BLOCK, INT4, PER_TENSOR, Case, assert_same_model

pytestmark = pytest.mark.offline

PER_ROW = partial(c.fp8, block=(1, None), scale="weight_scale")
FP8_DYNAMIC = c.compressed(type="float", num_bits=8, strategy="channel", group_size=None)
MODELOPT_FP8 = {"quant_method": "modelopt", "quant_algo": "FP8"}
W4A16_G32, ROUTED = partial(c.w4a16, group=32), r".*experts\.\d+\..*"
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2}


def check(folder, case, tensors=None, **fields):
    """`fields` replace those of the quantized checkpoint's config.json."""
    config, stored, values = tensors or case.tensors()
    path = c.save(folder / "quantized", config, stored, case.scheme, shards=2)
    file = path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    plain = c.dequantized_model(folder / "plain", config, values)
    return assert_same_model(path, plain, case.formats)


def stacked_as_modelopt(layout):
    def stacked(rows, k):
        parts, values = layout(rows, k)
        return {"" if part == "weight" else f"_{part}": t.t() for part, t in parts.items()}, values

    return stacked


def fp8_with_one_scale(rows, k):
    data, scale = (torch.randn(rows, k) * 64).to(torch.float8_e4m3fn), torch.tensor(0.0011)
    parts = {"weight": data, "weight_scale": scale, "input_scale": torch.rand(())}
    return parts, data.double() * scale.double()


def modelopt_mixed(name, weight):
    if "self_attn" in name:
        parts, values = c.fp8(*weight.shape, scale="weight_scale")
        return parts | {"weight_scale": parts["weight_scale"][:, None, :, None]}, values
    if "shared_experts" in name:
        parts, values = c.fp8(*weight.shape, (1, 32), "weight_scale", torch.float8_e8m0fnu)
        return parts | {"weight_scale": parts["weight_scale"].view(torch.uint8)}, values
    return c.modelopt_nvfp4(*weight.shape)


SHARED_NVFP4 = partial(c.modelopt_nvfp4, outer=torch.tensor(0.0011))
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
MIXED["quantized_layers"] = {name: {"quant_algo": name} for name in ("FP8_PB_WO", "MXFP8", "NVFP4")}
CASES = {
    "nvidia_llama4_fp8": Case(
        "llama4_text",
        MODELOPT_FP8,
        stacked_as_modelopt(fp8_with_one_scale),
        {"fp8_tensor"},
        c.STACKED,
    ),
    "nvidia_llama4_nvfp4": Case(
        "llama4_text", c.NVFP4, stacked_as_modelopt(SHARED_NVFP4), {"nvfp4"}, c.STACKED
    ),
    "nvidia_mixed": Case(
        "deepseek_v3", MIXED, None, {"mxfp8", "nvfp4", *BLOCK}, convert=modelopt_mixed
    ),
    "meta_llama3_fp8": Case("llama", {"quant_method": "fbgemm_fp8"}, PER_ROW, {"fp8_row"}),
    "glm4_moe_with_its_router": Case(
        "glm4_moe",
        FP8_DYNAMIC,
        PER_ROW,
        {"fp8_row"},
        rf"{c.PROJECTIONS}|.*mlp\.gate",
        config={"n_routed_experts": c.EXPERTS, "first_k_dense_replace": 0, "attention_bias": True},
    ),
    "qwen3_next": Case(
        "qwen3_next",
        c.FP8,
        c.fp8,
        BLOCK,
        rf"{c.PROJECTIONS}|.*qkvz",
        config={
            **{"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
            **{"num_experts": c.EXPERTS, "shared_expert_intermediate_size": c.INNER},
            **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
        },
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_logits_are_those_of_the_dequantized_model(name, tmp_path):
    check(tmp_path, CASES[name])


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (Case("llama4_text", FP8_DYNAMIC, None, {"fp8_row"}), PER_ROW),
        (
            Case("llama4_text", c.compressed(), None, INT4, config={"num_experts_per_tok": 1}),
            c.w4a16,
        ),
    ],
)
def test_llama4_with_a_matrix_for_each_expert(case, layout, tmp_path):
    model = c.build(case.model, **case.config)
    stored, values = c.quantized_tensors(model, layout, r".*shared_expert.*")
    c.split_experts(stored, values, layout)
    check(tmp_path, case, (model.config, stored, values))


def test_deepseek_v3_with_its_prediction_layer_and_a_partial_block(tmp_path):
    config = {"kv_lora_rank": 512, "num_hidden_layers": 1}
    case = Case("deepseek_v3", c.FP8, c.fp8, BLOCK, config=config)
    config, stored, values = case.tensors()
    stored |= {key.replace("layers.0", "layers.61"): t for key, t in stored.items()}
    check(tmp_path, case, (config, stored, values))


def test_kimi_k2_runs_as_deepseek_v3_without_its_own_code(tmp_path):
    case = Case("deepseek_v3", c.compressed(group_size=32), W4A16_G32, INT4, ROUTED)
    check(tmp_path, case, model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})


def test_kimi_k25_names_a_class_that_transformers_lacks(tmp_path):
    outer = {"model_type": "kimi_k25", "vision_config": VISION, "projection_hidden_size": 32}
    case = Case("deepseek_v3", {}, W4A16_G32, INT4, ROUTED, config={"multimodal": outer})
    tensors = case.tensors()
    text = json.loads(tensors[0].text_config.to_json_string(use_diff=False))
    text |= {"model_type": "kimi_k2", "quantization_config": c.compressed(group_size=32)}
    check(tmp_path, case, tensors, architectures=["KimiK25Generator"], text_config=text)


def test_ministral_keeps_its_layer_types_though_it_names_mistral(tmp_path):
    config = {"sliding_window": 4, "layer_types": ["full_attention"]}
    case = Case("ministral", c.AWQ, c.awq, INT4, config=config)
    check(tmp_path, case, model_type="mistral", architectures=["MistralForCausalLM"])


def test_config_groups_name_modules_as_the_model_does_and_not_as_the_files_do(tmp_path):
    def convert(name, weight):
        return (c.w4a16 if ".mlp." in name or "embed" in name else PER_ROW)(*weight.shape)

    int4 = c.compressed()["config_groups"]["group_0"]
    int4 = int4 | {"targets": [r"re:model\.language_model\..*\.mlp\.", "Embedding"]}
    scheme = FP8_DYNAMIC | {"config_groups": FP8_DYNAMIC["config_groups"] | {"group_1": int4}}
    outer = {"model_type": "llava", "vision_config": VISION | {"image_size": 32}}
    targets, config = r"language_model.*(_proj|embed_tokens)", {"multimodal": outer}
    check(tmp_path, Case("llama", scheme, None, {"fp8_row", *INT4}, targets, convert, config))


def test_calibration_is_ignored_without_a_warning(tmp_path):
    case = Case("llama", {"quant_method": "fp8"}, PER_TENSOR, {"fp8_tensor"})
    config, stored, values = case.tensors()
    names = ["kv_scale", "k_scale", "k_proj.k_scale", "k_proj.k_bias", "v_proj.output_scale"]
    names += ["q_proj.act_scale", "q_proj.input_scale", "q_proj.input_quantizer._amax"]
    stored |= {f"model.layers.0.self_attn.{name}": torch.rand(()) for name in names}
    stored["model.layers.0.self_attn.k_zero_point"] = torch.zeros(1).to(torch.float8_e4m3fn)
    check(tmp_path, case, (config, stored, values))
