"""What a thread holds of a panel, and how that moves to and from shared memory."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from .. import ptx
from ..panel import Panel

Cell = tuple[int, int]  # a (row, column) offset from the thread's origin, known at compile time
Values = dict[Cell, Any]  # of Float32


class Origin(NamedTuple):
    """A thread's first cell. It shares no set bit with any of the thread's offsets."""

    row: Any
    col: Any


class Fragments(Protocol):
    """An architecture's accumulator layout over one team of threads."""

    origin: Origin
    row_lanes: int  # how many neighbouring lanes share each row

    def cells(self, cols: int) -> list[Cell]:
        """This thread's cells in one step's rows and the first `cols` columns."""

    def read(self, panel: Panel, base: Any) -> Values:
        """Loads those cells of a panel."""

    def write(self, panel: Panel, base: Any, values: Values) -> None:
        """Stores those cells of a panel."""


def _runs(panel: Panel, cells: Iterable[Cell]) -> Iterator[list[Cell]]:
    """Groups cells into the widest aligned accesses."""
    by_offset = {panel.unswizzled(*panel.inner_outer(*cell)): cell for cell in cells}
    while by_offset:
        first = min(by_offset)
        for size in (16, 8, 4, 2, 1):
            offsets = range(first, first + size, panel.item_bytes)
            if first % size == 0 and all(offset in by_offset for offset in offsets):
                yield [by_offset.pop(offset) for offset in offsets]
                break


def read_cells(panel: Panel, base: Any, origin: Origin, cells: Iterable[Cell]) -> Values:
    """Loads any cells with plain instructions."""
    thread = panel.offset(*origin)
    values: Values = {}
    for run in _runs(panel, cells):
        words = ptx.load_shared(panel.address(base, thread, *run[0]), len(run) * panel.item_bytes)
        values.update(zip(run, ptx.unpack(words, panel.storage.dtype), strict=False))
    return values


def write_cells(panel: Panel, base: Any, origin: Origin, values: Values) -> None:
    """Stores any cells with plain instructions."""
    thread = panel.offset(*origin)
    for run in _runs(panel, values):
        words = ptx.pack([values[cell] for cell in run], panel.storage.dtype)
        ptx.store_shared(panel.address(base, thread, *run[0]), words, len(run) * panel.item_bytes)
