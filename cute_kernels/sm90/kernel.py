"""The Hopper GEMM: one persistent, warp-specialised kernel for every op.

    warp 0      loads a and b by TMA, multicasting what a cluster shares
    warp 1      schedules tiles, in a cluster's first CTA
    warps 2-3   copy by cp.async what TMA cannot: a gathered a, and the scales of FP8 or FP4
    warps 4-11  two consumer warpgroups: WGMMA, then the epilogue

Cooperative consumers split each tile's rows, or its columns with mixed input. Ping-pong consumers
take alternate tiles, and an order barrier alternates their mainloops, so that one's epilogue
overlaps the other's MMAs.
"""

from typing import Any

from cutlass import Int8, Int32, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, elect_one, if_else, when, where
from ..epilogue.buffers import WARPGROUP_THREADS
from ..epilogue.epilogue import Epilogue
from ..epilogue.part import EpilogueWarps
from ..epilogue.pipeline import EpiloguePipeline, epilogue_copies
from ..formats.fp8_blocks import Fp8Blocks
from ..memory.barriers import BARRIER_BYTES, arrive, barrier_at, init_barriers
from ..memory.copy_warps import run_copy_warp
from ..memory.layout import ALIGNMENT, COPY_WARPS
from ..memory.pipeline import MainloopPipeline
from ..memory.tma import TmaOperands
from ..memory.tma_warp import operand_copies, run_tma_warp
from ..params import Params
from ..schedulers.maps import Share
from ..schedulers.queue import QUEUE_BYTES, TileQueue, WorkTile
from ..variant import Variant
from .fixup import Fixup
from .fragments import SwappedFragments, WarpgroupFragments
from .mainloop import Mainloop
from .mixed_input import WgmmaMixedInputMainloop
from .promotion import BlockwiseMainloop, RowwiseMainloop
from .resources import (
    BLOCK_ROWS,
    CONSUMERS,
    WARPS,
    consumer_rows,
    ctas_per_sm,
    is_mixed_input,
    plan_smem,
    promotes,
    registers,
    sums_in_two_levels,
    uses_warp_mma,
    warps_per_tile,
)
from .two_level import TwoLevelMainloop
from .warp_mma import WarpMmaMainloop

_TMA_WARP, _SCHEDULER_WARP, _FIRST_COPY_WARP = 0, 1, 2


