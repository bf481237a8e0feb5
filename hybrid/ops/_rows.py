"""Finds the functions that move values between tokens and expert-sorted rows."""

from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..dispatch import light_backend, recording

_MODULES = {"torch": "..backends.torch_rows", "triton": "..triton_kernels.rows"}


@cache
def _load(backend: str) -> Any:
    return import_module(_MODULES[backend], __package__)


def row_kernels(device: torch.device, backend: str | None) -> Any:
    """The module `torch_rows`, which documents the functions, or its Triton twin."""
    name = light_backend(device, backend)
    # `explain` has now noted the choice, and its fake tensors must not reach a kernel.
    return _load(name if recording.get() is None else "torch")
