"""The plans of all ops, keyed by everything that a plan depends on."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from hybrid._core.device import dry_run

MAX_PLANS = 4096
_MAX_OFFSET = 2**40  # bytes. A tensor whose storage was freed has its offset for an address


class Entry:
    plan: Any = None  # until a call has passed its checks


# ``entry(*key)`` evicts the least recently used entry. Threads that race each make a valid plan.
entry: Any = lru_cache(MAX_PLANS)(lambda *key: Entry())


def tensor_key(t: Tensor, shape: Any) -> tuple[Any, ...]:
    """`shape` is the tensor's, less any extent that is a run-time argument of the plan.

    A meta tensor counts as freed. The plans of a dry run serve no other call.
    """
    start = t.data_ptr()
    freed = start < _MAX_OFFSET and start == t.storage_offset() * t.itemsize and (dry_run.get(),)
    return shape, t.stride(), t.dtype, t.device, start & 15, freed, t.is_neg()


def round_up(size: int, bits: int) -> int:
    """`size`, rounded up to `bits` significant bits. Sizes with one result are a bucket."""
    step = 1 << max(size.bit_length() - bits, 0)
    return -(-size // step) * step
