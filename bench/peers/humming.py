"""Humming, with the config that its own heuristic picks for the case's rows.

Asking for that one config compiles one kernel, where its default compiles one for every row count.
"""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybrid import QuantizedTensor

from ..case import DTYPE, Inputs, Peer

# For each of our formats: the dtype of its scales, and the fields of Humming's weight schema.
_FP4 = {"b_dtype": "float4e2m1"}
_FORMATS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "mxfp4": (
        torch.float8_e8m0fnu,
        {**_FP4, "bs_dtype": "float8e8m0", "weight_scale_group_size": 32},
    ),
    "nvfp4": (
        torch.float8_e4m3fn,
        {
            **_FP4,
            "bs_dtype": "float8e4m3",
            "weight_scale_group_size": 16,
            "weight_scale_2_type": "tensor",
        },
    ),
    "int4": (DTYPE, {"b_dtype": "uint4", "bs_dtype": "bfloat16", "weight_scale_group_size": 128}),
    "fp8_128x128": (
        torch.float32,
        {"b_dtype": "float8e4m3", "weight_scale_group_size": 128, "weight_scale_group_size_n": 128},
    ),
}
_INPUT_FORMATS: dict[str | None, dict[str, Any]] = {
    None: {"a_dtype": "bfloat16"},
    "fp8_1x128": {"a_dtype": "float8e4m3", "input_scale_group_size": 128},
}
# CUDA expressions of the gate, a, and of up, b.
_ACTIVATIONS = {
    "swiglu": "a / (1.f + __expf(-a)) * b",
    "swiglu_oai": "fminf(a, 7.f) / (1.f + __expf(-1.702f * fminf(a, 7.f)))"
    " * (fminf(fmaxf(b, -7.f), 7.f) + 1.f)",
}
_GATE_LAYOUTS = {None: "binary_split", 1: "binary_interleaved"}
_peer = partial(Peer, "Humming", needs="humming.layer", hopper=True)


class _Projection:
    """A repacked weight, (N, K) or (E, N, K), and the config for multiplying `rows` rows by it."""

    def __init__(
        self, weight: QuantizedTensor, rows: int, pad_n: int, input_format: str | None = None
    ) -> None:
        from humming import ops, schema, transform, tune

        scale_dtype, fields = _FORMATS[weight.format]
        tensors = {
            "weight": weight.data.view(torch.int32),
            "weight_scale": weight.scales.view(scale_dtype),
        }
        if weight.global_scale is not None:
            tensors["weight_scale_2"] = weight.global_scale.flatten()
        *experts, n, k = weight.shape
        self.layer, self._tensors = transform.prepare_and_transform_humming_tensors(
            tensors,
            n,
            k,
            schema.HummingWeightSchema(**fields),
            schema.HummingInputSchema(**_INPUT_FORMATS[input_format]),
            num_experts=experts[0] if experts else None,
            pad_n_to_multiple=pad_n,
            pad_k_to_multiple=128,
            torch_dtype=DTYPE,
        )
        compute = {"gemm_type": "indexed" if experts else "dense"}
        tuning = tune.get_heuristics_config(self.layer, rows, **compute)
        self.block_m = tuning["block_shape"][0]
        self._configs = {"compute_config": json.dumps(compute), "tuning_config": json.dumps(tuning)}
        self._locks = tensors["weight"].new_zeros(ops.get_stream_k_locks_numel())

    def __call__(self, x: Tensor, **more: Any) -> Tensor:
        """Quantizes `x` first, if it is to be quantized and is not yet."""
        from humming.forward import humming_forward

        return humming_forward(
            self.layer, x, **self._tensors, **self._configs, locks=self._locks, **more
        )


def _dense_arguments(pad_n: int, x: Inputs) -> Inputs:
    return {"a": x["a"], "projection": _Projection(x["b"].mT, len(x["a"]), pad_n)}


def _dense(a: Tensor, projection: _Projection) -> Tensor:
    return projection(a)


def _moe_arguments(pad_n: int, x: Inputs) -> Inputs:
    rows, format = x["topk_ids"].numel(), x.get("activation_format")
    return {
        "x": x["x"],
        "topk_ids": x["topk_ids"].int(),
        "topk_weights": x["topk_weights"].float(),
        "up": _Projection(x["w1"], rows, pad_n, format),
        "down": _Projection(x["w2"], rows, pad_n, format),
        "activation_type": _GATE_LAYOUTS[x.get("gate_interleave")],
        "activation_impl": _ACTIVATIONS[x.get("activation", "swiglu")],
    }


def _moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up: _Projection,
    down: _Projection,
    **activation: str,
) -> Tensor:
    """Its indexed GEMMs, and between them its kernel that activates and quantizes."""
    from humming.forward import may_process_input

    from .moe_glue import combine, sort_into_blocks

    def routing(block: int) -> dict[str, Tensor]:
        tables = sort_into_blocks(topk_ids, up.layer.num_experts, block)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

    routings = {block: routing(block) for block in {up.block_m, down.block_m}}
    preact = up(x, top_k=topk_ids.shape[1], **routings[up.block_m])
    hidden, scales, _ = may_process_input(down.layer, preact, **activation)
    return combine(down(hidden, input_scale=scales, **routings[down.block_m]), topk_weights)


def _paddings(*widths: int) -> dict[str, int]:
    """Padding N to 256 allows its widest tiles, but may cost more than they gain."""
    if all(-n % 256 == -n % 128 for n in widths):
        return {"": 256}
    return {f"with N padded to {multiple}": multiple for multiple in (256, 128)}


def dense(n: int) -> list[Peer]:
    return [
        _peer(_dense, variant, compiles=8, prepare=partial(_dense_arguments, multiple))
        for variant, multiple in _paddings(n).items()
    ]


def moe(hidden: int, intermediate: int) -> list[Peer]:
    return [
        _peer(_moe, variant, compiles=16, prepare=partial(_moe_arguments, multiple))
        for variant, multiple in _paddings(hidden, 2 * intermediate).items()
    ]
