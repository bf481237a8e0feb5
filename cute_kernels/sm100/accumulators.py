"""The accumulator pipeline: two buffers in tensor memory, between the MMA warp and the epilogue.

Usually it has two stages. Where the accumulators fill tensor memory, a tile's scales overlap the
first columns of the other accumulator. The pipeline then has one stage, which the epilogue releases
as soon as it has read those columns: it finished with the next tile's accumulator a tile ago.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from ..dsl.control_flow import Var, elect_one, when
from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.fragment import Cell, Origin, Packed, Values, pack_cells, read_cells
from ..memory.barriers import BARRIER_BYTES, PipelineState, init_barriers
from ..memory.layout import SmemLayout
from . import tcgen05
from .pair import CtaPair
from .resources import EPILOGUE_WARPS, WARP_ROWS, TensorMemory

BARRIERS = 4


class RowFragments:
    """A warp's layout when it reads tensor memory: each thread holds one row."""

    row_lanes = 1

    def __init__(self) -> None:
        self.origin = Origin(cute.arch.lane_idx(), 0)

    def cells(self, cols: int) -> list[Cell]:
        return [(0, col) for col in range(cols)]

    def read(self, layout: SmemLayout, base: Any) -> Values:
        return read_cells(layout, base, self.origin, self.cells(layout.cols))

    def pack(self, layout: SmemLayout, values: Values) -> Packed:
        return pack_cells(layout, self.origin, values)


def init_accumulators(barriers: Any, pair: CtaPair) -> None:
    init_barriers(barriers, 2, 1)
    init_barriers(barriers + 2 * BARRIER_BYTES, 2, EPILOGUE_WARPS * pair.size)


class Accumulators:
    """One warp's state in that pipeline. Only the leader CTA's empty barriers are used."""

    def __init__(self, memory: TensorMemory, base: Any, barriers: Any, pair: CtaPair) -> None:
        self._memory, self._base, self._pair = memory, base, pair
        self._full, self._empty = barriers, barriers + 2 * BARRIER_BYTES
        self._state, self._column = PipelineState(1 if memory.overlapped else 2), Var(0)

    def _advance(self) -> None:
        self._state.advance()
        self._column.set(self._memory.accumulator - self._column.get())

    @contextmanager
    def write(self, cores: tcgen05.TensorCores) -> Iterator[tuple[Any, Any]]:
        """For the MMA warp: the addresses of the next tile's accumulator and of its scales."""
        width, column = self._memory.accumulator, self._column.get()
        self._state.wait_empty(self._empty)
        tcgen05.after_sync()
        scales = width - column if self._memory.overlapped else 2 * width
        yield self._base + column, self._base + scales
        with elect_one():
            cores.commit(self._state.barrier(self._full), self._pair.mask)
        self._advance()

    @contextmanager
    def read(self, warp: Any, idle: Any) -> Iterator[ReadAccumulator]:
        """For an epilogue warp, which reads every column once, or none if it is `idle`."""
        memory = self._memory
        self._state.wait_full(self._full)
        cute.arch.sync_warp()
        tcgen05.after_sync()
        address = self._base + ((warp * WARP_ROWS) << 16) + self._column.get()
        awaited = memory.scales if memory.overlapped else memory.accumulator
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
        self._pair.arrive(self._state.barrier(self._empty))
