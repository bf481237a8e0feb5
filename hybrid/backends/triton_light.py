"""The light ops in Triton. Each plans once per shape, and runs on the current device."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from triton import cdiv

from ..activations import Activation
from ..triton_kernels import route as kernels
from ..triton_kernels.activation import activation_kernel
from ..triton_kernels.launch import VECTOR_BYTES, Launcher, multiple
from ..triton_kernels.layout import matrix_layout
from .triton_activations import ACTIVATIONS
from .triton_layouts import Matrices

_PLANS = 1024  # kept per op
_FEW_CHOICES = 2048  # up to here, comparing all pairs takes less time than three more launches


def _flatten(x: torch.Tensor) -> torch.Tensor:
    """A 2-D view, or a copy if the leading dimensions have no common stride."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1] if x.dim() else 1)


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


@lru_cache(_PLANS)
def _plan_cu_seqlens(device: int, dtype: torch.dtype, groups: int, stride: int) -> Launcher:
    return Launcher(kernels.cu_seqlens_kernel, (1,), groups, stride)


def cu_seqlens(lengths: torch.Tensor) -> torch.Tensor:
    groups, device = lengths.shape[0], lengths.get_device()
    offsets = lengths.new_empty(groups + 1, dtype=torch.int32)
    _plan_cu_seqlens(device, lengths.dtype, groups, lengths.stride(0))(lengths, offsets)
    return offsets


@lru_cache(_PLANS)
def _plan_route(device: int, ids: Matrices, experts: int) -> Callable[..., None]:
    """A function of the ids, and of the offsets, `a_idx` and rows that it fills."""
    (tokens, per_token), (token_stride, choice_stride) = ids.shape, ids.strides
    total = tokens * per_token
    choices = kernels.Choices(total, max(per_token, 1), token_stride, choice_stride, experts)
    if total <= _FEW_CHOICES:
        programs = cdiv(total + experts + 1, kernels.QUERIES.value)
        return Launcher(kernels.route_few_kernel, (programs,), choices)

    span = cdiv(total, kernels.SPANS.value * kernels.CHUNK.value) * kernels.CHUNK.value
    spans = cdiv(total, span)
    rank = Launcher(kernels.rank_kernel, (spans,), choices, span)
    programs = cdiv(experts, kernels.EXPERTS.value)
    sum_spans = Launcher(kernels.sum_spans_kernel, (programs,), spans, experts)
    sum_experts = _plan_cu_seqlens(device, torch.int32, experts, 1)
    place = Launcher(kernels.place_kernel, (cdiv(total, kernels.PLACED.value),), choices, span)

    def run(
        ids: torch.Tensor, offsets: torch.Tensor, a_idx: torch.Tensor, rows: torch.Tensor
    ) -> None:
        counts, totals = offsets.new_empty(spans, experts), offsets.new_empty(experts)
        rank(ids, counts, rows)
        sum_spans(counts, totals)
        sum_experts(totals, offsets)
        place(ids, counts, offsets, a_idx, rows)

    return run


def route(
    topk_ids: torch.Tensor, num_experts: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    ids, device = _flatten(topk_ids), topk_ids.get_device()
    rows = ids.new_empty(topk_ids.shape, dtype=torch.int32)
    offsets, a_idx = rows.new_empty(num_experts + 1), rows.new_empty(rows.numel())
    _plan_route(device, Matrices.of(ids), num_experts)(ids, offsets, a_idx, rows)
    return offsets, a_idx, rows
