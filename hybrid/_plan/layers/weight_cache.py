"""`cache_quantized_weights`: the quantized copies that recipes keep between micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from hybrid._core.torch_internals import is_fake

# For the whole process, since backward runs on autograd's threads.
_blocks: list[None] = []  # one for each that is open
_copies: WeakKeyDictionary[UntypedStorage, dict[Any, tuple[int, Any]]] = WeakKeyDictionary()


@contextmanager
def cache_quantized_weights() -> Iterator[None]:
    """In the block, a `recipe` quantizes each weight once for forward and once for backward.

    Put the micro-batches of one optimizer step inside. The copies are freed when the outermost
    block ends. A weight that PyTorch changes in place is quantized again, but a write through
    ``.data`` goes unseen. A CUDA graph uses no copy, and quantizes in each call.
    """
    _blocks.append(None)
    try:
        yield
    finally:
        _blocks.pop()
        if not _blocks:
            _copies.clear()


def cached(weight: Tensor, format: str, quantize: Callable[[Tensor], Any]) -> Any:
    """``quantize(weight)``, or what that gave earlier in the block."""
    # A graph could outlive the copies that it reads.
    capturing = _blocks and weight.is_cuda and torch.cuda.is_current_stream_capturing()
    if not _blocks or capturing or is_fake(weight):
        return quantize(weight)
    stream = torch.cuda.current_stream(weight.device).cuda_stream if weight.is_cuda else None
    key = (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype, format, stream)
    copies = _copies.setdefault(weight.untyped_storage(), {})
    version = 0 if weight.is_inference() else weight._version
    if key not in copies or copies[key][0] != version:
        copies[key] = version, quantize(weight)
    return copies[key][1]
