"""Reads the int32 schedule table that is prepared before a grouped or dynamic launch.

A header of four words, the first being the work counter, is followed by one array per column
below. Arrays are indexed by slot: a group's position in the order in which groups start.
"""

from typing import Any

from cutlass import AddressSpace, Int32, Int64, cute

from ..arguments import Arguments
from ..dsl import ptx

_HEADER = 4
TILE_END, GROUP, START, LENGTH, DONE = range(5)


def _address(arguments: Arguments, column: int, slot: Any) -> Any:
    return arguments.at.table + Int64(_HEADER + column * arguments.params.groups + slot) * 4


def read(arguments: Arguments, column: int, slot: Any, otherwise: Any = 0) -> Any:
    """An entry, or `otherwise` if the launch has no table."""
    return ptx.load_global(_address(arguments, column, slot), 4, arguments.at.table != 0, otherwise)


def word_at(address: Any) -> Any:
    return cute.make_ptr(Int32, address, AddressSpace.gmem, assumed_align=4)


def pointer(arguments: Arguments, column: int, slot: Any) -> Any:
    return word_at(_address(arguments, column, slot))
