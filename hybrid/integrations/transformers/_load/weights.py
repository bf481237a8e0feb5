"""Reads a matrix's tensors in each of hybrid's formats, whatever a tool has named them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid._core.formats import DEFAULT_ZERO_POINT, FORMATS, check_blocks
from hybrid._core.operands import FLOATS

from .files import StoredMatrix

_E4M3 = (torch.float8_e4m3fn,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
FP4 = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
SCALAR = ((), (1,), (1, 1))


@dataclass
class Weight:
    """A matrix in one of hybrid's formats, or a stack of them.

    Attributes:
        rows: the tensors whose first dimension runs down the matrix, in the kernels' raw dtypes.
        shared: the other tensors. Column i multiplies the input's column `column_order[i]`.
    """

    format: str
    rows: dict[str, Tensor]
    shared: dict[str, Tensor] = field(default_factory=dict)
    activation_format: str | None = None


class Request(NamedTuple):
    """A matrix to read, its size in the model, and the device on which to repack it."""

    stored: StoredMatrix
    rows: int
    k: int
    device: torch.device


def take_fp8(request: Request, format: str, scale: str, quantized_input: bool) -> Weight:
    stored, rows, k, _ = request
    data = stored.take("weight", _E4M3, (rows, k)).view(torch.uint8)
    if format == "mxfp8":  # Hopper has no MMA for its inputs, so they stay in 16 bits
        return Weight(format, {"data": data, "scales": _exponents(request, scale)})
    down, across = FORMATS[format].scale_shape(rows, k)
    others = {"fp8_tensor": SCALAR, "fp8_row": [(rows,)], "fp8_128x128": [(down, 1, across, 1)]}
    scales = stored.take(scale, (*FLOATS, *_E8M0), (down, across), *others.get(format, ()))
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    inputs = "fp8_1x128" if FORMATS[format].block_k else "fp8_row"
    tensors = {"data": data, "scales": scales.float()}
    return Weight(format, tensors, activation_format=inputs if quantized_input else None)


def _exponents(request: Request, scale: str) -> Tensor:
    """The e8m0 scales of an MX format, which some checkpoints widen to floats."""
    stored, rows, k, _ = request
    check_blocks(stored.name, k, FORMATS["mxfp4"])
    scales = stored.take(scale, (*_E8M0, *FLOATS), (rows, k // 32))
    if scales.dtype in FLOATS:
        wide, scales = scales.float(), scales.to(torch.float8_e8m0fnu)
        if not torch.equal(scales.float(), wide):
            raise ValueError(f"{stored.parts[scale][0]} has scales that are not powers of two")
    return scales.view(torch.uint8)


def take_mxfp4(request: Request, data: str, scale: str) -> Weight:
    stored, rows, k, _ = request
    scales = _exponents(request, scale)
    codes = stored.take(data, FP4, (rows, k // 2), (rows, k // 32, 16))
    return Weight("mxfp4", {"data": codes.view(torch.uint8), "scales": scales})


def take_nvfp4(request: Request, data: str, global_scale: Tensor) -> Weight:
    stored, rows, k, _ = request
    check_blocks(stored.name, k, FORMATS["nvfp4"])
    codes = stored.take(data, FP4, (rows, k // 2)).view(torch.uint8)
    scales = stored.take("weight_scale", _E4M3, (rows, k // 16)).view(torch.uint8)
    return Weight("nvfp4", {"data": codes, "scales": scales}, {"global_scale": global_scale})


def to_int4(
    request: Request,
    data: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    group: int,
    groups: Tensor | None = None,
) -> Weight:
    """`groups` has each column's group, in checkpoints that quantized the columns out of order."""
    stored, _, k, device = request
    per_group = {"scales": scales}
    if zero_points is not None and not (zero_points == DEFAULT_ZERO_POINT).all():
        per_group["zero_points"] = zero_points
    if group < k:
        # Groups that are larger than the kernels', or of which the last is partial, are divided.
        size = math.gcd(group, k, 128)
        if size < 32:
            raise ValueError(
                f"{stored.name} has {k} columns in groups of {group}; expected multiples of 32"
            )
        for name, tensor in per_group.items():
            per_group[name] = tensor.repeat_interleave(group // size, 1)[:, : k // size]
    shared = {}
    in_order = torch.arange(k, device="cpu") // group
    if groups is not None and not torch.equal(groups.long(), in_order):
        groups, order = groups.long().sort(stable=True)
        if not torch.equal(groups, in_order):
            raise ValueError(f"{stored.name}.g_idx does not make groups of {group} columns")
        shared["column_order"] = order = order.to(device, torch.int32)
        data = pack(unpack(data.to(device)).index_select(1, order))
    return Weight("int4", {"data": data, **per_group}, shared)


def unpack(words: Tensor) -> Tensor:
    """The 4-bit codes of each row, from the lowest bits up."""
    pairs = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def pack(codes: Tensor) -> Tensor:
    return codes[:, 0::2] | codes[:, 1::2] << 4
