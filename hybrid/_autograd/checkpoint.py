"""`checkpoint_ops`: names hybrid's ops to selective activation checkpointing."""

from collections.abc import Callable
from typing import Any

import torch

# By op, its operator. Not hybrid::gemm_into: recomputation would skip a saved call of that, and
# leave its output unwritten.
_GEMMS = ("gemm", "gemm_act", "gemm_dact", "gemm_symmetric", "grouped_mm")
_OPERATORS = {**dict.fromkeys(_GEMMS, "gemm"), "linear": "linear", "mlp": "mlp", "moe": "moe"}


def checkpoint_ops(*functions: Callable[..., Any]) -> list[Any]:
    """The operators that a selective checkpointing policy sees when `functions` run.

    Args:
        functions: layers or GEMM ops of `hybrid.ops`; by default all of them. The GEMM ops and
            `grouped_mm` share one operator.
    """
    for function in functions:
        ours = getattr(function, "__module__", "").startswith("hybrid.ops.")
        if not ours or function.__name__ not in _OPERATORS:
            known = ", ".join(f"ops.{name}" for name in _OPERATORS)
            raise ValueError(f"functions holds {function!r}; expected any of {known}")
    names = [_OPERATORS[function.__name__] for function in functions] or _OPERATORS.values()
    return [getattr(torch.ops.hybrid, name).default for name in dict.fromkeys(names)]
