"""The Blackwell GEMM: one persistent, warp-specialised kernel for every op.

    warps 0-3   the epilogue: each works alone on the 32 rows of tensor memory that it can reach
    warp 4      loads a, b and block scales by TMA, multicasting what a cluster shares
    warp 5      owns tensor memory, and issues the MMAs
    warp 6      schedules tiles, in a cluster's first CTA
    warp 7      relays each full stage to the MMA warp, from a pair's second CTA or with a fence
    warps 8-11  copy by cp.async what TMA cannot: a gathered a, and fp32 block scales

Accumulators stay in tensor memory, so one tile's epilogue runs beside the next tile's MMAs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32, Int8, Int32, cute

from ..dsl import ptx
from ..dsl.control_flow import elect_one, if_else, loop, when, where
from ..epilogue.epilogue import Epilogue, ReadAccumulator
from ..epilogue.part import EpilogueWarps
from ..epilogue.pipeline import EpiloguePipeline, epilogue_copies
from ..formats.block_scaled import BlockScaled
from ..memory.barriers import BARRIER_BYTES, init_barriers
from ..memory.copy_warps import run_copy_warp
from ..memory.layout import ALIGNMENT
from ..memory.smem_plan import CONTROL_BYTES
from ..memory.tma import TmaOperands
from ..memory.tma_warp import operand_copies, run_tma_warp
from ..params import Params
from ..schedulers.launch_control import LAUNCH_CONTROL_BYTES, LaunchControl
from ..schedulers.queue import QUEUE_BYTES, TileQueue, WorkTile
from ..variant import Variant
from . import tcgen05
from .accumulators import BARRIERS, Accumulators, RowFragments, init_accumulators
from .mainloop import UmmaPipeline, multiply, relay
from .promotion import Promotion
from .resources import EPILOGUE_WARPS, WARP_ROWS, TensorMemory, needs_fence, plan_smem, promotes
from .scales import Scales, describe_scales

_TMA_WARP, _MMA_WARP, _SCHEDULER_WARP, _RELAY_WARP = range(EPILOGUE_WARPS, EPILOGUE_WARPS + 4)
_FIRST_COPY_WARP = _RELAY_WARP + 1


def _zero_if_empty(read: ReadAccumulator, tile: WorkTile) -> ReadAccumulator:
    """No MMA writes the accumulator of an empty group whose K is contiguous."""
    return lambda *span: {
        cell: where(tile.k_size > 0, value, 0.0, Float32) for cell, value in read(*span).items()
    }


class Sm100Kernel:
    ctas_per_sm = 1  # CTAs per SM

    def __init__(self, variant: Variant) -> None:
        smem = plan_smem(variant)
        assert smem
        self.variant, self._smem = variant, smem
        self._memory, self._cores = TensorMemory.of(variant), tcgen05.TensorCores(variant)
        self._warps = _FIRST_COPY_WARP + (variant.copy_warps if variant.uses_copy_warps else 0)
        # Past 8 warps, the epilogue needs the others' registers.
        self._moves_registers = self._warps > 8
        self.threads = 32 * self._warps
        self.shared_memory = smem.bytes
        operands = operand_copies(variant)
        self.tma_copies = TmaOperands(*operands, *epilogue_copies(smem.buffers))

        # Offsets among the control words, which begin with the tile queue.
        self._pipeline_at = QUEUE_BYTES + LAUNCH_CONTROL_BYTES
        barriers = UmmaPipeline.BARRIERS * smem.stages
        self._accumulators_at = self._pipeline_at + barriers * BARRIER_BYTES
        self._inputs_at = self._accumulators_at + BARRIERS * BARRIER_BYTES
        self._inputs = EPILOGUE_WARPS * smem.buffers.load_stages
        self._allocation_at = self._inputs_at + self._inputs * BARRIER_BYTES
        assert self._allocation_at + 4 <= CONTROL_BYTES

    def describe_scales(self, params: Params) -> list[Any]:
        """On the host: the descriptors of scales that go by TMA, which `run` gets last."""
        by_tma = isinstance(self.variant.format, BlockScaled)
        return describe_scales(self.variant, params) if by_tma else []

    def run(self, params: Params, descriptors: TmaOperands, *of_scales: Any) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._prologue(warp, [d for d in (*descriptors, *of_scales) if d is not None])
        self._allocate(warp)
        scales = Scales(self._pipeline, params, of_scales) if of_scales else None
        # All of the above overlaps the previous kernel. Its results are visible from here on.
        cute.arch.griddepcontrol_wait()

        epilogue, producers = if_else(warp < EPILOGUE_WARPS)
        with epilogue:
            if self._moves_registers:
                cute.arch.setmaxregister_increase(248)
            self._finish(warp, params, descriptors)
        with producers:
            if self._moves_registers:
                cute.arch.setmaxregister_decrease(128)  # in all, the 3 × 168 of the launch
            self._produce(warp, params, descriptors, scales)

        # Nothing is freed while any warp of the cluster may still use it.
        tcgen05.before_sync()
        self._sync_cluster()
        with when(warp == _MMA_WARP):
            tcgen05.after_sync()
            self._cores.free(self._tensor_base, self._memory.allocated)

    def _sync_cluster(self) -> None:
        cute.arch.sync_warp()
        if self.variant.cluster_size == 1:
            cute.arch.sync_threads()
            return
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()

    def _prologue(self, warp: Any, descriptors: list[Any]) -> None:
        variant, smem = self.variant, self._smem
        self._base = Int32(cute.arch.get_dyn_smem(Int8, ALIGNMENT).toint())
        self._control = control = self._base + smem.control_at
        self._queue = TileQueue(variant, control, readers=self._warps - 1)
        self._pipeline = UmmaPipeline(variant, smem.stages, self._base, control + self._pipeline_at)
        self._pair, self._source = self._pipeline.pair, None
        if variant.launch_control:
            self._source = LaunchControl(control + QUEUE_BYTES, variant.cluster_size)
        with when(warp == _TMA_WARP), elect_one():
            for descriptor in descriptors:
                ptx.asm("prefetch.tensormap [$0];", descriptor)
        with when(warp == _MMA_WARP):
            self._pipeline.init_barriers()
        with when(warp == _SCHEDULER_WARP):
            self._queue.init()
            if self._source:
                self._source.init()
        with when(warp == 0):
            init_accumulators(self._memory, control + self._accumulators_at, self._pair)
            init_barriers(control + self._inputs_at, self._inputs, 1)
        # Every barrier is initialised before it is signalled, and a pair runs before it allocates.
        cute.arch.mbarrier_init_fence()
        self._sync_cluster()

    def _allocate(self, warp: Any) -> None:
        result = self._control + self._allocation_at
        with when(warp == _MMA_WARP):
            self._cores.allocate(result, self._memory.allocated)
        tcgen05.before_sync()
        cute.arch.sync_threads()
        tcgen05.after_sync()
        self._tensor_base = cute.arch.make_warp_uniform(ptx.load_shared(result, 4)[0])

    def _accumulators(self) -> Accumulators:
        barriers = self._control + self._accumulators_at
        return Accumulators(self._memory, self._tensor_base, barriers, self._pair)

    def _produce(
        self, warp: Any, params: Params, descriptors: TmaOperands, scales: Scales | None
    ) -> None:
        with when(warp == _TMA_WARP):
            self._load(params, descriptors, scales)
        with when(warp == _MMA_WARP):
            issue = partial(multiply, self._pipeline, scales, self._accumulators())
            self._run_where(self._pair.leads, issue)
        with when(warp == _RELAY_WARP):
            second = self._pair.size > 1 and ~self._pair.leads
            self._run_where(needs_fence(self.variant) or second, partial(relay, self._pipeline))
        first_cta = (cute.arch.block_idx()[0] & (self.variant.cluster_size - 1)) == 0
        with when((warp == _SCHEDULER_WARP) & first_cta):
            self._queue.schedule(params, self._source)
        if self.variant.uses_copy_warps:
            with when(warp >= _FIRST_COPY_WARP):
                run_copy_warp(self._pipeline, params, self._queue, warp - _FIRST_COPY_WARP)

    def _load(self, params: Params, descriptors: TmaOperands, scales: Scales | None) -> None:
        pipeline, tiles, more = self._pipeline, self._queue, scales.load if scales else None
        state = run_tma_warp(pipeline, params, descriptors, tiles, more)
        cute.arch.griddepcontrol_launch_dependents()
        # The last commits arrive when they will. This CTA must still be there.
        for _ in loop(pipeline.stages):
            state.wait_empty(pipeline.empty)
            state.advance()

    def _run_where(self, condition: Any, role: Callable[[TileQueue], None]) -> None:
        """In the other CTAs the warp only reads the queue, which waits for all its readers."""
        active, idle = if_else(condition)
        with active:
            if condition is not False:
                role(self._queue)
        with idle:
            for _ in self._queue if condition is not True else ():
                pass

    def _finish(self, warp: Any, params: Params, descriptors: TmaOperands) -> None:
        smem, buffers = self._smem, self._smem.buffers
        base = self._base + smem.epilogue_at + warp * buffers.bytes
        barriers = self._control + self._inputs_at + warp * buffers.load_stages * BARRIER_BYTES
        stores = EpiloguePipeline(buffers, base, barriers, index=warp, warp=0)
        bias = self._base + smem.bias_at + warp * buffers.bias_bytes
        warps = EpilogueWarps(cute.arch.lane_idx(), 1, EPILOGUE_WARPS, bias, RowFragments(), stores)
        epilogue = Epilogue(buffers, warps, params, descriptors)
        accumulators = self._accumulators()
        promotion = Promotion(self._pipeline, accumulators, warp)
        for tile in self._queue:
            part = epilogue.begin(tile, warp * WARP_ROWS)
            if promotes(self.variant):
                epilogue.finish(part, promotion.run(tile))
                continue
            scaled = self.variant.format.load_epilogue_scales(self.variant, params, part)
            with accumulators.read(warp, idle=part.rows <= 0) as read:
                read = _zero_if_empty(read, tile) if self.variant.k_major_groups else read
                epilogue.finish(part, partial(scaled, read) if scaled else read)
        stores.wait_stores()
