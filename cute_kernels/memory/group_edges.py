"""Groups along K whose operands are contiguous along it, as FP8 operands have them.

TMA cannot clip such a group, so it loads every K tile that the group touches. Where a group starts
or ends inside one, the other bytes are zeroed in shared memory before it is multiplied.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, clamp, loop, when
from ..epilogue.buffers import WARPGROUP_THREADS
from ..schedulers.queue import WorkTile
from .pipeline import MainloopPipeline

_PIECE = 16  # bytes
_BATCH = 2  # pieces that a thread has in flight


def _low_bytes(count: Any) -> Any:
    return Int32((Int64(1) << Int64(8 * clamp(count, 0, 4))) - 1)


class GroupEdges:
    """One work tile's.

    On Hopper each consumer masks all of a stage, so neither waits for the other. On Blackwell the
    relay warp does, and then fences.
    """

    def __init__(self, pipeline: MainloopPipeline, tile: WorkTile) -> None:
        self._pipeline, self._size = pipeline, tile.k_size
        self._start = Var(tile.first_k - pipeline.first_k(tile))  # within the next stage

    def mask(self, stage: Any) -> None:
        """Call it on each full stage in turn."""
        start, tile_k = self._start.get(), self._pipeline.variant.tile_k
        with when((start > 0) | (start + self._size < tile_k)):
            if self._pipeline.variant.sm100:
                for warp in loop(WARPGROUP_THREADS // 32):
                    self._keep(stage, start, start + self._size, 32 * warp + cute.arch.lane_idx())
            else:
                thread = ptx.asm("mov.u32 $0, %tid.x;", results=[Int32])[0]
                self._keep(stage, start, start + self._size, thread)
                # Orders the four warps' writes before the MMAs' reads, on the epilogue's barrier.
                cute.arch.fence_view_async_shared()
                cute.arch.barrier(barrier_id=thread >> 7, number_of_threads=WARPGROUP_THREADS)
        self._start.set(start - tile_k)

    def _keep(self, stage: Any, start: Any, end: Any, thread: Any) -> None:
        pipeline = self._pipeline
        # The swizzle repeats every eight lines, so all of a thread's pieces have the same K.
        k = ((thread ^ (thread >> 3)) & 7) * _PIECE
        words = range(0, _PIECE, 4)
        masks = [_low_bytes(end - k - i) & ~_low_bytes(start - k - i) for i in words]
        base = pipeline.base + stage * pipeline.stage_bytes
        base = base + (thread & (WARPGROUP_THREADS - 1)) * _PIECE
        pieces = range(0, pipeline.stage_bytes, WARPGROUP_THREADS * _PIECE)
        for first in range(0, len(pieces), _BATCH):
            loaded = {at: ptx.load_shared(base + at, _PIECE) for at in pieces[first:][:_BATCH]}
            for at, piece in loaded.items():
                kept = [word & mask for word, mask in zip(piece, masks, strict=True)]
                ptx.store_shared(base + at, kept, _PIECE)
