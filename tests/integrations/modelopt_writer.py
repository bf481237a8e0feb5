"""Has ModelOpt export a small model, and saves its dequantization beside that.

It is a program of its own, since importing ModelOpt patches transformers.
"""

import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file

from . import checkpoints as c


def dequantized(stored, name):
    data, scale = stored[f"{name}.weight"], stored[f"{name}.weight_scale"]
    if data.dtype is not torch.uint8:
        return FP8QTensor(data.shape, torch.float32, data).dequantize(scale=scale)
    return NVFP4QTensor((len(data), 2 * data.shape[1]), torch.float32, data).dequantize(
        scale=scale, double_scale=stored[f"{name}.weight_scale_2"], block_sizes={-1: 16}
    )


def write(folder, settings):
    model = c.build("qwen3_moe")
    keys = list(c.plain_tensors(model))
    mtq.quantize(model, settings, lambda model: model(torch.arange(c.VOCABULARY)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    values = {
        key: dequantized(stored, key.removesuffix(".weight"))
        if f"{key}_scale" in stored
        else stored[key]
        for key in keys
    }
    c.save(Path(f"{folder}-plain"), c.build("qwen3_moe").config, values)


if __name__ == "__main__":
    torch.manual_seed(0)
    write(Path(sys.argv[1], "nvfp4"), mtq.NVFP4_DEFAULT_CFG)
    write(Path(sys.argv[1], "fp8_tensor"), mtq.FP8_DEFAULT_CFG)
