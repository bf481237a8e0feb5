"""The index tensors of grouped GEMMs, built on the device, and the way back to tokens."""

from torch import Tensor

from hybrid._autograd import light
from hybrid._core.checks import check_count, check_shape, check_tensor
from hybrid._core.operands import FLOATS, INDICES, INT32_MAX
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


def combine(
    y: Tensor, rows: Tensor, weights: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """The sum over j of ``weights[:, j, None] * y[rows[:, j]]``, which undoes `route`.

    It is summed in fp32 and returned in y's dtype. Differentiable in `y` and `weights`.

    Args:
        y: (R, N), a row for each choice that has an expert.
        rows: (T, k), int32 or int64. An entry outside [0, R) adds nothing. For the gradient of
            `y`, no row may be listed twice.
        weights: (T, k), in bf16, fp16 or fp32. By default all are 1.
    """
    check_tensor("y", y, FLOATS, ndim=2)
    check_tensor("rows", rows, INDICES, y.device, 2)
    if weights is not None:
        check_tensor("weights", weights, FLOATS, y.device)
        check_shape("weights", weights, rows.shape)
    return light.combine(y, rows, weights, light_backend(y.device, backend))


def check_choices(topk_ids: Tensor) -> None:
    check_tensor("topk_ids", topk_ids, INDICES, ndim=2)
    if topk_ids.numel() > INT32_MAX:
        raise ValueError(f"topk_ids has {topk_ids.numel()} elements; expected at most {INT32_MAX}")
