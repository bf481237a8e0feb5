"""How `linear`, `mlp` and `moe` check their arguments and lay out their activations."""

from typing import Any

import torch
from torch import Tensor

from .._settings import forced_backend
from ..activations import ACTIVATIONS
from ..quantized import QuantizedTensor
from ._checks import FLOATS, check_activation, check_gate_width, check_shape, check_tensor
from ._gemm_quantized import check_direction
from ._layer import Options

_TMA_ALIGNMENT = 16  # bytes


def checked_options(activation: Any, gate_interleave: Any, backend: str | None) -> Options:
    check_activation(activation, gate_interleave)
    return Options(activation, gate_interleave, forced_backend(backend))


def check_input(x: Any) -> None:
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected at least one dimension")


def check_projection(
    x: Tensor, names: tuple[str, str], weight: Any, bias: Any, shape: tuple[int | None, ...]
) -> None:
    """Checks a weight of `shape`, in which None is any size, and its bias."""
    if isinstance(weight, QuantizedTensor):
        check_tensor(names[0], weight._data, (torch.uint8,), x.device, len(shape))
        check_direction(names[0], weight, k_dim=-1)
    else:
        check_tensor(names[0], weight, (x.dtype,), x.device, len(shape))
    sizes = [got if size is None else size for size, got in zip(shape, weight.shape, strict=True)]
    check_shape(names[0], weight, sizes)
    if bias is not None:
        check_tensor(names[1], bias, FLOATS, x.device)
        check_shape(names[1], bias, sizes[:-1])


def activated_width(name: str, weight: Any, options: Options) -> int:
    """The width of the activation of ``x @ weight.mT``."""
    activation = ACTIVATIONS[options.activation]
    return check_gate_width(f"x @ {name}.T", weight.shape[-2], activation, options.gate_interleave)


def as_rows(x: Tensor) -> Tensor:
    """(..., N) as (rows, N)."""
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


def unflatten_like(out: Tensor, x: Tensor) -> Tensor:
    """(rows, N) with the leading dimensions of `x`."""
    return out if x.ndim == 2 else out.view(*x.shape[:-1], out.shape[1])


def _has_tuned_rows(x: Tensor) -> bool:
    (row_stride, col_stride), step = x.stride(), _TMA_ALIGNMENT // x.itemsize
    aligned = row_stride % step == 0 and x.storage_offset() % step == 0
    return col_stride == 1 and row_stride >= x.shape[1] and aligned


def row_major(x: Tensor) -> Tensor:
    """The matrix `x`, copied if the tuned kernels could not read it by rows.

    The gradient of a sum has stride 0, for example. One pass costs less than a slower GEMM.
    """
    if _has_tuned_rows(x):
        return x
    if x.shape[1] * x.itemsize % _TMA_ALIGNMENT:  # no plain copy is aligned either
        return x.contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def addressable(x: Tensor) -> Tensor:
    """As `row_major`, for a dense GEMM, which is as fast on a column-major matrix."""
    return x if x.stride(0) == 1 and _has_tuned_rows(x.T) else row_major(x)
