"""`cache_quantized_weights`: the quantized copies that recipes keep between micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from hybrid._core.torch_internals import is_fake

# For the whole process, since backward runs on autograd's threads.
_blocks: list[None] = []  # one for each that is open
_copies: WeakKeyDictionary[UntypedStorage, dict[Any, tuple[int, Any]]] = WeakKeyDictionary()
_in_operator = ContextVar("hybrid_in_operator", default=False)


@contextmanager
def cache_quantized_weights() -> Iterator[None]:
    """In the block, a `recipe` quantizes each weight once for forward and once for backward.

    Put the micro-batches of one optimizer step inside. The copies are freed when the outermost
    block ends, or an optimizer steps. A weight that PyTorch changes in place is quantized again,
    but a write through ``.data`` goes unseen. A CUDA graph quantizes in each call.
    """
    # A fused optimizer leaves the weights' versions as they were.
    with register_optimizer_step_post_hook(lambda *_: _copies.clear()):
        _blocks.append(None)
        try:
            yield
        finally:
            _blocks.pop()
            if not _blocks:
                _copies.clear()


@contextmanager
def in_operator() -> Iterator[None]:
    """Compiled code refills buffers with no change of version, so only parameters are cached."""
    token = _in_operator.set(True)
    try:
        yield
    finally:
        _in_operator.reset(token)


def _may_cache(weight: Tensor) -> bool:
    if is_fake(weight) or weight.is_inference():  # which has no version
        return False
    if weight.is_cuda and torch.cuda.is_current_stream_capturing():  # a graph outlives the copies
        return False
    owner = weight if weight._base is None else weight._base
    is_parameter = isinstance(owner, torch.nn.Parameter) or (owner.is_leaf and owner.requires_grad)
    return is_parameter or not _in_operator.get()


def cached(format: str, quantize: Callable[[Tensor], Any], weight: Tensor) -> Any:
    """``quantize(weight)``, or what that gave earlier in the block."""
    if not (_blocks and _may_cache(weight)):
        return quantize(weight)
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    key = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, format, stream)
    copies = _copies.setdefault(weight.untyped_storage(), {})
    if key not in copies or copies[key][0] != weight._version:
        copies[key] = weight._version, quantize(weight)
    return copies[key][1]
