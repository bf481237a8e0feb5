"""The index tensors of grouped GEMMs, built on the device."""

import torch
from torch import Tensor

from .._settings import checking_indices
from ..dispatch import light_backend
from ._checks import INDICES, check_count, check_range, check_tensor
from ._light import run_light
from ._modes import traced

_INT32_MAX = 2**31 - 1


def cu_seqlens(lengths: Tensor, *, backend: str | None = None) -> Tensor:
    """The (G+1,) int32 boundaries of groups of these (G,) lengths, starting at 0."""
    check_tensor("lengths", lengths, INDICES, ndim=1)
    run = _registered_cu_seqlens if traced(lengths) else _cu_seqlens
    return run(lengths, light_backend(lengths.device, backend))


def route(
    topk_ids: Tensor, num_experts: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the (T, k) choices of experts, stably. Returns int32 ``(cu_seqlens, a_idx, rows)``.

    cu_seqlens (num_experts+1,) bounds each expert's sorted rows, and a_idx (T*k,) is each sorted
    row's token. rows (T, k) is each choice's sorted row, or -1 for an id outside [0, num_experts).
    Such ids are skipped, which leaves a tail of -1 in a_idx.
    """
    check_tensor("topk_ids", topk_ids, INDICES, ndim=2)
    check_count("num_experts", num_experts, 1)
    if topk_ids.numel() > _INT32_MAX:
        raise ValueError(f"topk_ids has {topk_ids.numel()} elements; expected at most {_INT32_MAX}")
    run = _registered_route if traced(topk_ids) else _route
    return run(topk_ids, num_experts, light_backend(topk_ids.device, backend))


def _cu_seqlens(lengths: Tensor, backend: str) -> Tensor:
    if checking_indices():
        check_range("lengths", lengths, _INT32_MAX)
        check_range("the sum of lengths", lengths.sum(0, keepdim=True), _INT32_MAX)
    return run_light(backend, "cu_seqlens", lengths)


def _route(topk_ids: Tensor, num_experts: int, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    return run_light(backend, "route", topk_ids, num_experts)


_registered_cu_seqlens = torch.library.custom_op("hybrid::cu_seqlens", _cu_seqlens, mutates_args=())
_registered_route = torch.library.custom_op("hybrid::route", _route, mutates_args=())


@_registered_cu_seqlens.register_fake
def _(lengths: Tensor, backend: str) -> Tensor:
    return lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int32)


@_registered_route.register_fake
def _(topk_ids: Tensor, num_experts: int, backend: str) -> tuple[Tensor, ...]:
    shapes = ((num_experts + 1,), (topk_ids.numel(),), topk_ids.shape)
    return tuple(topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