class Sm90Kernel:
    threads = (1 + CONSUMERS) * WARPGROUP_THREADS

    def __init__(self, variant: Variant) -> None:
        smem = plan_smem(variant)
        assert smem
        self.variant, self._smem = variant, smem
        self.shared_memory, self.ctas_per_sm = smem.bytes, ctas_per_sm(variant)
        self.tma_copies = TmaOperands(*operand_copies(variant), *epilogue_copies(smem.buffers))
        self._consumers_per_tile = 1 if variant.pingpong else CONSUMERS

    def describe_scales(self, params: Params) -> list[Any]:
        """No scales go by TMA."""
        return []

    def run(self, params: Params, descriptors: TmaOperands) -> None:
        """The kernel's body."""
        variant = self.variant
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._prologue(warp, descriptors)
        producer_registers, consumer_registers = registers(variant)
        producer, consumer = if_else(warp < WARPS)
        with producer:
            cute.arch.setmaxregister_decrease(producer_registers)
            self._produce(warp, params, descriptors)
        with consumer:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consume(warp - WARPS, params, descriptors)
        if variant.cluster_size > 1:
            # No CTA exits while a peer may still write to its shared memory or its barriers.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _prologue(self, warp: Any, descriptors: TmaOperands) -> None:
        """Partitions shared memory, prefetches the TMA descriptors and initialises the barriers."""
        variant, smem = self.variant, self._smem
        base = Int32(cute.arch.get_dyn_smem(Int8, ALIGNMENT).toint())
        # Broadcast by a shuffle, or ptxas would reread a slow special register in every loop. The
        # blockwise FP8 loop is the exception: its instructions are then scheduled worse.
        blockwise = isinstance(variant.format, Fp8Blocks)
        self._base = base if blockwise else cute.arch.make_warp_uniform(base)
        # Offsets among the control words, which begin with the tile queue.
        order = QUEUE_BYTES + 2 * smem.stages * BARRIER_BYTES
        inputs = order + CONSUMERS * BARRIER_BYTES
        input_count = smem.warp_sets * smem.buffers.load_stages
        assert smem.control_at + inputs + input_count * BARRIER_BYTES <= smem.bytes
        control = self._base + smem.control_at
        readers = 1 + CONSUMERS * WARPS + (COPY_WARPS if variant.uses_copy_warps else 0)
        paired = variant.ragged_rows and variant.cluster_m == 2 and variant.tile_m > BLOCK_ROWS
        self._queue = TileQueue(variant, control, readers, splits_tail=paired)
        self._pipeline = MainloopPipeline(variant, smem.stages, self._base, control + QUEUE_BYTES)
        self._order_barriers, self._input_barriers = control + order, control + inputs

        with when(warp == _TMA_WARP), elect_one():
            for descriptor in descriptors:
                if descriptor is not None:
                    ptx.asm("prefetch.tensormap [$0];", descriptor)
        with when(warp == _SCHEDULER_WARP):
            self._queue.init()
        with when(warp == _FIRST_COPY_WARP):
            self._pipeline.init(self._consumers_per_tile * WARPS)
        with when(warp == _FIRST_COPY_WARP + 1):
            init_barriers(self._order_barriers, CONSUMERS, WARPS)
            init_barriers(self._input_barriers, input_count, 1)
        # Every barrier of the cluster is initialised before any thread or TMA signals it.
        cute.arch.mbarrier_init_fence()
        if variant.cluster_size > 1:
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        # All of the above overlaps the previous kernel. Its results are visible from here on.
        cute.arch.griddepcontrol_wait()

    def _produce(self, warp: Any, params: Params, descriptors: TmaOperands) -> None:
        """The producer warpgroup."""
        with when(warp == _TMA_WARP):
            run_tma_warp(self._pipeline, params, descriptors, self._queue)
            # Late, or the next kernel would sit waiting on the SMs that sm_count left free.
            cute.arch.griddepcontrol_launch_dependents()
        first_cta = (cute.arch.block_idx()[0] & (self.variant.cluster_size - 1)) == 0
        with when((warp == _SCHEDULER_WARP) & first_cta):
            self._queue.schedule(params)
        if self.variant.uses_copy_warps:
            with when(warp >= _FIRST_COPY_WARP):
                run_copy_warp(self._pipeline, params, self._queue, warp - _FIRST_COPY_WARP)

    def _epilogue_warps(self, warp: Any) -> EpilogueWarps:
        """The warps that run this warp's epilogue with it: its warpgroup, or itself alone."""
        smem, buffers = self._smem, self._smem.buffers
        alone, thread = buffers.row_split > 1, cute.arch.thread_idx()[0] & (buffers.threads - 1)
        index = warp if alone else warp >> 2
        pipeline = EpiloguePipeline(
            buffers,
            self._base + smem.epilogue_at + index * buffers.bytes,
            self._input_barriers + index * buffers.load_stages * BARRIER_BYTES,
            index,
            0 if alone else warp & (WARPS - 1),
        )
        swapped = is_mixed_input(self.variant)
        return EpilogueWarps(
            thread,
            consumer_rows(self.variant) // buffers.row_step,
            self._consumers_per_tile * buffers.row_split,
            self._base + smem.bias_at + index * buffers.bias_bytes,
            SwappedFragments(thread, buffers) if swapped else WarpgroupFragments(thread),
            pipeline,
        )

    def _consume(self, warp: Any, params: Params, descriptors: TmaOperands) -> None:
        """A consumer warpgroup. `warp` counts from the first consumer warp."""
        variant, buffers, warps = self.variant, self._smem.buffers, self._epilogue_warps(warp)
        index, rows = warp >> 2, consumer_rows(variant)
        first_row = 0 if rows == variant.tile_m else index * rows
        warp_row = (warp & (buffers.row_split - 1)) * buffers.rows
        epilogue = Epilogue(buffers, warps, params, descriptors)
        mainloop: Any
        if isinstance(warps.fragments, SwappedFragments):
            mixed = WarpMmaMainloop if uses_warp_mma(variant) else WgmmaMixedInputMainloop
            mainloop = mixed(self._pipeline, params, index, warps.fragments)
        else:
            fragments = WarpgroupFragments(cute.arch.thread_idx()[0] & (WARPGROUP_THREADS - 1))
            plain = TwoLevelMainloop if sums_in_two_levels(variant) else Mainloop
            fp8 = BlockwiseMainloop if isinstance(variant.format, Fp8Blocks) else RowwiseMainloop
            mainloop = (fp8 if promotes(variant) else plain)(
                self._pipeline, first_row, warps.blocks, fragments, epilogue.deferred
            )
        order = OrderBarrier(self._order_barriers, index) if variant.pingpong else None

        def compute(tile: WorkTile) -> None:
            share, stored = Share.unpacked(tile.slot), tile
            if variant.stream_k:  # a slice but the last has no rows to store
                stored = tile._replace(rows=where(share.peers < 0, 0, tile.rows))
            if is_mixed_input(variant):
                part = epilogue.begin(stored._replace(n=tile.n * CONSUMERS + index), 0)
                mainloop.run(tile)
                accumulators = mainloop.accumulators(tile.rows - tile.m * variant.tile_m)
            else:
                part = epilogue.begin(stored, first_row + warp_row)
                # All warps of a consumer must agree on its rows. A part with no columns has none.
                live = where(part.has_columns, tile.rows - tile.m * variant.tile_m - first_row, 0)
                if promotes(variant):
                    mainloop.begin(params, tile)
                if order:
                    order.wait()
                on_issued = order.arrive if order else lambda: None
                mainloop.run(self._pipeline.k_tiles(tile), live, on_issued)
                accumulators = mainloop.accumulators(live)
            if variant.stream_k:
                Fixup(variant, params, warp & (warps_per_tile(variant) - 1)).run(
                    share, accumulators
                )
            epilogue.finish(part, mainloop.read)

        owner = Var(0)  # the ping-pong consumer that takes the next tile
        for tile in self._queue:
            if not variant.pingpong:
                compute(tile)
                continue
            mine, theirs = if_else(owner.get() == index)
            with mine:
                compute(tile)
            with theirs:
                mainloop.skip(self._pipeline.k_tiles(tile))
            owner.set(owner.get() ^ 1)
        if epilogue.deferred:
            epilogue.deferred.flush()
        warps.pipeline.wait_stores()


class OrderBarrier:
    """Makes the two ping-pong mainloops alternate.

    This is also what makes it safe to skip the other consumer's stages. A phase bit only tells one
    pass over the pipeline from the last, so a consumer must not wait for its own stages before the
    other has seen all of its own.
    """

    def __init__(self, barriers: Any, index: Any) -> None:
        self._mine = barrier_at(barriers + index * BARRIER_BYTES)
        self._theirs = barriers + (index ^ 1) * BARRIER_BYTES
        self._phase = Var(index ^ 1)  # the first consumer's first wait passes at once

    def wait(self) -> None:
        cute.arch.mbarrier_wait(self._mine, self._phase.get())
        self._phase.set(self._phase.get() ^ 1)

    def arrive(self) -> None:
        arrive(self._theirs)
