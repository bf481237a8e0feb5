"""What a thread holds of a panel, and how that moves to and from shared memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from .. import ptx
from ..panel import Panel

Cell = tuple[int, int]  # a (row, column) offset from the thread's origin, known at compile time
Values = dict[Cell, Any]  # of Float32
Words = list[list[Any]]  # of Int32, for each store instruction


class Packed(NamedTuple):
    """Rounded cells, and the function that stores such words into the panel at an address."""

    words: Words
    put: Callable[[Any, Words], None]

    def write(self, base: Any) -> None:
        self.put(base, self.words)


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

    def pack(self, panel: Panel, values: Values) -> Packed:
        """Rounds those cells now, so that they take fewer registers until a slot is free."""


class LoadedOnUse(Values):
    """Cells that are loaded, a run at a time, where they are first used, to save registers."""

    def __init__(
        self, panel: Panel, runs: Iterable[list[Cell]], load: Callable[[list[Cell]], list[Any]]
    ) -> None:
        self._dtype, self._load = panel.storage.dtype, load
        self._runs = {cell: run for run in runs for cell in run}

    def __missing__(self, cell: Cell) -> Any:
        run = self._runs[cell]
        self.update(zip(run, ptx.unpack(self._load(run), self._dtype), strict=False))
        return self[cell]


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

    def load(run: list[Cell]) -> list[Any]:
        return ptx.load_shared(panel.address(base, thread, *run[0]), len(run) * panel.item_bytes)

    return LoadedOnUse(panel, _runs(panel, cells), load)


def rounded(panel: Panel, runs: Iterable[list[Cell]], values: Values) -> Words:
    return [ptx.pack([values[cell] for cell in run], panel.storage.dtype) for run in runs]


def pack_cells(panel: Panel, origin: Origin, values: Values) -> Packed:
    """Rounds any cells, to be stored with plain instructions."""
    thread, runs = panel.offset(*origin), list(_runs(panel, values))

    def put(base: Any, words: Words) -> None:
        for run, some in zip(runs, words, strict=True):
            ptx.store_shared(
                panel.address(base, thread, *run[0]), some, len(run) * panel.item_bytes
            )

    return Packed(rounded(panel, runs, values), put)
