"""Cases that have been hard to win, in CUDA graphs. They guide tuning, and have no goal."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from hybrid import QuantizedTensor, ops

from .. import binds, checks, inputs, work
from ..case import MICROSECONDS, Case, Inputs, Peer
from ..peers import deep_gemm
from .drawn import fp8_block_product, product, rowwise_product, w4_product
from .gemms import FP8_BLOCKS, masked_groups, quantized
from .layers import OPTIONS

_SMALL_CAPACITY = 16


def _two_linears(x: Tensor, w1: QuantizedTensor, w2: QuantizedTensor, **options: Any) -> Tensor:
    return ops.linear(ops.linear(x, w1, activation="swiglu", **options), w2, **options)


def _fp8_mlp() -> Case:
    """DeepSeek-V3's shared expert, split 8 ways."""
    format = "fp8_128x128"
    plain = partial(inputs.mlp, 1, 7168, 256)
    make = partial(inputs.quantized_layer, plain, format, **OPTIONS[format])
    check, rival = partial(checks.layer, "mlp"), Peer("two ops.linear", _two_linears, compiles=8)
    name = f"{format} mlp, T=1, H=7168, I=256"
    return Case(name, ops.mlp, make, check, work.all_bytes, (rival,), MICROSECONDS)


def _cut_capacity(x: Inputs) -> Inputs:
    return x | {key: x[key][:, :_SMALL_CAPACITY].clone() for key in ("a", "out")}


def _restore_capacity(out: Tensor, x: Inputs) -> Tensor:
    return F.pad(out, (0, 0, 0, x["out"].shape[1] - _SMALL_CAPACITY))


def _unused_capacity() -> Case:
    """Eight of gpt-oss's experts."""
    name = f"ops.gemm at capacity {_SMALL_CAPACITY}"
    rival = Peer(name, ops.gemm, compiles=5, prepare=_cut_capacity, restore=_restore_capacity)
    return quantized(masked_groups(8, 8, 4096, 5760, 2880), None, "mxfp4", rival)


def cases() -> list[Case]:
    listed = [
        product("forward", 512, 1280, 8192),
        product("forward", 512, 3584, 18944),
        product("forward", 3000, 1280, 8192),
        product("wgrad", 768, 768, 65536),
        product("dgrad", 4096, 768, 50257),
        fp8_block_product(512, 2112, 7168),
        fp8_block_product(4096, 2112, 7168),
        quantized(masked_groups(1, 1024, 4096, 7168, 2048), *FP8_BLOCKS, deep_gemm.MASKED),
        rowwise_product("fp8_row", 512, 10240, 8192),
        *(w4_product("mxfp4", rows, 28672, 4096) for rows in (1, 256, 2048)),
        _fp8_mlp(),
        _unused_capacity(),
    ]
    return [replace(case, bind=binds.graph) for case in listed]
