"""How each quantization tool describes and stores a (rows, K) matrix."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._core.formats import DEFAULT_ZERO_POINT
from hybrid._core.operands import FLOATS, INDICES

from .files import StoredMatrix
from .weights import (
    FP4,
    SCALAR,
    Request,
    Weight,
    pack,
    take_fp8,
    take_mxfp4,
    take_nvfp4,
    to_int4,
    unpack,
)

Scheme = dict[str, Any]  # a checkpoint's `quantization_config`

_INT32 = (torch.int32,)
_FP8_BLOCKS = {(128, 128): "fp8_128x128", (1, 128): "fp8_1x128", (1, 32): "mxfp8"}
_MODELOPT_ALGORITHMS = (
    "NVFP4",
    "W4A16_NVFP4",
    "MXFP8",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
)
# (type, bits, the strategy or its block) -> format. int4 takes groups of any size.
_COMPRESSED_FORMATS: dict[tuple[str, int, Any], str] = {
    ("float", 8, "tensor"): "fp8_tensor",
    ("float", 8, "channel"): "fp8_row",
    **{("float", 8, block): format for block, format in _FP8_BLOCKS.items()},
    ("float", 4, (1, 32)): "mxfp4",
    ("float", 4, (1, 16)): "nvfp4",
    ("int", 4, "channel"): "int4",
    ("int", 4, "group"): "int4",
}


def check_scheme(scheme: Scheme) -> None:
    """Refuses a scheme from its config alone, before any weight is downloaded."""
    if not scheme:
        return
    method = _expect(scheme, "quant_method", *_READERS)
    _expect(scheme, "weight_block_size", *map(list, _FP8_BLOCKS), None)
    if method == "gptq":
        _expect(scheme, "bits", 4)
        _gptq_version(scheme)
        for pattern, overrides in (scheme.get("dynamic") or {}).items():
            if not pattern.startswith("-:"):
                _expect(scheme | overrides, "bits", 4, at=f"config for {pattern}")
    elif method == "awq":
        _expect(scheme, "bits", 4)
        for key in ("version", "format"):
            _expect(scheme, key, "gemm", "GEMM", None)
    elif method == "modelopt":
        _expect(scheme, "quant_algo", *_MODELOPT_ALGORITHMS, "MIXED_PRECISION")
        for name, layer in (scheme.get("quantized_layers") or {}).items():
            _expect(layer, "quant_algo", *_MODELOPT_ALGORITHMS, at=f"config for {name}")
    elif method == "compressed-tensors":
        _expect(scheme.get("sparsity_config") or {}, "format", "dense", None, at="sparsity_config")
        for group in ((scheme.get("transform_config") or {}).get("config_groups") or {}).values():
            for transform in group["apply"]:  # the others rotate activations at run time
                offline = ("weight_input", "weight_output")
                _expect(transform, "location", *offline, at="transform_config")
        for group in (scheme.get("config_groups") or {}).values():
            if group.get("weights"):
                _compressed_format(group["weights"])


def read(scheme: Scheme, request: Request) -> Weight:
    stored = request.stored
    method = scheme.get("quant_method")
    if method is None:
        raise ValueError(f"{stored.name} is quantized, but the config has no quantization_config")
    if stored.stacked and method not in ("fp8", "mxfp8", "mxfp4", "modelopt"):
        raise ValueError(f"{stored.name} holds all experts; expected {method} to store each apart")
    weight = _READERS[method](scheme, request)
    for part, (key, _) in stored.parts.items():
        if part not in stored.taken and part != "bias":
            raise ValueError(f"{key} is unknown; {method}'s {weight.format} has no such tensor")
    return weight


def _expect(settings: Scheme, key: str, *values: Any, at: str = "quantization_config") -> Any:
    if (value := settings.get(key)) not in values:
        known = ", ".join(repr(known) for known in values if known is not None)
        raise ValueError(f"the checkpoint's {at} has {key}={value!r}; hybrid can run {known}")
    return value


def _groups(k: int, size: int | None) -> tuple[int, int]:
    """The size and number of a row's groups. A size of None or -1 is the whole row."""
    return (size, math.ceil(k / size)) if size and size > 0 else (k, 1)


def _read_float(scheme: Scheme, request: Request) -> Weight:
    """A `weight` in FP8 or FP4. Checkpoints mix the two, so the tensors decide."""
    stored = request.stored
    # Despite the name of one, all of these multiply.
    names = ["weight_scale_inv", "scale", "weight_scale"]
    nvidia = scheme["quant_method"] == "modelopt"
    scale = next((name for name in names if name in stored), names[-1 if nvidia else 0])
    if stored.peek("weight").dtype in FP4:
        if not nvidia and "weight_scale_2" not in stored:  # DeepSeek-V4's experts
            return take_mxfp4(request, "weight", scale)
        return take_nvfp4(request, "weight", stored.take("weight_scale_2", FLOATS, *SCALAR).float())
    if block := scheme.get("weight_block_size"):
        return take_fp8(request, _FP8_BLOCKS[block[0], block[1]], scale, True)
    scales = stored.peek(scale)
    if scales.ndim == 4:  # ModelOpt's weight-only blocks
        return take_fp8(request, "fp8_128x128", scale, False)
    if scheme["quant_method"] == "mxfp8" or scales.dtype is torch.uint8:
        return take_fp8(request, "mxfp8", scale, False)
    per_row = scales.numel() > (stored.expert[1] if stored.expert else 1)
    return take_fp8(request, "fp8_row" if per_row else "fp8_tensor", scale, True)


