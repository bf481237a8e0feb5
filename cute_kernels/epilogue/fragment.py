"""A thread's fragment of a subtile, and its copies to and from shared memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from ..dsl import ptx
from ..memory.layout import SmemLayout

Cell = tuple[int, int]  # a (row, column) offset from the thread's origin, known at compile time
Values = dict[Cell, Any]  # of Float32
Words = list[list[Any]]  # of Int32, for each store instruction


class Packed(NamedTuple):
    """Rounded cells, and the function that stores such words into the subtile at an address."""

    words: Words
    put: Callable[[Any, Words], None]

    def write(self, base: Any) -> None:
        self.put(base, self.words)


class Origin(NamedTuple):
    """A thread's first cell. It shares no set bit with any of the thread's offsets."""

    row: Any
    col: Any


class Fragments(Protocol):
    """An architecture's accumulator layout over one set of epilogue warps."""

    origin: Origin
    row_lanes: int  # how many neighbouring lanes share each row

    def cells(self, cols: int) -> list[Cell]:
        """This thread's cells in one subtile's rows and the first `cols` columns."""

    def read(self, layout: SmemLayout, base: Any) -> Values:
        """Loads those cells from shared memory."""

    def pack(self, layout: SmemLayout, values: Values) -> Packed:
        """Rounds those cells now, so that they take fewer registers until a stage is free."""


class LoadedOnUse(Values):
    """Cells that are loaded, a run at a time, where they are first used, to save registers."""

    def __init__(
        self,
        layout: SmemLayout,
        runs: Iterable[list[Cell]],
        load: Callable[[list[Cell]], list[Any]],
    ) -> None:
        self._dtype, self._load = layout.storage.dtype, load
        self._runs = {cell: run for run in runs for cell in run}

    def __missing__(self, cell: Cell) -> Any:
        run = self._runs[cell]
        self.update(zip(run, ptx.unpack(self._load(run), self._dtype), strict=False))
        return self[cell]


def _runs(layout: SmemLayout, cells: Iterable[Cell]) -> Iterator[list[Cell]]:
    """Groups cells into the widest aligned accesses."""
    by_offset = {layout.unswizzled(*layout.inner_outer(*cell)): cell for cell in cells}
    while by_offset:
        first = min(by_offset)
        for size in (16, 8, 4, 2, 1):
            offsets = range(first, first + size, layout.item_bytes)
            if first % size == 0 and all(offset in by_offset for offset in offsets):
                yield [by_offset.pop(offset) for offset in offsets]
                break


def read_cells(layout: SmemLayout, base: Any, origin: Origin, cells: Iterable[Cell]) -> Values:
    """Loads any cells with plain instructions."""
    thread = layout.offset(*origin)

    def load(run: list[Cell]) -> list[Any]:
        return ptx.load_shared(layout.address(base, thread, *run[0]), len(run) * layout.item_bytes)

    return LoadedOnUse(layout, _runs(layout, cells), load)


def rounded(layout: SmemLayout, runs: Iterable[list[Cell]], values: Values) -> Words:
    return [ptx.pack([values[cell] for cell in run], layout.storage.dtype) for run in runs]


def pack_cells(layout: SmemLayout, origin: Origin, values: Values) -> Packed:
    """Rounds any cells, to be stored with plain instructions."""
    thread, runs = layout.offset(*origin), list(_runs(layout, values))

    def put(base: Any, words: Words) -> None:
        for run, some in zip(runs, words, strict=True):
            ptx.store_shared(
                layout.address(base, thread, *run[0]), some, len(run) * layout.item_bytes
            )

    return Packed(rounded(layout, runs, values), put)
