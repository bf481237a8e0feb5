"""Allocating results, and finding a tensor whose memory cannot be read."""

import torch
from torch import Tensor

from .torch_internals import dispatch_mode_count, empty_strided_cuda, is_fake


def empty_matrix(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """``like.new_empty``, in half the host time. The device of `like` must be the current one."""
    if like.is_cuda and cols and not dispatch_mode_count():
        return empty_strided_cuda((rows, cols), (cols, 1), dtype)
    return like.new_empty((rows, cols), dtype=dtype)


def empty_vector(like: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    if like.is_cuda and not dispatch_mode_count():
        return empty_strided_cuda((size,), (1,), dtype)
    return like.new_empty((size,), dtype=dtype)


def empty_strided(
    like: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if like.is_cuda and not dispatch_mode_count():
        return empty_strided_cuda(shape, strides, dtype)
    return like.new_empty_strided(shape, strides, dtype=dtype)


def empty_like(like: Tensor) -> Tensor:
    if like.is_cuda and like.is_contiguous() and not dispatch_mode_count():
        return empty_strided_cuda(tuple(like.shape), like.stride(), like.dtype)
    return torch.empty_like(like)


def check_memory(name: str, tensor: Tensor, may_be_negated: bool = False) -> None:
    """Kernels read memory, so it must exist, and hold the tensor's values."""
    if tensor.is_neg() and not may_be_negated:
        raise ValueError(f"{name} is a lazily negated view; expected {name}.resolve_neg()")
    if tensor.numel() == 0 or is_fake(tensor):
        return
    needed = tensor.storage_offset() * tensor.itemsize + span(tensor)
    if (held := tensor.untyped_storage().nbytes()) < needed:
        raise ValueError(
            f"{name} has a storage of {held} bytes; expected at least {needed}. "
            "Was it freed, as FSDP frees a weight that is not gathered?"
        )


def span(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
