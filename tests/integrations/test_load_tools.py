"""`load` on checkpoints that the quantization tools write, against their own dequantization."""

import copy
import importlib.util
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

import hybrid
from hybrid.integrations.transformers import load
from tests.helpers import DEVICE

transformers = pytest.importorskip("transformers")
ct = pytest.importorskip("compressed_tensors")

from compressed_tensors.entrypoints.convert import AutoAWQConverter  # noqa: E402
from compressed_tensors.quantization import (  # noqa: E402
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # noqa: E402

from . import checkpoints as c  # noqa: E402
from .test_load import assert_same_model, weights_of  # noqa: E402


def calibrate(linear):
    """Scales from each block's extremes, as llm-compressor's default observer gives them."""
    args, weight = linear.quantization_scheme.weights, linear.weight
    down, across = torch.atleast_2d(linear.weight_scale).shape
    blocks = weight.unflatten(0, (down, -1)).unflatten(2, (across, -1))
    outer = None
    if hasattr(linear, "weight_global_scale"):
        outer = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, outer)
    linear.weight_scale.copy_(scale.view_as(linear.weight_scale))
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.copy_(zero.view_as(linear.weight_zero_point))
    for name in ("input_scale", "input_global_scale"):
        if hasattr(linear, name):
            getattr(linear, name).fill_(1)


@torch.no_grad()
def compress(model, tree, folder, presets, ignore, group_size=None, shards=1):
    """Saves `tree`, which holds the model's tensors, and returns them as the tool restores them."""
    groups = {name: preset_name_to_scheme(name, [target]) for name, target in presets.items()}
    for group in groups.values() if group_size else ():
        group.weights.group_size = group_size
    keys = list(tree.state_dict())
    apply_quantization_config(tree, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in tree.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ct.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    c.save(folder, model.config, tree.state_dict(), shards=shards)
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    state = tree.state_dict()
    return {key: state[key] for key in keys}


def as_modules(model):
    """The model's tensors under their published names, with a linear layer for each expert."""
    tree = torch.nn.Module()
    for key, tensor in c.plain_tensors(model).items():
        *path, leaf, name = key.split(".")
        parent = tree
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        linear = tensor.ndim == 2 and leaf != "embed_tokens"
        module = torch.nn.Linear(*tensor.T.shape, False, "meta") if linear else torch.nn.Module()
        module.register_parameter(name, torch.nn.Parameter(tensor.float(), requires_grad=False))
        parent.add_module(leaf, module)
    return tree


@pytest.mark.offline
@pytest.mark.parametrize(
    ("presets", "formats"),
    [
        ({"FP8": "Linear"}, {"fp8_tensor"}),
        ({"FP8_DYNAMIC": "Linear"}, {"fp8_row"}),
        ({"FP8_BLOCK": "Linear"}, {"fp8_128x128"}),
        ({"W4A16": "Linear"}, {"int4"}),
        ({"W4A16_ASYM": "Linear"}, {"int4"}),
        ({"NVFP4": "Linear"}, {"nvfp4"}),
        ({"MXFP4": "Linear"}, {"mxfp4"}),
        ({"MXFP8": "Linear"}, {"mxfp8"}),
        ({"FP8_BLOCK": "Linear", "MXFP4A16": "re:.*experts.*"}, {"fp8_128x128", "mxfp4"}),
    ],
    ids=lambda value: "+".join(sorted(value)),
)
def test_compressed_tensors(presets, formats, tmp_path):
    model, path = c.build("qwen3_moe", tie_word_embeddings=True), tmp_path / "quantized"
    ignore = ["re:.*mlp.gate$", "model.layers.0.self_attn.v_proj"]
    values = compress(model, as_modules(model), path, presets, ignore, shards=2)
    plain = c.dequantized_model(tmp_path / "plain", model.config, values)
    # The tool rounds NVFP4's values to bf16.
    loaded = assert_same_model(path, plain, formats, 0.02 if "NVFP4" in presets else 2e-5)
    assert type(loaded.model.layers[0].self_attn.v_proj) is torch.nn.Linear
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.offline
def test_our_awq_layout_is_the_one_that_compressed_tensors_converts():
    parts, values = c.awq(16, 128)
    stored = {f"w.{part}": tensor.contiguous() for part, tensor in parts.items()}
    tensors = AutoAWQConverter(group_size=64).process(stored)
    scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
    scheme.weights.group_size = 64
    tensors = {key.removeprefix("w."): tensor for key, tensor in tensors.items()}
    tensors["weight_scale"] = tensors["weight_scale"].float()
    theirs = ct.PackedQuantizationCompressor.decompress(tensors, scheme)["weight"]
    assert torch.equal(theirs.double(), values)


@pytest.mark.offline
@pytest.mark.skipif(not importlib.util.find_spec("modelopt"), reason="needs ModelOpt")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="ModelOpt needs torch.jit.script")
def test_modelopt(tmp_path):
    command = [sys.executable, "-m", "tests.integrations.modelopt_writer", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    for format in ("nvfp4", "fp8_tensor"):
        plain = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / f"{format}-plain", dtype=torch.float32
        )
        assert_same_model(tmp_path / format, plain, {format})


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def round_rows_to_fp8(_, inputs):
    scale = inputs[0].abs().amax(-1, keepdim=True) / 448
    return (inputs[0] / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.network
@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize(("preset", "group_size"), [("FP8_DYNAMIC", None), ("W4A16", 64)])
def test_a_real_model_keeps_its_perplexity_and_generates(preset, group_size, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    plain = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    tree = copy.deepcopy(plain)
    values = compress(plain, tree, tmp_path, {preset: "Linear"}, ["lm_head"], group_size)
    plain.load_state_dict(values)
    model = load(tmp_path, DEVICE)
    assert len(weights_of(model)) == 7 * 30

    # FP8 inputs make a token's loss chaotic: over 256 tokens, the CPU's BLAS moves the mean by 1%.
    text = tokenizer(topics["types"][:8000], return_tensors="pt").input_ids[0, :1024].view(4, 256)

    @torch.no_grad()
    def perplexity(model):
        return model(text.to(model.device), labels=text.to(model.device)).loss.exp().item()

    theirs = unrounded = perplexity(plain)
    if preset == "FP8_DYNAMIC":  # the scheme quantizes each layer's input too
        for module in plain.model.modules():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(round_rows_to_fp8)
        theirs = perplexity(plain)
    question = "Question: What is the capital of France?\nAnswer: The capital of France is"
    prompt = tokenizer(question, return_tensors="pt").to(DEVICE)
    with hybrid.use_backend(None if DEVICE.type == "cuda" else "torch"):
        ours = perplexity(model)
        answer = model.generate(**prompt, max_new_tokens=2, do_sample=False)
    print(f"{preset}: loaded {ours:.3f}, dequantized {theirs:.3f}, plain inputs {unrounded:.3f}")
    assert ours == pytest.approx(theirs, rel=0.01)
    assert "Paris" in tokenizer.decode(answer[0])
