"""One-byte scales in M32x4, the layout that Blackwell's block-scaled MMAs read."""

import math

import torch
from torch import Tensor

from hybrid._autograd import light
from hybrid._autograd.modes import refuse_backward, refuse_transforms
from hybrid._core.checks import check_count, check_shape, check_tensor
from hybrid._core.formats import E4M3, E8M0, swizzled_shape
from hybrid._core.operands import INDICES
from hybrid._plan.dispatch import light_backend

_BYTES = (torch.uint8, E8M0.native, E4M3.native)


def swizzle_scales(
    scales: Tensor, *, cu_seqlens_m: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """(..., rows, cols) scales as (..., ⌈rows/128⌉, ⌈cols/4⌉, 32, 4, 4), padded with zeros.

    Scale (r, c) goes to ``[..., r // 128, c // 4, r % 32, r // 32 % 4, c % 4]``.

    Args:
        scales: uint8, e8m0 or e4m3. The result has the same dtype.
        cu_seqlens_m: the (G+1,) boundaries of groups of rows in 2-D scales. Each group is then
            swizzled on its own, and group g starts at index ``cu_seqlens_m[g] // 128 + g`` of the
            first dimension, which has ⌈rows/128⌉ + G - 1 entries.
    """
    refuse_transforms()
    check_tensor("scales", scales, _BYTES)
    if scales.ndim < 2:
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected at least 2 dimensions")
    _check_groups(cu_seqlens_m, scales.shape[:-2], scales.device)
    backend = light_backend(scales.device, backend)
    out = light.swizzle_scales(scales.view(torch.uint8), cu_seqlens_m, backend)
    return refuse_backward("ops.swizzle_scales", out.view(scales.dtype), scales)


def unswizzle_scales(
    swizzled: Tensor,
    rows: int,
    cols: int,
    *,
    cu_seqlens_m: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The (..., rows, cols) scales that `swizzle_scales` was given.

    `swizzled` may also be the flat bytes of one matrix. Rows outside every group are zero.
    """
    refuse_transforms()
    check_tensor("swizzled", swizzled, _BYTES)
    check_count("rows", rows, 0)
    check_count("cols", cols, 0)
    batch = swizzled.shape[:-5]
    _check_groups(cu_seqlens_m, batch, swizzled.device)
    groups = 1 if cu_seqlens_m is None else cu_seqlens_m.shape[0] - 1
    shape = swizzled_shape((*batch, rows, cols), groups)
    check_shape("swizzled", swizzled, shape, (math.prod(shape[-5:]),))
    raw = swizzled.view(torch.uint8).reshape(shape)
    backend = light_backend(swizzled.device, backend)
    out = light.unswizzle_scales(raw, rows, cols, cu_seqlens_m, backend)
    return refuse_backward("ops.unswizzle_scales", out.view(swizzled.dtype), swizzled)


def _check_groups(cu_seqlens_m: Tensor | None, batch: torch.Size, device: torch.device) -> None:
    if cu_seqlens_m is None:
        return
    check_tensor("cu_seqlens_m", cu_seqlens_m, INDICES, device, ndim=1)
    if cu_seqlens_m.shape[0] < 2:
        raise ValueError(
            f"cu_seqlens_m has shape {tuple(cu_seqlens_m.shape)}; expected (G+1,), G > 0"
        )
    if len(batch):
        raise ValueError(
            f"cu_seqlens_m is given with a batch of {tuple(batch)}; expected one matrix"
        )
