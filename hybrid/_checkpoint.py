"""`checkpoint_ops`: names hybrid's ops to selective activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch

from . import ops

# Not hybrid::gemm_into: recomputation would skip a saved op, and leave its output unwritten.
_CUSTOM_OPS: dict[Callable[..., Any], str] = {
    ops.gemm: "gemm",
    ops.gemm_act: "gemm",
    ops.gemm_dact: "gemm",
    ops.gemm_symmetric: "gemm",
    ops.grouped_mm: "gemm",
    ops.linear: "linear",
    ops.mlp: "mlp",
    ops.moe: "moe",
}


def checkpoint_ops(*functions: Callable[..., Any]) -> list[torch._ops.OpOverload]:
    """The operators that a selective checkpointing policy sees when `functions` run.

    Args:
        functions: layers or GEMM ops of `hybrid.ops`; by default all of them. The GEMM ops and
            `grouped_mm` share one operator.
    """
    for function in functions:
        if not callable(function) or function not in _CUSTOM_OPS:
            known = ", ".join(f"ops.{op.__name__}" for op in _CUSTOM_OPS)
            raise ValueError(f"functions holds {function!r}; expected any of {known}")
    names = dict.fromkeys(_CUSTOM_OPS[function] for function in functions or _CUSTOM_OPS)
    return [getattr(torch.ops.hybrid, name).default for name in names]
