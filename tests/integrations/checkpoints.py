"""Writes small checkpoints from each scheme's documented layout, with random codes and scales.

A layout is a function from (rows, K) to a matrix's tensors and its float64 values.
"""

import itertools
import json
import math
import re
from functools import partial

import torch
import transformers
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

VOCABULARY, HIDDEN, INNER, EXPERTS = 96, 256, 128, 4
MODELS = {
    "llama": {},
    "qwen3_moe": {"num_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "gpt_oss": {"num_local_experts": EXPERTS},
    "llama4_text": {"num_local_experts": EXPERTS, "intermediate_size_mlp": INNER},
    "deepseek_v3": {
        **{"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64},
        **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 64},
    },
    "deepseek_v4": {
        **{"n_routed_experts": EXPERTS, "q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2},
        **{"num_key_value_heads": 1, "head_dim": 128, "swiglu_limit": 1.0},
        **{"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    },
}
PROJECTIONS = r".*(_proj|_proj_with_mqa|\.w[123]|\.w(q_a|q_b|kv|o_a|o_b))"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()


def build(name, multimodal=None, **overrides):
    """`multimodal` is the type and the other settings of a model that has this one inside."""
    settings = {
        **{"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 1},
        **{"intermediate_size": INNER, "moe_intermediate_size": INNER, "num_experts_per_tok": 2},
        **{"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        "initializer_range": 0.1,
    }
    config = transformers.AutoConfig.for_model(name, **settings | MODELS.get(name, {}) | overrides)
    auto = transformers.AutoModelForCausalLM
    if multimodal:
        config = transformers.AutoConfig.for_model(**multimodal, text_config=config.to_dict())
        auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config, dtype=torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):  # they start at zero, which would test nothing
            parameter.detach().normal_(std=0.5)
    return model.requires_grad_(False)


def plain_tensors(model):
    """As the model's publisher names them, with a tensor for each expert."""
    state = model.state_dict()
    for tied in model.all_tied_weights_keys:
        del state[tied]
    return revert_weight_conversion(model, state)


def save(folder, config, tensors, scheme=None, shards=1):
    """Tensors are dealt out in turn, so that a matrix's lie in different shards."""
    folder.mkdir(exist_ok=True)
    settings = json.loads(config.to_json_string())
    extra = {"quantization_config": scheme} if scheme else {}
    (folder / "config.json").write_text(json.dumps(settings | extra))
    files = (
        [f"model-{i}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    weight_map = {key: files[i % shards] for i, key in enumerate(sorted(tensors))}
    for file in files:
        held = {
            key: t.contiguous().clone() for key, t in tensors.items() if weight_map[key] == file
        }
        save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def quantized_tensors(model, layout, targets=PROJECTIONS, convert=None):
    """The checkpoint's tensors, and those of the same model dequantized."""
    stored, values = {}, {}
    for key, tensor in plain_tensors(model).items():
        name = key.removesuffix(".weight")
        if not re.fullmatch(targets, name):
            stored[key] = values[key] = tensor
        elif tensor.ndim == 3:  # all experts in one tensor, with K before the rows
            parts, matrices = zip(*[layout(*w.T.shape) for w in tensor], strict=True)
            for end, first in parts[0].items():  # they share a scalar
                stored[name + end] = torch.stack([p[end] for p in parts]) if first.ndim else first
            values[key] = torch.stack(matrices).mT
        else:
            parts, values[key] = convert(name, tensor) if convert else layout(*tensor.shape)
            stored |= {f"{name}.{part}": t for part, t in parts.items()}
    return stored, values


def split_experts(stored, values, layout):
    """Replaces experts that lie in one tensor, with K before the rows, by a matrix for each."""
    for key in [key for key in stored if re.fullmatch(STACKED, key)]:
        (count, k, rows), (experts, _, projection) = stored.pop(key).shape, key.rpartition(".")
        names = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        matrices = []
        for index, name in itertools.product(range(count), names):
            parts, matrix = layout(rows // len(names), k)
            stored |= {f"{experts}.{index}.{name}.{part}": t for part, t in parts.items()}
            matrices.append(matrix)
        values[key] = torch.cat(matrices).view(count, rows, k).mT


def dequantized_model(folder, config, values, dtype=torch.float32):
    model_class = getattr(transformers, config.architectures[0])
    eager = {"experts_implementation": "eager", "attn_implementation": "eager"}
    return model_class.from_pretrained(save(folder, config, values), dtype=dtype, **eager)


def _spread(scales, block, shape):
    wide = scales.double().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return wide[: shape[0], : shape[1]]


def _scales(rows, k, block, size):
    """Around `size` / √K, so that a layer keeps its input's magnitude."""
    shape = (math.ceil(rows / block[0]), math.ceil(k / block[1]))
    return (0.5 + torch.rand(shape)) * size / math.sqrt(k)


def _words(codes, dim, order=range(8)):
    """Eight codes along `dim` in each int32, with code `order[i]` in nibble i."""
    eights = codes.movedim(dim, -1).unflatten(-1, (-1, 8)).long()
    words = sum(eights[..., code] << 4 * nibble for nibble, code in enumerate(order))
    return words.to(torch.int32).movedim(-1, dim)


def _fp4(rows, k):
    codes = torch.randint(16, (rows, k))
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), E2M1[codes]


def fp8(rows, k, block=(128, 128), scale="weight_scale_inv", dtype=torch.float32):
    block = (block[0] or rows, block[1] or k)
    data = (torch.randn(rows, k) * 64).to(torch.float8_e4m3fn)
    scales = _scales(rows, k, block, 1 / 64).to(dtype)
    return {"weight": data, scale: scales}, data.double() * _spread(scales, block, (rows, k))


def stacked_fp8(rows, k):
    parts, values = fp8(rows, k)
    return {"": parts["weight"].T, "_scale_inv": parts["weight_scale_inv"].T}, values


def mxfp4(rows, k):
    data, elements = _fp4(rows, k)
    exponents = _scales(rows, k, (1, 32), 0.3).log2().round()
    parts = {"_blocks": data.view(rows, -1, 16), "_scales": (exponents + 127).to(torch.uint8)}
    return parts, elements * _spread(exponents.exp2(), (1, 32), (rows, k))


def deepseek_v4(name, weight, dtype=torch.float8_e8m0fnu):
    if ".experts." not in name:
        parts, values = fp8(*weight.shape, scale="scale", dtype=torch.float8_e8m0fnu)
    else:
        blocks, values = mxfp4(*weight.shape)
        data, scales = blocks["_blocks"].flatten(1), blocks["_scales"]
        parts = {"weight": data.view(torch.int8), "scale": scales.view(torch.float8_e8m0fnu)}
    return parts | {"scale": parts["scale"].to(dtype)}, values


def modelopt_nvfp4(rows, k, outer=None):
    data, elements = _fp4(rows, k)
    outer = (0.5 + torch.rand(())) / 1024 if outer is None else outer
    scales = _scales(rows, k, (1, 16), 300).to(torch.float8_e4m3fn)
    parts = {"weight": data, "weight_scale": scales, "weight_scale_2": outer}
    values = elements * _spread(scales, (1, 16), (rows, k)) * outer.double()
    return parts | {"input_scale": torch.rand(())}, values


def _int4(rows, k, group, symmetric, groups=None):
    group = k if group == -1 else group
    groups = torch.arange(k) // group if groups is None else groups
    codes, scales = torch.randint(16, (rows, k)), _scales(rows, k, (1, group), 0.15).half()
    zeros = torch.full(scales.shape, 8) if symmetric else torch.randint(16, scales.shape)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales.double()[:, groups]


def gptq(rows, k, group=64, symmetric=False, writer="autogptq", order=None):
    groups = None if order is None else order // group
    codes, scales, zeros, groups, values = _int4(rows, k, group, symmetric, groups)
    qzeros = {
        "v2": _words(zeros.T, 1),
        "autogptq": _words((zeros.T - 1) % 16, 1),
        "gptqmodel": _words(zeros.T, 1) - 0x11111111,
    }[writer]
    parts = {"qweight": _words(codes.T, 0), "qzeros": qzeros, "scales": scales.T}
    return parts | {"g_idx": groups.int()}, values


def reordered_gptq(name, weight):
    """Layers that read one input share its order. One expert happens to have none."""
    rows, k = weight.shape
    source = re.sub(r"(gate|up)_proj|w[13]$", "", name)
    order = torch.randperm(k, generator=torch.Generator().manual_seed(sum(source.encode())))
    return gptq(rows, k, order=None if ".experts.0." in name else order)


def awq(rows, k, group=64):
    codes, scales, zeros, _, values = _int4(rows, k, group, symmetric=False)
    words = partial(_words, dim=1, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": words(codes.T), "qzeros": words(zeros.T), "scales": scales.T}, values


def w4a16(rows, k, group=128, order=None):
    groups = None if order is None else order(k) // group
    codes, scales, _, groups, values = _int4(rows, k, group, True, groups)
    parts = {"weight_packed": _words(codes, 1), "weight_scale": scales}
    parts |= {"weight_shape": torch.tensor([rows, k])}
    return parts | ({} if order is None else {"weight_g_idx": groups.int()}), values


def compressed(**weights):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]}


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
STACKED = r".*experts\.(gate_up|down)_proj"
