"""The light ops on real tensors: allocate, check memory, and launch on the tensors' device.

Quantized tensors are their raw parts, with K last. `backend` is "triton" or "torch".
"""

from typing import Any

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.checks import check_offsets, check_range
from hybrid._core.device import on_device
from hybrid._core.formats import FORMATS, swizzled_shape
from hybrid._core.memory import check_memory
from hybrid._core.operands import INT32_MAX
from hybrid._core.settings import checking_indices


def _read(**tensors: Any) -> list[Any]:
    """The tensors, as memory that a kernel can read."""
    for name, tensor in tensors.items():
        if tensor is not None:
            check_memory(name, tensor, may_be_negated=True)
    return [tensor if tensor is None else tensor.resolve_neg() for tensor in tensors.values()]


def _launch(backend: str, name: str, first: Tensor, *rest: Any) -> Any:
    with on_device(first.device):
        return getattr(_backends.adapter(backend), name)(first, *rest)


def activation(x: Tensor, name: str | None, gate_interleave: int | None, backend: str) -> Tensor:
    return _launch(backend, "activation", *_read(x=x), ACTIVATIONS[name], gate_interleave)


def dactivation(
    grad: Tensor, x: Tensor, name: str | None, gate_interleave: int | None, backend: str
) -> Tensor:
    tensors = _read(grad=grad, x=x)
    return _launch(backend, "dactivation", *tensors, ACTIVATIONS[name], gate_interleave)


def cu_seqlens(lengths: Tensor, backend: str) -> Tensor:
    check_memory("lengths", lengths)
    if checking_indices():
        check_range("lengths", lengths, INT32_MAX)
        check_range("the sum of lengths", lengths.sum(0, keepdim=True), INT32_MAX)
    return _launch(backend, "cu_seqlens", lengths)


def route(topk_ids: Tensor, num_experts: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return _launch(backend, "route", *_read(topk_ids=topk_ids), num_experts)


def combine(y: Tensor, rows: Tensor, weights: Tensor | None, backend: str) -> Tensor:
    y, *others = _read(y=y, rows=rows, weights=weights)
    others = [t if t is None else t.contiguous() for t in others]
    return _launch(backend, "combine", y.contiguous(), *others)


def spread(grad: Tensor, rows: Tensor, weights: Tensor | None, count: int, backend: str) -> Tensor:
    """The transpose of `combine`, to `count` rows: each is its one token's row times its weight."""
    grad, rows, weights = _read(grad=grad, rows=rows, weights=weights)
    rows = rows.long()
    rows = rows.where((rows >= 0) & (rows < count), count)  # skipped choices land in a spare row
    if checking_indices() and (rows.flatten().bincount()[:count] > 1).any():
        raise ValueError("rows lists a row twice; expected distinct rows, for the gradient of y")
    choices = rows.new_full((count + 1,), -1)
    choices.scatter_(0, rows.flatten(), torch.arange(rows.numel(), device=rows.device))
    choices = choices[:count, None]
    if weights is not None:
        weights = torch.nn.functional.pad(weights.flatten(), (0, 1))[choices]
    return combine(grad, choices // max(rows.shape[1], 1), weights, backend)


def row_dots(x: Tensor, y: Tensor, rows: Tensor, backend: str) -> Tensor:
    return _launch(backend, "bias_dots", *_read(x=x, y=y, rows=rows))


def empty_parts(x: Tensor, format: str, *_: Any) -> list[Tensor]:
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in FORMATS[format].parts(x.shape)]


def quantize(x: Tensor, format: str, round_up: bool, backend: str) -> list[Tensor]:
    parts = empty_parts(x, format)
    _launch(backend, "quantize", *_read(x=x), FORMATS[format], round_up, *parts)
    return parts


def empty_values(data: Tensor, format: str, dtype: torch.dtype, *_: Any) -> Tensor:
    """A buffer for the values of `data`, in the same major order."""
    *batch, rows, width = data.shape
    k = width * FORMATS[format].element.per_byte
    if data.stride(-1) != 1 and data.stride(-2) == 1:
        return data.new_empty((*batch, k, rows), dtype=dtype).mT
    return data.new_empty((*batch, rows, k), dtype=dtype)


def dequantize(
    data: Tensor,
    format: str,
    dtype: torch.dtype,
    scales: Tensor,
    extra: Tensor | None,
    backend: str,
) -> Tensor:
    out, parts = (
        empty_values(data, format, dtype),
        {"scales": scales, "global_scale or zero_points": extra},
    )
    _launch(backend, "dequantize", out, *_read(data=data, **parts), FORMATS[format])
    return out


def empty_swizzled(scales: Tensor, cu_seqlens_m: Tensor | None, *_: Any) -> Tensor:
    groups = 1 if cu_seqlens_m is None else cu_seqlens_m.shape[0] - 1
    return scales.new_empty(swizzled_shape(scales.shape, groups))


def swizzle_scales(scales: Tensor, cu_seqlens_m: Tensor | None, backend: str) -> Tensor:
    out = empty_swizzled(*_read(scales=scales, cu_seqlens_m=cu_seqlens_m))
    _move_scales(scales, out, cu_seqlens_m, backend, inverse=False)
    return out


def unswizzle_scales(
    swizzled: Tensor, rows: int, cols: int, cu_seqlens_m: Tensor | None, backend: str
) -> Tensor:
    _read(swizzled=swizzled, cu_seqlens_m=cu_seqlens_m)
    allocate = swizzled.new_empty if cu_seqlens_m is None else swizzled.new_zeros
    out = allocate((*swizzled.shape[:-5], rows, cols))
    if not swizzled.is_contiguous() or swizzled.data_ptr() % 16:
        swizzled = swizzled.clone(memory_format=torch.contiguous_format)
    _move_scales(out, swizzled, cu_seqlens_m, backend, inverse=True)
    return out


def _move_scales(
    plain: Tensor, swizzled: Tensor, cu_seqlens_m: Tensor | None, backend: str, inverse: bool
) -> None:
    if cu_seqlens_m is not None and checking_indices():
        check_offsets("cu_seqlens_m", cu_seqlens_m, plain.shape[-2])
    _launch(backend, "swizzle", plain, swizzled, cu_seqlens_m, inverse)