def _compressed_format(weights: Scheme) -> str:
    kind, bits, strategy = weights.get("type", "int"), weights["num_bits"], weights.get("strategy")
    block: Any = strategy
    if strategy == "block":
        block = tuple(weights["block_structure"])
    elif kind == "float" and strategy in ("group", "tensor_group"):
        block = (1, weights["group_size"])
    format = _COMPRESSED_FORMATS.get((kind, bits, block))
    if format is None or not (weights.get("symmetric", True) or format == "int4"):
        symmetry = "" if weights.get("symmetric", True) else "asymmetric "
        raise ValueError(
            f"the checkpoint has {symmetry}{kind}{bits} weights with a scale per {block}; hybrid "
            f"can run {', '.join(dict.fromkeys(_COMPRESSED_FORMATS.values()))}"
        )
    return format


def _compressed_group(scheme: Scheme, stored: StoredMatrix) -> Scheme:
    """The config group of a module. Its own name wins over a pattern, and that over a class."""
    names = (stored.name, stored.module_name)

    def rank(target: str) -> int:
        if target.startswith("re:"):
            return 2 if any(re.match(target[3:], name) for name in names) else 0
        return 3 if target in names else 1 if target == stored.module_class else 0

    groups = [group for group in scheme["config_groups"].values() if group.get("weights")]
    if not groups:
        raise ValueError(f"{stored.name} is quantized, but no config group quantizes weights")
    return max(groups, key=lambda group: max(map(rank, group["targets"])))


def _read_compressed(scheme: Scheme, request: Request) -> Weight:
    stored, rows, k, _ = request
    settings = _compressed_group(scheme, stored)
    weights, inputs = settings["weights"], settings.get("input_activations")
    format = _compressed_format(weights)
    if "weight_zero_point" in stored and weights.get("symmetric", True):
        saved = stored.peek("weight_zero_point")  # older releases save zeros
        if not saved.flatten().view(torch.uint8).any():
            stored.taken.add("weight_zero_point")
    if format == "mxfp4":
        return take_mxfp4(request, "weight_packed", "weight_scale")
    if format == "nvfp4":
        divisor = stored.take("weight_global_scale", FLOATS, *SCALAR)
        return take_nvfp4(request, "weight_packed", 1 / divisor.float())
    if format != "int4":
        return take_fp8(request, format, "weight_scale", bool(inputs))
    group, count = _groups(k, weights.get("group_size"))
    data = stored.take("weight_packed", _INT32, (rows, k // 8)).view(torch.uint8)
    scales = stored.take("weight_scale", FLOATS, (rows, count))
    zeros = groups = None
    if not weights.get("symmetric", True):  # packed down the rows
        packed = stored.take("weight_zero_point", _INT32, (math.ceil(rows / 8), count))
        zeros = unpack(packed.T).T[:rows]
    if "weight_g_idx" in stored or weights.get("actorder") in ("group", "dynamic", True):
        groups = stored.take("weight_g_idx", INDICES, (k,))
    stored.taken.add("weight_shape")
    return to_int4(request, data, scales, zeros, group, groups)


def _gptq_version(scheme: Scheme) -> int:
    _expect(scheme, "is_marlin_format", False, None)
    names = [
        _expect(scheme, key, "gptq", "gptq_v2", None) for key in ("checkpoint_format", "format")
    ]
    return 2 if "gptq_v2" in names else 1


def _read_gptq(scheme: Scheme, request: Request) -> Weight:
    stored, rows, k, device = request
    for pattern, overrides in (scheme.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and re.match(pattern.removeprefix("+:"), stored.name):
            scheme = scheme | overrides
            break
    group, count = _groups(k, scheme.get("group_size"))
    words = stored.take("qweight", _INT32, (k // 8, rows)).to(device)
    scales = stored.take("scales", FLOATS, (count, rows)).T
    packed = stored.take("qzeros", _INT32, (count, rows // 8))
    # Version 1 stores each zero point less one. GPTQModel subtracts from whole words, so that a
    # zero point of 0 borrows from the next.
    if _gptq_version(scheme) == 2:
        zeros = unpack(packed)
    elif "gptqmodel" in str(scheme.get("meta")).lower():
        zeros = unpack(packed + 0x11111111)
    else:
        zeros = (unpack(packed) + 1) & 15
    if scheme.get("sym") and (zeros != DEFAULT_ZERO_POINT).any():  # engines disagree on these
        raise ValueError(
            f"{stored.name}.qzeros are not 8 in GPTQ version {_gptq_version(scheme)}, though the "
            "config has sym=True; expected its sym and checkpoint_format to describe them"
        )
    reordered = "g_idx" in stored or scheme.get("desc_act")
    groups = stored.take("g_idx", INDICES, (k,)) if reordered else None
    data = words.T.flatten().view(torch.uint8).view(rows, -1)
    return to_int4(request, data, scales, zeros.T, group, groups)


def _read_awq(scheme: Scheme, request: Request) -> Weight:
    stored, rows, k, device = request
    group, count = _groups(k, scheme.get("group_size"))

    def codes(part: str, columns: int) -> Tensor:
        """A word holds a column of eight rows: the even ones, then the odd ones."""
        words = stored.take(part, _INT32, (columns, rows // 8)).to(device)
        return unpack(words).view(columns, -1, 2, 4).permute(1, 3, 2, 0).reshape(rows, columns)

    scales = stored.take("scales", FLOATS, (count, rows)).T
    return to_int4(request, pack(codes("qweight", k)), scales, codes("qzeros", count), group)


_READERS: dict[str, Callable[[Scheme, Request], Weight]] = {
    "fp8": _read_float,
    "fbgemm_fp8": _read_float,
    "mxfp8": _read_float,
    "mxfp4": lambda _, request: take_mxfp4(request, "blocks", "scales"),
    "compressed-tensors": _read_compressed,
    "modelopt": _read_float,
    "gptq": _read_gptq,
    "awq": _read_awq,
}
