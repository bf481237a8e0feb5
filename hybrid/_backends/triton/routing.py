"""Routing and the moves between tokens and rows, on the current device.

The token count is a run-time argument of every kernel here, so a new one plans nothing.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hybrid._core.memory import empty_matrix, empty_vector
from hybrid.triton_kernels import route as sorting
from hybrid.triton_kernels import rows as moving
from hybrid.triton_kernels.launch import VECTOR_BYTES, Launcher, multiple
from hybrid.triton_kernels.schedule import HEIGHTS

_FEW_CHOICES = 2048  # up to here, comparing all pairs takes less time than three more launches
_CHOICES = 512  # per program, in the kernels that move one number for each choice
_COMBINED_COLS, _COMBINED_AT_ONCE = 1024, 4
_SUMMED_ROWS, _SUMMED_COLS = 128, 64
_ZEROING_PROGRAMS = 512
_HEIGHTS, _QUERIES = HEIGHTS.value, sorting.QUERIES.value


def _cdiv(x: int, y: int) -> int:
    return -(-x // y)  # Triton's takes a microsecond


def _kernel(kernel: Any, *constants: int, **options: Any) -> Callable[..., None]:
    """``launch(programs, tensors, *integers)``, specialised on dtypes and alignments."""

    @cache
    def launcher(device: int, kinds: tuple[Any, ...], *integer_types: type) -> Launcher:
        names = zip(kernel.arg_names, kinds, strict=False)
        aligned = {name for name, kind in names if kind and not kind[1]}
        return Launcher(kernel, None, *constants, aligned=aligned, **options)

    def launch(programs: int, tensors: tuple[Any, ...], *integers: Any) -> None:
        kinds = [t if t is None else (t.dtype, t.data_ptr() % VECTOR_BYTES > 0) for t in tensors]
        specialised = launcher(tensors[0].get_device(), tuple(kinds), *map(type, integers))
        specialised(programs, *tensors, *integers)

    return launch


_cu_seqlens = _kernel(sorting.cu_seqlens_kernel)
_schedule_groups = _kernel(sorting.schedule_groups_kernel)
_route_few = _kernel(sorting.route_few_kernel)
_rank = _kernel(sorting.rank_kernel)
_sum_spans = _kernel(sorting.sum_spans_kernel)
_place = _kernel(sorting.place_kernel)
_combine = _kernel(moving.combine_kernel, _COMBINED_COLS, _COMBINED_AT_ONCE, launch_pdl=True)
_zero_outside = _kernel(moving.zero_outside_kernel, 1024)
_sort_weights = _kernel(moving.sort_weights_kernel, _CHOICES)
_unsort = _kernel(moving.unsort_kernel, _CHOICES)
_bias_dots = _kernel(moving.bias_dots_kernel, 1024, num_warps=2)
_group_sums = _kernel(moving.group_sums_kernel, _SUMMED_ROWS, _SUMMED_COLS, num_warps=8)


def cu_seqlens(lengths: Tensor) -> Tensor:
    offsets = empty_vector(lengths, len(lengths) + 1, torch.int32)
    _cu_seqlens(1, (lengths, offsets, None), len(lengths), lengths.stride(0))
    return offsets


def schedule_groups(cu_seqlens: Tensor, rows: int, table: Tensor) -> Tensor:
    size = cu_seqlens.shape[0]
    offsets = empty_vector(cu_seqlens, size, torch.int32)
    _schedule_groups(_HEIGHTS, (cu_seqlens, offsets, table), size - 1, cu_seqlens.stride(0), rows)
    return offsets


def zero_outside(x: Tensor, cu_seqlens: Tensor) -> None:
    rows, groups = x.shape[0], cu_seqlens.shape[0] - 1
    _zero_outside(min(rows, _ZEROING_PROGRAMS), (x, cu_seqlens), groups, rows, _width(x))


def route(
    topk_ids: Tensor,
    num_experts: int,
    table: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, top_k = topk_ids.shape
    total, counters = tokens * top_k, 1 if table is None else _HEIGHTS
    token_stride, choice_stride = topk_ids.stride()
    mapped = 0
    if expert_map is not None:
        expert_map, mapped = expert_map.contiguous(), expert_map.shape[0]
    choices = sorting.Choices(total, top_k or 1, token_stride, choice_stride, num_experts, mapped)
    offsets = empty_vector(topk_ids, num_experts + 1, torch.int32)
    a_idx = empty_vector(topk_ids, total, torch.int32)
    rows = empty_matrix(topk_ids, tokens, top_k, torch.int32)
    if total <= _FEW_CHOICES:
        programs = counters + _cdiv(total, _QUERIES)
        _route_few(programs, (topk_ids, expert_map, offsets, table, a_idx, rows), choices)
        return offsets, a_idx, rows

    span = _cdiv(total, sorting.SPANS.value * sorting.CHUNK.value) * sorting.CHUNK.value
    spans = _cdiv(total, span)
    counts = empty_matrix(topk_ids, spans, num_experts, torch.int32)
    totals = empty_vector(topk_ids, num_experts, torch.int32)
    _rank(spans, (topk_ids, expert_map, counts, rows), choices, span)
    _sum_spans(_cdiv(num_experts, sorting.EXPERTS.value), (counts, totals), spans, num_experts)
    _cu_seqlens(counters, (totals, offsets, table), num_experts, 1)
    programs = _cdiv(total, sorting.PLACED.value)
    _place(programs, (topk_ids, expert_map, counts, offsets, a_idx, rows), choices, span)
    return offsets, a_idx, rows


def _width(x: Tensor) -> int:
    """The length of a row, marked if that allows whole vectors to be loaded."""
    return multiple(x.shape[1], VECTOR_BYTES // x.itemsize)


def combine(y: Tensor, rows: Tensor, weights: Tensor | None, out: Tensor | None = None) -> Tensor:
    (tokens, top_k), width = rows.shape, _width(y)
    if out is None:
        out = empty_matrix(y, tokens, int(width), y.dtype)
    programs = tokens * _cdiv(width, _COMBINED_COLS)
    _combine(programs, (y, rows, weights, out), y.shape[0], top_k, width)
    return out


def sort_weights(weights: Tensor, rows: Tensor, count: int) -> Tensor:
    out = empty_vector(weights, count, torch.float32)
    _sort_weights(_cdiv(rows.numel(), _CHOICES), (weights, rows, out), rows.numel())
    return out


def unsort(values: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    out = empty_matrix(values, rows.shape[0], rows.shape[1], dtype)
    _unsort(_cdiv(rows.numel(), _CHOICES), (values, rows, out), rows.numel())
    return out


def bias_dots(x: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    out = x.new_empty(ids.shape, dtype=torch.float32)
    tensors = (x.contiguous(), bias.contiguous(), ids.contiguous(), out)
    _bias_dots(ids.numel(), tensors, ids.shape[1], len(bias), _width(x))
    return out


def group_sums(x: Tensor, cu_seqlens: Tensor, idx: Tensor | None, scale: Tensor | None) -> Tensor:
    groups, width = len(cu_seqlens) - 1, x.shape[1]
    out = x.new_empty(groups, width, dtype=torch.float32)
    tensors = (x.contiguous(), cu_seqlens, idx, scale, out)
    _group_sums(groups * _cdiv(width, _SUMMED_COLS), tensors, _width(x))
    return out
