"""Reads the int32 schedule table that is prepared before a grouped or dynamic launch.

A header of four words, the first being the work counter, is followed by the arrays below. Each is
indexed by slot: a group's position in the order in which groups start. A launch finds the work
counter and DONE at zero and leaves them so, which lets one table serve many launches in a stream.
"""

from typing import Any

from cutlass import Int32, Int64

from ..dsl import ptx
from ..params import Params

_HEADER = 4
GROUP, START, LENGTH, DONE, _FIRST_TILE_END = range(5)
TILE_HEIGHTS = (8, 16, 32, 64, 128, 256, 512, 1024)


def tile_end(rows: int) -> int:
    """The array that holds the inclusive running sum of ``ceil(LENGTH / rows)``."""
    return _FIRST_TILE_END + TILE_HEIGHTS.index(rows)


def _address(params: Params, array: int, slot: Any) -> Any:
    return params.addresses.table + Int64(_HEADER + array * params.groups + slot) * 4


def read(params: Params, array: int, slot: Any, otherwise: Any = 0) -> Any:
    """An entry, or `otherwise` if the launch has no table."""
    return ptx.load_global(_address(params, array, slot), 4, params.addresses.table != 0, otherwise)


def _count(address: Any, total: Any, semantics: str) -> Any:
    """Increments a counter and returns its old value. The `total`-th increment zeroes it."""
    text = f"atom.{semantics}.gpu.global.inc.u32 $0, [$1], $2;"
    return ptx.asm(text, Int64(address), Int32(total - 1), results=[Int32])[0]


def claim(params: Params, tiles: Any) -> Any:
    """The work counter's next value. A launch must claim exactly once for each of its `tiles`."""
    return _count(params.addresses.table, tiles, "relaxed")


def finish_part(params: Params, slot: Any, parts: Any) -> Any:
    """Counts one of a group's `parts` as done, and returns whether it was the last."""
    return _count(_address(params, DONE, slot), parts, "acq_rel") == parts - 1
