"""The two accumulators in tensor memory, which the MMA warp and the epilogue take by turns.

Usually they are a ring of two slots. Where they fill tensor memory, a tile's scales borrow the
first columns of the other accumulator. The ring then has one slot, which the epilogue hands back as
soon as it has read those columns: it finished with the next tile's accumulator a tile ago.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.fragment import Cell, Origin, Packed, Values, pack_cells, read_cells
from ..panel import Panel
from ..ring import BARRIER_BYTES, Cursor, init_barriers
from ..trace import Var, one_lane, when
from . import tcgen05
from .pair import Pair
from .resources import EPILOGUE_WARPS, WARP_ROWS, TensorMemory

BARRIERS = 4


class RowFragments:
    """A warp's layout when it reads tensor memory: each thread holds one row."""

    row_lanes = 1

    def __init__(self) -> None:
        self.origin = Origin(cute.arch.lane_idx(), 0)

    def cells(self, cols: int) -> list[Cell]:
        return [(0, col) for col in range(cols)]

    def read(self, panel: Panel, base: Any) -> Values:
        return read_cells(panel, base, self.origin, self.cells(panel.cols))

    def pack(self, panel: Panel, values: Values) -> Packed:
        return pack_cells(panel, self.origin, values)


def init_accumulators(barriers: Any, pair: Pair) -> None:
    init_barriers(barriers, 2, 1)
    init_barriers(barriers + 2 * BARRIER_BYTES, 2, EPILOGUE_WARPS * pair.size)


class Accumulators:
    """One role's position among them. Only a leader's `emptied` barriers are used."""

    def __init__(self, memory: TensorMemory, base: Any, barriers: Any, pair: Pair) -> None:
        self._memory, self._base, self._pair = memory, base, pair
        self._filled, self._emptied = barriers, barriers + 2 * BARRIER_BYTES
        self._cursor, self._column = Cursor(1 if memory.crowded else 2), Var(0)

    def _advance(self) -> None:
        self._cursor.advance()
        self._column.set(self._memory.accumulator - self._column.get())

    @contextmanager
    def write(self, cores: tcgen05.TensorCores) -> Iterator[tuple[Any, Any]]:
        """For the MMA warp: the addresses of the next tile's sums and of its scales."""
        width, column = self._memory.accumulator, self._column.get()
        self._cursor.wait_emptied(self._emptied)
        tcgen05.after_sync()
        scales = width - column if self._memory.crowded else 2 * width
        yield self._base + column, self._base + scales
        with one_lane():
            cores.commit(self._cursor.barrier(self._filled), self._pair.mask)
        self._advance()

    @contextmanager
    def read(self, warp: Any, idle: Any) -> Iterator[ReadAccumulator]:
        """For an epilogue warp, which reads every column once, or none if it is `idle`."""
        memory = self._memory
        self._cursor.wait_filled(self._filled)
        cute.arch.sync_warp()
        tcgen05.after_sync()
        address = self._base + ((warp * WARP_ROWS) << 16) + self._column.get()
        awaited = memory.scales if memory.crowded else memory.accumulator
        unread = set(range(0, awaited, tcgen05.LOAD_COLUMNS))

        def read(block: int, first: int, cols: int) -> Values:
            values = []
            for column in range(first, first + cols, tcgen05.LOAD_COLUMNS):
                values += tcgen05.load(address + column)
                if unread == {column}:
                    self._release()
                unread.discard(column)
            return {(0, col): value for col, value in enumerate(values)}

        with when(idle):
            self._release()
        yield read
        assert not unread
        self._advance()

    def _release(self) -> None:
        tcgen05.before_sync()
        cute.arch.sync_warp()
        self._pair.arrive(self._cursor.barrier(self._emptied))
