"""Casts operands under autocast, so that the calls on one weight save one copy between them.

PyTorch's own cache of cast weights misses a write to the weight. Here only the memory is shared:
each call casts into it again, and it lives only as long as an autograd graph holds it.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage

from hybrid._core.subclasses import overrides_products
from hybrid._core.torch_internals import any_autocast_enabled

from .modes import traced

_DEVICES = ("cuda", "cpu")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The storage of a weight -> the storage of each of its live copies.
_copies: WeakKeyDictionary[UntypedStorage, WeakValueDictionary[Any, UntypedStorage]]
_copies = WeakKeyDictionary()


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """The arguments, with float tensors cast as `torch.matmul` would cast them under autocast."""
    if not any_autocast_enabled():
        return tensors
    return tuple(_cast(t) for t in tensors)


def autocast_disabled(device: torch.device) -> AbstractContextManager[Any]:
    """For a backward, whose dtypes forward has settled. The meta device has no autocast."""
    if any_autocast_enabled() and device.type in _DEVICES:
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def _cast(value: Any) -> Any:
    # A cast could strip the class of a tensor that the op's checks must refuse.
    if not isinstance(value, Tensor) or value.dtype not in _DTYPES or overrides_products(value):
        return value
    kind = value.device.type
    if kind not in _DEVICES or not torch.is_autocast_enabled(kind):
        return value
    dtype = torch.get_autocast_dtype(kind)
    if value.dtype == dtype:
        return value
    return _cast_into_shared(value, dtype) if _may_share(value) else value.to(dtype)


def _may_share(tensor: Tensor) -> bool:
    """Whether `tensor` is a weight, or a view of one, whose copy an eager graph may save."""
    if traced(tensor) or not torch.is_grad_enabled():
        return False
    base = tensor if tensor._base is None else tensor._base
    return (
        base.is_leaf
        and (base.requires_grad or isinstance(base, torch.nn.Parameter))
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg() or tensor.is_inference())
        # A CUDA graph may write only to its own pool, since other memory can be freed before it is.
        and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _cast_into_shared(weight: Tensor, dtype: torch.dtype) -> Tensor:
    # Streams do not wait for each other, so each has its own copy. So has each version of the
    # weight, which leaves an earlier graph the values that its forward used.
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    view = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    key = (view, weight._version, dtype, stream)
    copies = _copies.setdefault(weight.untyped_storage(), WeakValueDictionary())
    storage = copies.get(key)
    if storage is None:
        copy = weight.to(dtype)
        copies[key] = copy.untyped_storage()
        return copy
    # A new tensor has its own version counter, so the write does not invalidate the saved ones.
    strides = torch.empty_like(weight, device="meta").stride()
    return weight.new_empty(0, dtype=dtype).set_(storage, 0, weight.shape, strides).copy_(weight)
