"""Moves values between tokens and expert-sorted rows, in plain PyTorch.

``rows`` is (T, k), as `ops.route` returns it. Every index tensor but `ids` comes from that op and
is trusted. ``triton_kernels.rows`` has the same functions for GPUs.
"""

import torch


def _take(values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """``values[rows]`` in fp32, where row -1 is zeros."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])])[rows].float()


def combine(y: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """For each token, the sum of its rows of `y`, each times its entry of the (T, k) `weights`."""
    chosen = _take(y, rows)
    if weights is not None:
        chosen *= weights.where(rows >= 0, 0)[..., None]
    return chosen.sum(1).to(y.dtype)


def sort_weights(weights: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    """The fp32 weight of each of `count` sorted rows. Unused rows are left uninitialised."""
    out = weights.new_empty(count + 1, dtype=torch.float32)  # skipped choices land in the last
    out[rows] = weights.float()
    return out[:count]


def unsort(values: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Each choice's entry of `values`, which has one per sorted row, or 0 for a skipped choice."""
    return _take(values, rows).to(dtype)


def bias_dots(x: torch.Tensor, bias: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """``x[t] · bias[ids[t, j]]`` in fp32, or 0 for an id out of range."""
    chosen = (ids >= 0) & (ids < len(bias))
    dots = (x.float() @ bias.float().T).gather(1, ids.where(chosen, 0).long())
    return dots.where(chosen, 0)


def group_sums(
    x: torch.Tensor, cu_seqlens: torch.Tensor, idx: torch.Tensor | None, scale: torch.Tensor | None
) -> torch.Tensor:
    """The (G, N) fp32 sums of each group's rows of ``scale[:, None] * x[idx]``."""
    bounds = cu_seqlens.tolist()
    out = x.new_empty(len(bounds) - 1, x.shape[1], dtype=torch.float32)
    for group, span in enumerate(map(slice, bounds, bounds[1:])):
        values = (x[span] if idx is None else x[idx[span]]).float()
        out[group] = (values if scale is None else values * scale[span, None]).sum(0)
    return out
