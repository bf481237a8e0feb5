"""Activations on their own, on the current device. Each op plans once per shape."""

import math
from functools import lru_cache
from typing import Any

import torch
import triton
from triton import cdiv

from hybrid._core import activations
from hybrid._core.activations import Activation
from hybrid.triton_kernels.activation import MATHS, activation_kernel
from hybrid.triton_kernels.internals import settle_cache_key
from hybrid.triton_kernels.launch import VECTOR_BYTES, Launcher, multiple
from hybrid.triton_kernels.layout import matrix_layout

from .layouts import Matrices

_PLANS = 1024


class _Jitted(dict[str | None, Any]):
    def __missing__(self, name: str | None) -> Any:
        function = activations.ACTIVATIONS[name].bound(MATHS, triton.jit)
        settle_cache_key(function)
        return self.setdefault(name, function)


ACTIVATIONS = _Jitted()  # by name, as kernels take them for a constexpr argument


def _flatten(x: torch.Tensor) -> torch.Tensor:
    """A 2-D view, or a copy if the leading dimensions have no common stride."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@lru_cache(_PLANS)
def _plan_activation(
    device: int, x: Matrices, grad: Matrices | None, activation: Activation, interleave: int | None
) -> Launcher:
    rows, cols = x.shape
    width = cols // 2 if activation.gated else cols
    out_cols = cols if grad else width
    wide = width >= 256 and x.strides[1] == 1
    block_rows, block_units = (8, 256) if wide else (32, 64)
    return Launcher(
        activation_kernel,
        (cdiv(rows, block_rows) * cdiv(width, block_units),),
        x.layout(),
        grad and grad.layout(),
        matrix_layout(rows, out_cols, 0, out_cols, 1, x.dtype.itemsize),
        multiple(width, VECTOR_BYTES // x.dtype.itemsize),
        ACTIVATIONS[activation.name],
        activation.gated,
        interleave if activation.gated else None,
        block_rows,
        block_units,
        aligned={"out", *(name for name, t in (("x", x), ("grad", grad)) if t and t.aligned)},
    )


def activation(
    x: torch.Tensor, activation: Activation, gate_interleave: int | None
) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2) if activation.gated else x.shape)
    x, device = _flatten(x), x.get_device()
    _plan_activation(device, Matrices.of(x), None, activation, gate_interleave)(x, None, out)
    return out


def dactivation(
    grad: torch.Tensor, x: torch.Tensor, activation: Activation, gate_interleave: int | None
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    x, grad, device = _flatten(x), _flatten(grad), x.get_device()
    launch = _plan_activation(
        device, Matrices.of(x), Matrices.of(grad), activation, gate_interleave
    )
    launch(x, grad, out)
    return out
