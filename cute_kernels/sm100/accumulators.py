"""The accumulator pipeline: buffers in tensor memory, between the MMA warp and the epilogue.

It has a stage for each buffer. But where two accumulators fill tensor memory, a tile's scales
overlap the first columns of the other one. The pipeline then has one stage, which the epilogue
releases as soon as it has read those columns: it finished with the next tile's accumulator a tile
ago.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from ..dsl.control_flow import Var, elect_one, when, where
from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.fragment import Cell, Origin, Packed, Values, pack_cells, read_cells
from ..memory.barriers import BARRIER_BYTES, PipelineState, init_barriers
from ..memory.layout import SmemLayout
from . import tcgen05
from .pair import CtaPair
from .resources import EPILOGUE_WARPS, MAX_ACCUMULATORS, WARP_ROWS, TensorMemory

BARRIERS = 2 * MAX_ACCUMULATORS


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


def init_accumulators(memory: TensorMemory, barriers: Any, pair: CtaPair) -> None:
    init_barriers(barriers, memory.buffers, 1)
    empty = barriers + memory.buffers * BARRIER_BYTES
    init_barriers(empty, memory.buffers, EPILOGUE_WARPS * pair.size)


class Accumulators:
    """One warp's state in that pipeline. Only the leader CTA's empty barriers are used."""

    def __init__(self, memory: TensorMemory, base: Any, barriers: Any, pair: CtaPair) -> None:
        self._memory, self._base, self._pair = memory, base, pair
        self._full, self._empty = barriers, barriers + memory.buffers * BARRIER_BYTES
        self._stages = 1 if memory.overlapped else memory.buffers
        self._state, self._column = PipelineState(self._stages), Var(0)

    def _advance(self) -> None:
        self._state.advance()
        following = self._column.get() + self._memory.accumulator
        end = self._memory.buffers * self._memory.accumulator
        self._column.set(where(following == end, 0, following))

    def drain(self) -> None:
        """For the MMA warp, last: its CTA must outlive the other's arrivals."""
        for _ in range(self._stages if self._pair.size > 1 else 0):
            self._state.wait_empty(self._empty)
            self._state.advance()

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
