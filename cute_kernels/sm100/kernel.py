"""The Blackwell GEMM: one persistent, warp-specialised kernel for every op.

    warps 0-3   the epilogue: each is a team of its own, for the 32 rows that it can reach
    warp 4      loads a, b and block scales by TMA, multicasting what a cluster shares
    warp 5      owns tensor memory, and issues the MMAs
    warp 6      schedules tiles, in a cluster's first CTA
    warps 7-8   gather a by cp.async, if there is an a_idx

Sums stay in tensor memory, so one tile's epilogue runs beside the next tile's MMAs.
"""

from typing import Any

from cutlass import Int8, Int32, cute

from .. import load, ptx
from ..arguments import Arguments
from ..copies import copy_stages
from ..epilogue.epilogue import Epilogue
from ..epilogue.part import Team
from ..epilogue.staging import Staging, epilogue_routes
from ..panel import ALIGNMENT
from ..ring import BARRIER_BYTES, init_barriers
from ..schedulers.queue import QUEUE_BYTES, TileQueue
from ..shared_memory import CONTROL_BYTES
from ..tma import Descriptors
from ..trace import either, one_lane, times, when
from ..variant import Variant
from . import tcgen05
from .accumulators import BARRIERS, Accumulators, RowFragments, init_accumulators
from .line_scales import LineScales
from .mainloop import TensorStages, multiply, relay
from .pair import Pair
from .resources import EPILOGUE_WARPS, WARP_ROWS, TensorMemory, allot
from .scales import Scales

_TMA_WARP, _MMA_WARP, _SCHEDULER_WARP, _FIRST_COPY_WARP = range(EPILOGUE_WARPS, EPILOGUE_WARPS + 4)


class Kernel:
    residents = 1  # CTAs per SM

    def __init__(self, variant: Variant) -> None:
        resources = allot(variant)
        assert resources
        self.variant, self._resources = variant, resources
        self._memory, self._cores = TensorMemory.of(variant), tcgen05.TensorCores(variant)
        self._warps = _FIRST_COPY_WARP + (load.COPY_WARPS if variant.copies else 0)
        # Past 8 warps, the epilogue needs the others' registers. Only whole warpgroups can trade.
        self._trades = self._warps > 8
        self.threads = 32 * (12 if self._trades else self._warps)
        self.shared_memory = resources.bytes
        operands = load.operand_routes(variant)
        self.routes = Descriptors(*operands, *epilogue_routes(resources.buffers))

        # Offsets among the control words, which begin with the tile queue.
        self._accumulators_at = QUEUE_BYTES + 2 * resources.stages * BARRIER_BYTES
        self._inputs_at = self._accumulators_at + BARRIERS * BARRIER_BYTES
        self._inputs = EPILOGUE_WARPS * resources.buffers.input_slots
        self._allocation_at = self._inputs_at + self._inputs * BARRIER_BYTES
        assert self._allocation_at + 4 <= CONTROL_BYTES

    def run(self, arguments: Arguments, descriptors: Descriptors, *of_scales: Any) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._set_up(warp, [d for d in (*descriptors, *of_scales) if d is not None])
        self._allocate(warp)
        scales = Scales(self._stages, arguments.geometry, of_scales) if of_scales else None
        # All of the above overlaps the previous kernel. Its results are visible from here on.
        cute.arch.griddepcontrol_wait()

        epilogue, producers = either(warp < EPILOGUE_WARPS)
        with epilogue:
            if self._trades:
                cute.arch.setmaxregister_increase(248)
            self._finish(warp, arguments, descriptors)
        with producers:
            if self._trades:
                cute.arch.setmaxregister_decrease(128)  # in all, the 3 × 168 of the launch
            self._produce(warp, arguments, descriptors, scales)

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

    def _set_up(self, warp: Any, descriptors: list[Any]) -> None:
        variant, resources = self.variant, self._resources
        self._base = Int32(cute.arch.get_dyn_smem(Int8, ALIGNMENT).toint())
        self._control = control = self._base + resources.control_at
        self._pair = Pair(variant)
        self._queue = TileQueue(variant, control, readers=self._warps - 1)
        self._stages = TensorStages(variant, resources.stages, self._base, control + QUEUE_BYTES)
        with when(warp == _TMA_WARP), one_lane():
            for descriptor in descriptors:
                ptx.asm("prefetch.tensormap [$0];", descriptor)
        with when(warp == _MMA_WARP):
            self._stages.init_for(self._pair)
        with when(warp == _SCHEDULER_WARP):
            self._queue.init()
        with when(warp == 0):
            init_accumulators(control + self._accumulators_at, self._pair)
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
        self, warp: Any, arguments: Arguments, descriptors: Descriptors, scales: Scales | None
    ) -> None:
        with when(warp == _TMA_WARP):
            self._load(arguments, descriptors, scales)
        with when(warp == _MMA_WARP):
            self._multiply(scales)
        first_cta = (cute.arch.block_idx()[0] & (self.variant.cluster_size - 1)) == 0
        with when((warp == _SCHEDULER_WARP) & first_cta):
            self._queue.schedule(arguments)
        if self.variant.copies:
            with when((warp >= _FIRST_COPY_WARP) & (warp < self._warps)):
                copy_stages(self._stages, arguments, self._queue.tiles(), warp - _FIRST_COPY_WARP)

    def _load(self, arguments: Arguments, descriptors: Descriptors, scales: Scales | None) -> None:
        stages, tiles, more = self._stages, self._queue.tiles(), scales.load if scales else None
        cursor = load.load_with_tma(stages, arguments.geometry, descriptors, tiles, more)
        cute.arch.griddepcontrol_launch_dependents()
        # The last commits arrive when they will. This CTA must still be there.
        for _ in times(stages.count):
            cursor.wait_emptied(stages.emptied)
            cursor.advance()

    def _multiply(self, scales: Scales | None) -> None:
        leader, second = either(self._pair.leads)
        with leader:
            multiply(self._stages, scales, self._accumulators(), self._queue.tiles())
        with second:
            if self._pair.size > 1:
                relay(self._stages, self._pair, self._queue.tiles())

    def _finish(self, warp: Any, arguments: Arguments, descriptors: Descriptors) -> None:
        resources, buffers = self._resources, self._resources.buffers
        slots = self._base + resources.slots_at + warp * buffers.bytes
        barriers = self._control + self._inputs_at + warp * buffers.input_slots * BARRIER_BYTES
        staging = Staging(buffers, slots, barriers, team=warp, warp=0)
        bias = self._base + resources.bias_at + warp * buffers.bias_bytes
        team = Team(cute.arch.lane_idx(), 1, EPILOGUE_WARPS, bias, RowFragments(), staging)
        epilogue = Epilogue(buffers, team, arguments, descriptors)
        accumulators = self._accumulators()
        for tile in self._queue.tiles():
            part = epilogue.begin(tile, warp * WARP_ROWS)
            scales = LineScales(arguments, part) if self.variant.line_scales else None
            with accumulators.read(warp, idle=part.rows <= 0) as read:
                epilogue.finish(part, scales.applied_to(read) if scales else read)
        staging.drain()
