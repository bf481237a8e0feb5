"""Dequantization, on the raw parts of a `QuantizedTensor`, which have K last."""

import torch
from torch import Tensor

from ..dispatch import light_backend, quantizer
from ..formats import FORMATS
from ._checks import FLOATS
from ._modes import needs_grad, on_device, refuse_backward, traced


def dequantize(
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    history: Tensor | None,
    backend: str | None,
) -> Tensor:
    if dtype not in (*FLOATS, torch.float64):
        raise TypeError(f"dtype is {dtype!r}; expected torch.bfloat16, float16, float32 or float64")
    sources = (history, scales, global_scale)
    if needs_grad(*sources):
        scales = scales.detach()
        global_scale = None if global_scale is None else global_scale.detach()
    run = _registered if traced(data, scales, global_scale) else _dequantize
    computed = torch.float32 if dtype == torch.float64 else dtype
    values = run(data, scales, global_scale, format, computed, light_backend(data.device, backend))
    if computed != dtype:
        values = values.to(dtype)
    return refuse_backward("QuantizedTensor.dequantize", values, *sources)


def empty_values(data: Tensor, format: str, dtype: torch.dtype) -> Tensor:
    """A buffer for the values of `data`, in the same major order."""
    *batch, rows, width = data.shape
    k = width * FORMATS[format].element.per_byte
    if data.stride(-1) != 1 and data.stride(-2) == 1:
        return data.new_empty((*batch, k, rows), dtype=dtype).mT
    return data.new_empty((*batch, rows, k), dtype=dtype)


def _dequantize(
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    backend: str,
) -> Tensor:
    out = empty_values(data, format, dtype)
    with on_device(data.device):
        quantizer(backend).dequantize(out, data, scales, global_scale, FORMATS[format])
    return out


_registered = torch.library.custom_op("hybrid::dequantize", _dequantize, mutates_args=())
_registered.register_fake(
    lambda data, scales, global_scale, format, dtype, backend: empty_values(data, format, dtype)
)
