"""The epilogue's two pipelines: TMA loads of c, and TMA stores of the outputs.

There is no producer warp. One elected thread, the leader, issues every load and store. One named
barrier per subtile tells it both that the outputs are written and that c has been read.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from cutlass import cute

from ..dsl.control_flow import elect_one, when
from ..memory.barriers import PipelineState, barrier_at
from ..memory.tma import Coord, TmaCopy
from .buffers import EpilogueBuffers


def epilogue_copies(
    buffers: EpilogueBuffers,
) -> tuple[TmaCopy | None, TmaCopy | None, TmaCopy | None]:
    """The copies of out, c and postact. Rows of c past a group's end are loaded and not used."""
    ragged = "store" if buffers.variant.ragged_rows else None
    postact = buffers.second if buffers.variant.operands.postact else None
    copy = partial(TmaCopy, sm100=buffers.variant.sm100)
    return (
        copy(buffers.out, ragged, adds=buffers.variant.adds_to_out) if buffers.out else None,
        copy(buffers.c) if buffers.c else None,
        copy(postact, ragged) if postact else None,
    )


class EpiloguePipeline:
    def __init__(
        self, buffers: EpilogueBuffers, base: Any, barriers: Any, index: Any, warp: Any
    ) -> None:
        self._buffers = buffers
        self._inputs = base
        self._outputs = base + buffers.load_stages * buffers.load_bytes
        self._full = barriers
        self._index, self._warp = index, warp
        self._requested = PipelineState(buffers.load_stages)
        self._consumed = PipelineState(buffers.load_stages)
        self._written = PipelineState(buffers.store_stages)

    def sync(self) -> None:
        if self._buffers.threads == 32:
            cute.arch.sync_warp()
        else:
            cute.arch.barrier(barrier_id=1 + self._index, number_of_threads=self._buffers.threads)

    @contextmanager
    def leader(self) -> Iterator[None]:
        """Always the same thread, as bulk groups belong to the thread that commits them."""
        with when(self._warp == 0), elect_one():
            yield

    def load(self, copy: TmaCopy, descriptor: Any, coord: Coord) -> None:
        """Starts a load into the next load stage, which all threads must have finished reading."""
        with self.leader():
            full = self._requested.barrier(self._full)
            cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(full), copy.layout.bytes)
            base = self._inputs + self._requested.index * self._buffers.load_bytes
            copy.load(descriptor, coord, base, full)
        self._requested.advance()

    def wait_load(self) -> Any:
        """Waits for the oldest load, and returns its address."""
        self._consumed.wait_full(self._full)
        base = self._inputs + self._consumed.index * self._buffers.load_bytes
        self._consumed.advance()
        return base

    def emit(self, write: Callable[[Any], None], store: Callable[[Any], None]) -> None:
        """All threads `write` a store stage, and then the leader `store`s it."""
        stages = self._buffers.store_stages
        base = self._outputs + self._written.index * self._buffers.store_bytes
        # A lone warp's second barrier is free, so it need not wait for the store just before.
        waits_first = stages == 1 or self._buffers.threads == 32
        if waits_first:
            self.wait_stores(keep=stages - 1)
            self.sync()  # the last store has read the stage
        write(base)
        # Orders this subtile's shared-memory writes and reads before TMA's accesses.
        cute.arch.fence_view_async_shared()
        if not waits_first:
            self.wait_stores(keep=stages - 2)  # so the barrier also frees the next stage
        self.sync()
        with self.leader():
            store(base)
            cute.arch.cp_async_bulk_commit_group()
        self._written.advance()

    def wait_stores(self, keep: int = 0) -> None:
        """The leader waits until all but its last `keep` stores have read their stages."""
        with self.leader():
            cute.arch.cp_async_bulk_wait_group(keep, read=True)
