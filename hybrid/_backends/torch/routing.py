"""Sorts a router's choices, and moves values between tokens and expert-sorted rows.

``rows`` is (T, k), as `ops.route` returns it. Every index tensor but `ids` comes from that op and
is trusted.
"""

import torch
from torch import Tensor


def cu_seqlens(lengths: Tensor) -> Tensor:
    limit = torch.iinfo(torch.int32).max
    ends = lengths.clamp(0, limit).cumsum(0).clamp(max=limit)
    return torch.nn.functional.pad(ends, (1, 0)).int()


def route(
    topk_ids: Tensor, num_experts: int, table: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """As `ops.route`. It also fills the schedule table, which this backend's GEMM does not read."""
    ids = topk_ids.flatten().long()
    valid = (ids >= 0) & (ids < num_experts)
    experts, choices = torch.where(valid, ids, num_experts).sort(stable=True)
    boundaries = torch.searchsorted(experts, torch.arange(num_experts + 1, device=ids.device))
    rows = torch.where(valid, choices.argsort(), -1)
    tokens = torch.where(experts < num_experts, choices // max(topk_ids.shape[1], 1), -1)
    if table is not None:
        table.zero_()
    return boundaries.int(), tokens.int(), rows.int().view(topk_ids.shape)


def gather(values: Tensor, index: Tensor) -> Tensor:
    """``values[index]`` in fp32, with zeros for an index outside it."""
    if len(values) == 0:
        return values.new_zeros(*index.shape, *values.shape[1:], dtype=torch.float32)
    clamped = index.long().clamp(0, len(values) - 1)
    outside = (clamped != index).reshape(*index.shape, *[1] * (values.ndim - 1))
    return values[clamped].float().masked_fill(outside, 0)


def combine(y: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    """For each token, the sum of its rows of `y`, each times its entry of the (T, k) `weights`."""
    chosen = gather(y, rows)
    if weights is not None:
        chosen *= weights.where(rows >= 0, 0)[..., None]
    return chosen.sum(1).to(y.dtype)


def sort_weights(weights: Tensor, rows: Tensor, count: int) -> Tensor:
    """The fp32 weight of each of `count` sorted rows. Unused rows are left uninitialised."""
    out = weights.new_empty(count + 1, dtype=torch.float32)  # skipped choices land in the last
    out[rows] = weights.float()
    return out[:count]


def unsort(values: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    """Each choice's entry of `values`, which has one per sorted row, or 0 for a skipped choice."""
    return gather(values, rows).to(dtype)


def bias_dots(x: Tensor, bias: Tensor, ids: Tensor) -> Tensor:
    """``x[t] · bias[ids[t, j]]`` in fp32, or 0 for an id out of range."""
    chosen = (ids >= 0) & (ids < len(bias))
    dots = (x.float() @ bias.float().T).gather(1, ids.where(chosen, 0).long())
    return dots.where(chosen, 0)


def group_sums(x: Tensor, cu_seqlens: Tensor, idx: Tensor | None, scale: Tensor | None) -> Tensor:
    """The (G, N) fp32 sums of each group's rows of ``scale[:, None] * x[idx]``."""
    bounds = cu_seqlens.tolist()
    out = x.new_empty(len(bounds) - 1, x.shape[1], dtype=torch.float32)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        values = (x[span] if idx is None else x[idx[span]]).float()
        out[group] = (values if scale is None else values * scale[span, None]).sum(0)
    return out
