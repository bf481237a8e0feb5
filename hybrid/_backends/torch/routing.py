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


def schedule_groups(cu_seqlens: Tensor, rows: int, table: Tensor) -> Tensor:
    """A caller's offsets as every GEMM reads them, in int32. Like `route`, it fills the table."""
    table.zero_()
    return cu_seqlens.long().clamp(0, rows).cummax(0).values.int()


def zero_outside(x: Tensor, cu_seqlens: Tensor) -> None:
    """Zeroes the rows of the contiguous x that lie outside every group."""
    rows = torch.arange(len(x), device=x.device)[:, None]
    x.masked_fill_((rows < cu_seqlens[0]) | (rows >= cu_seqlens[-1]), 0)


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """``expert_map[ids]``, with -1 for an id outside it."""
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return torch.nn.functional.pad(expert_map, (0, 1), value=-1)[ids.where(known, len(expert_map))]


def route(
    topk_ids: Tensor,
    num_experts: int,
    table: Tensor | None = None,
    expert_map: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """As `ops.route`. It also fills the schedule table, which this backend's GEMM does not read."""
    ids = local_ids(topk_ids, expert_map).flatten().long()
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


def combine(y: Tensor, rows: Tensor, weights: Tensor | None, out: Tensor | None = None) -> Tensor:
    """For each token, the sum of its rows of `y`, each times its entry of the (T, k) `weights`.

    A row outside y adds nothing. All tensors are contiguous.
    """
    chosen = gather(y, rows)
    if weights is not None:
        chosen *= weights.where((rows >= 0) & (rows < len(y)), 0)[..., None]
    return chosen.sum(1).to(y.dtype) if out is None else out.copy_(chosen.sum(1))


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
    dots = gather(bias, ids).mul_(x[:, None]).sum(-1)
    return dots.where((ids >= 0) & (ids < len(bias)), 0).contiguous()


def group_sums(x: Tensor, cu_seqlens: Tensor, idx: Tensor | None, scale: Tensor | None) -> Tensor:
    """The (G, N) fp32 sums of each group's rows of ``scale[:, None] * x[idx]``."""
    bounds = cu_seqlens.tolist()
    out = x.new_empty(len(bounds) - 1, x.shape[1], dtype=torch.float32)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        values = (x[span] if idx is None else x[idx[span]]).float()
        out[group] = (values if scale is None else values * scale[span, None]).sum(0)
    return out
