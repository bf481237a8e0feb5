"""A team's traffic through shared memory: a ring of input slots and a ring of output slots.

The team serves itself. One elected thread issues every TMA load and store, and the team's one
barrier per step tells it both that the outputs are written and that the input has been read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cutlass import cute

from ..ring import Cursor, barrier_at
from ..tma import Place, Route
from ..trace import one_lane, when
from .buffers import Buffers


def epilogue_routes(buffers: Buffers) -> tuple[Route | None, Route | None, Route | None]:
    """The routes of out, c and postact. Rows of c past a group's end are loaded and not used."""
    ragged = "store" if buffers.variant.ragged_rows else None
    return (
        Route(buffers.out, ragged) if buffers.out else None,
        Route(buffers.c) if buffers.c else None,
        Route(buffers.second, ragged) if buffers.second and buffers.variant.postact else None,
    )


class Staging:
    def __init__(self, buffers: Buffers, base: Any, barriers: Any, team: Any, warp: Any) -> None:
        self._buffers = buffers
        self._inputs = base
        self._outputs = base + buffers.input_slots * buffers.input_bytes
        self._filled = barriers
        self._team, self._warp = team, warp
        self._requested, self._consumed = Cursor(buffers.input_slots), Cursor(buffers.input_slots)
        self._written = Cursor(buffers.output_slots)

    def sync(self) -> None:
        cute.arch.barrier(barrier_id=1 + self._team, number_of_threads=self._buffers.threads)

    @contextmanager
    def leader(self) -> Iterator[None]:
        """Always the same thread, as bulk groups belong to the thread that commits them."""
        with when(self._warp == 0), one_lane():
            yield

    def request(self, route: Route, descriptor: Any, place: Place) -> None:
        """Starts a load into the next input slot, which the team must have finished reading."""
        with self.leader():
            filled = self._requested.barrier(self._filled)
            cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(filled), route.panel.bytes)
            base = self._inputs + self._requested.slot * self._buffers.input_bytes
            route.load(descriptor, place, base, filled)
        self._requested.advance()

    def take_input(self) -> Any:
        """Waits for the oldest load, and returns its address."""
        self._consumed.wait_filled(self._filled)
        base = self._inputs + self._consumed.slot * self._buffers.input_bytes
        self._consumed.advance()
        return base

    def emit(self, write: Callable[[Any], None], store: Callable[[Any], None]) -> None:
        """All threads `write` an output slot, and then the leader `store`s it."""
        slots = self._buffers.output_slots
        base = self._outputs + self._written.slot * self._buffers.output_bytes
        if slots == 1:
            self.drain()
            self.sync()  # the last store has read the slot
        write(base)
        # Orders this step's shared-memory writes and reads before TMA's accesses.
        cute.arch.fence_view_async_shared()
        if slots > 1:
            self.drain(keep=slots - 2)  # so that the barrier also frees the next step's slot
        self.sync()
        with self.leader():
            store(base)
            cute.arch.cp_async_bulk_commit_group()
        self._written.advance()

    def drain(self, keep: int = 0) -> None:
        """The leader waits until all but its last `keep` stores have read their slots."""
        with self.leader():
            cute.arch.cp_async_bulk_wait_group(keep, read=True)
