"""The operations or bytes that a case needs, from its inputs and our result."""

from typing import Any

from hybrid import QuantizedTensor

from .case import Inputs
from .checks import tensors


def flops(x: Inputs, result: Any) -> float:
    """A symmetric product counts as a full one."""
    rows, depth = x["a_idx" if "a_idx" in x else "a"].shape[0], x["a"].shape[-1]
    return 2 * rows * depth * (x["b"].shape[-1] if "b" in x else rows)


def size(value: Any) -> int:
    if isinstance(value, QuantizedTensor):
        return value.data.nbytes + value.scales.nbytes
    return sum(tensor.nbytes for tensor in tensors(value))


def all_bytes(x: Inputs, result: Any) -> float:
    return sum(map(size, (*x.values(), result)))


def masked_bytes(x: Inputs, result: Any) -> float:
    used = int(x["masked_m"].sum()) / result.shape[:2].numel()
    return size(x["b"]) + used * (size(x["a"]) + result.nbytes)


def training_flops(x: Inputs, result: Any) -> float:
    rows = x["topk_ids"].numel() if "topk_ids" in x else len(x["x"])
    return 18 * rows * x["w2"].shape[-2:].numel()


def expert_bytes(x: Inputs, result: Any) -> float:
    return len(x["topk_ids"].unique()) * (size(x["w1"][0]) + size(x["w2"][0]))
