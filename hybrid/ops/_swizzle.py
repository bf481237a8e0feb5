"""One-byte scales in M32x4, the layout that Blackwell's block-scaled MMAs read."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._settings import checking_indices
from ..dispatch import light_backend, quantizer
from ..formats import E4M3, E8M0
from ._checks import INDICES, check_count, check_range, check_shape, check_tensor
from ._modes import on_device, refuse_backward, traced

_BYTES = (torch.uint8, E8M0.native, E4M3.native)
_ATOM = (32, 4, 4)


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
    check_tensor("scales", scales, _BYTES)
    if scales.ndim < 2:
        raise ValueError(f"scales has shape {tuple(scales.shape)}; expected at least 2 dimensions")
    _check_groups(cu_seqlens_m, scales.shape[:-2], scales.device)
    run = _registered_swizzle if traced(scales, cu_seqlens_m) else _swizzle
    out = run(scales.view(torch.uint8), cu_seqlens_m, light_backend(scales.device, backend))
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
    check_tensor("swizzled", swizzled, _BYTES)
    check_count("rows", rows, 0)
    check_count("cols", cols, 0)
    batch = swizzled.shape[:-5]
    _check_groups(cu_seqlens_m, batch, swizzled.device)
    strips, atoms = _extents(rows, cols, cu_seqlens_m)
    shape = (*batch, strips, atoms, *_ATOM)
    check_shape("swizzled", swizzled, shape, (strips * atoms * 512,))
    run = _registered_unswizzle if traced(swizzled, cu_seqlens_m) else _unswizzle
    raw = swizzled.view(torch.uint8).reshape(shape)
    out = run(raw, rows, cols, cu_seqlens_m, light_backend(swizzled.device, backend))
    return refuse_backward("ops.unswizzle_scales", out.view(swizzled.dtype), swizzled)


_kept: WeakKeyDictionary[Any, dict[Any, tuple[int, Tensor]]] = WeakKeyDictionary()


def swizzled_once(scales: Tensor, backend: str) -> Tensor:
    """A weight's raw scales, swizzled, and kept until they are written to or freed.

    Copies are filed under the scales' storage, so every view of a weight finds them, even inside
    a custom op. A stream has its own, since it may not wait for another's.
    """
    # Neither an inference tensor nor a graph's replay would notice a write.
    if scales.is_inference() or (scales.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _swizzle(scales, None, backend)
    stream = torch.cuda.current_stream(scales.device).cuda_stream if scales.is_cuda else None
    key = (scales.storage_offset(), scales.shape, scales.stride(), stream)
    copies = _kept.setdefault(scales.untyped_storage(), {})
    if key not in copies or copies[key][0] != scales._version:
        copies[key] = (scales._version, _swizzle(scales, None, backend))
    return copies[key][1]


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


def _extents(rows: int, cols: int, cu_seqlens_m: Tensor | None) -> tuple[int, int]:
    """How many atoms of 128 rows by 4 columns there are, down and across."""
    spare = 0 if cu_seqlens_m is None else cu_seqlens_m.shape[0] - 2
    return (rows + 127) // 128 + spare, (cols + 3) // 4


def _empty_swizzled(scales: Tensor, cu_seqlens_m: Tensor | None, backend: str) -> Tensor:
    *batch, rows, cols = scales.shape
    return scales.new_empty((*batch, *_extents(rows, cols, cu_seqlens_m), *_ATOM))


def _move(
    plain: Tensor, swizzled: Tensor, cu_seqlens_m: Tensor | None, backend: str, inverse: bool
) -> None:
    if cu_seqlens_m is not None and checking_indices():
        check_range("cu_seqlens_m", cu_seqlens_m, plain.shape[-2])
        check_range("the differences of cu_seqlens_m", cu_seqlens_m.diff(), plain.shape[-2])
    with on_device(plain.device):
        quantizer(backend).swizzle(plain, swizzled, cu_seqlens_m, inverse)


def _swizzle(scales: Tensor, cu_seqlens_m: Tensor | None, backend: str) -> Tensor:
    out = _empty_swizzled(scales, cu_seqlens_m, backend)
    _move(scales, out, cu_seqlens_m, backend, inverse=False)
    return out


def _unswizzle(
    swizzled: Tensor, rows: int, cols: int, cu_seqlens_m: Tensor | None, backend: str
) -> Tensor:
    allocate = swizzled.new_empty if cu_seqlens_m is None else swizzled.new_zeros
    out = allocate((*swizzled.shape[:-5], rows, cols))
    if not swizzled.is_contiguous() or swizzled.data_ptr() % 16:
        swizzled = swizzled.clone(memory_format=torch.contiguous_format)
    _move(out, swizzled, cu_seqlens_m, backend, inverse=True)
    return out


_registered_swizzle = torch.library.custom_op("hybrid::swizzle_scales", _swizzle, mutates_args=())
_registered_swizzle.register_fake(_empty_swizzled)
_registered_unswizzle = torch.library.custom_op(
    "hybrid::unswizzle_scales", _unswizzle, mutates_args=()
)
_registered_unswizzle.register_fake(
    lambda swizzled, rows, cols, *options: swizzled.new_empty((*swizzled.shape[:-5], rows, cols))
)
