"""The index tensors of grouped GEMMs, built on the device."""

from torch import Tensor

from hybrid._autograd import light
from hybrid._core.checks import check_count, check_tensor
from hybrid._core.operands import INDICES, INT32_MAX
from hybrid._plan.dispatch import light_backend


def cu_seqlens(lengths: Tensor, *, backend: str | None = None) -> Tensor:
    """The (G+1,) int32 boundaries of groups of these (G,) lengths, starting at 0."""
    check_tensor("lengths", lengths, INDICES, ndim=1)
    return light.cu_seqlens(lengths, light_backend(lengths.device, backend))


def route(
    topk_ids: Tensor, num_experts: int, *, backend: str | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the (T, k) choices of experts, stably. Returns int32 ``(cu_seqlens, a_idx, rows)``.

    cu_seqlens (num_experts+1,) bounds each expert's sorted rows, and a_idx (T*k,) is each sorted
    row's token. rows (T, k) is each choice's sorted row, or -1 for an id outside [0, num_experts).
    Such ids are skipped, which leaves a tail of -1 in a_idx.
    """
    check_choices(topk_ids)
    check_count("num_experts", num_experts, 1)
    return light.route(topk_ids, num_experts, light_backend(topk_ids.device, backend))


def check_choices(topk_ids: Tensor) -> None:
    check_tensor("topk_ids", topk_ids, INDICES, ndim=2)
    if topk_ids.numel() > INT32_MAX:
        raise ValueError(f"topk_ids has {topk_ids.numel()} elements; expected at most {INT32_MAX}")
