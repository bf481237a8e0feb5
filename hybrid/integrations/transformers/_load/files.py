"""Finds the quantized matrices in safetensors files, and reads their tensors with checks."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hybrid._core.checks import check_shape

# The last part of a tensor's name that only a quantized matrix has.
_QUANTIZED_PARTS = re.compile(r"qweight|qzeros|g_idx|scales|blocks|weight_(packed|scale.*)")
# Calibration of activations and of the KV cache. We scale at run time, or stay in 16 bits.
CALIBRATION = re.compile(
    r"[._](?:(?:input|output|act|activation|kv|[qkv])_(?:global_scale|scale|zero_point)"
    r"|[kv]_proj\.[kv]_bias|quantizer\._amax)$"
)
_PLAIN_DTYPES = ("BF16", "F16", "F32", "F64")
# Experts that are stored as one tensor have parts such as gate_up_proj_scale_inv.
_STACKED = re.compile(r"(.+\.(?:gate_up|up|down)_proj)(?:_(\w+))?")
_STACKED_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}


@dataclass
class StoredMatrix:
    """The tensors of one quantized matrix. Nothing is read until it is taken.

    Attributes:
        name: what the tensors' names start with, such as "model.layers.0.mlp.up_proj".
        parts: the rest of each name, such as "weight_scale" -> the whole name, and its open file.
        stacked: whether the tensors hold all the experts of a layer.
        expert: which of those this is, and how many there are.
        transposed: whether it is stored as (K, rows).
        module_name, module_class: what a tool that held the model in memory knew it as.
    """

    name: str
    parts: dict[str, tuple[str, Any]]
    stacked: bool
    expert: tuple[int, int] | None = None
    transposed: bool = False
    module_name: str = ""
    module_class: str = "Linear"
    taken: set[str] = field(init=False, default_factory=set)

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    @property
    def nbytes(self) -> int:
        return sum(_nbytes(file.get_slice(key)) for key, file in self.parts.values())

    def peek(self, part: str) -> Tensor:
        """A whole tensor, unchecked, which is a view of the mapped file."""
        if part not in self.parts:
            raise ValueError(f"the checkpoint has no {self.name}{'._'[self.stacked]}{part}")
        key, file = self.parts[part]
        return file.get_tensor(key)

    def take(self, part: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """A tensor that has one of `dtypes` and one of `shapes`, in the first of those."""
        tensor, key = self.peek(part), self.parts[part][0]
        self.taken.add(part)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise ValueError(f"{key} has dtype {tensor.dtype}; expected {expected}")
        expert = self.expert if tensor.ndim else None  # a scalar is that of all experts
        batch = expert[1:] if expert else ()
        order = -1 if self.transposed else 1
        check_shape(key, tensor, *[(*batch, *shape[::order]) for shape in shapes])
        tensor = tensor[expert[0]] if expert else tensor
        return (tensor.t() if self.transposed else tensor).reshape(shapes[0])


def quantized_matrices(paths: Iterable[str]) -> list[StoredMatrix]:
    """Reads only the files' headers. A matrix may be spread over several files."""
    from safetensors import safe_open

    parts: dict[tuple[str, bool], dict[str, tuple[str, Any]]] = defaultdict(dict)
    quantized = set()
    for path in paths:
        file = safe_open(path, framework="pt")
        for key in file.keys():  # noqa: SIM118
            if CALIBRATION.search(key):
                continue
            if stacked := _STACKED.fullmatch(key):
                name, part = stacked[1], _STACKED_PARTS.get(stacked[2], stacked[2])
            else:
                name, _, part = key.rpartition(".")
            parts[name, bool(stacked)][part] = (key, file)
            dtype = file.get_slice(key).get_dtype()
            narrow = dtype not in _PLAIN_DTYPES if part == "weight" else dtype.startswith("F8")
            if narrow or _QUANTIZED_PARTS.fullmatch(part):
                quantized.add((name, bool(stacked)))
    # What lies below a matrix, such as an adapter, is a part too, so that it is not overlooked.
    for (name, _), tensors in parts.items():
        owner = name
        while owner := owner.rpartition(".")[0]:
            if (owner, False) in quantized:
                parts[owner, False] |= {t[0][len(owner) + 1 :]: t for t in tensors.values()}
    return [
        StoredMatrix(name, parts[name, stacked], stacked) for name, stacked in sorted(quantized)
    ]


def _nbytes(header: Any) -> int:
    bits = re.search(r"\d+", header.get_dtype())
    return math.prod(header.get_shape()) * (int(bits[0]) if bits else 8) // 8
