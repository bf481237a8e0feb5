"""The Hopper GEMM: one persistent, warp-specialised kernel for every op.

    warp 0      loads a and b by TMA, multicasting what a cluster shares
    warp 1      schedules tiles, in a cluster's first CTA
    warps 2-3   copy by cp.async what TMA cannot: a gathered a, and the scales of FP8 or FP4
    warps 4-11  two consumer warpgroups: WGMMA, then the epilogue

Cooperative consumers split each tile's rows, or its columns if they decode b. Ping-pong consumers
take alternate tiles and take turns at the tensor cores, so that one's epilogue hides behind the
other's MMAs.
"""

from typing import Any

from cutlass import Int8, Int32, cute

from .. import load, ptx
from ..arguments import Arguments
from ..copies import copy_stages
from ..epilogue.buffers import TEAM_THREADS
from ..epilogue.epilogue import Epilogue
from ..epilogue.part import Team
from ..epilogue.staging import Staging, epilogue_routes
from ..panel import ALIGNMENT
from ..ring import BARRIER_BYTES, arrive, barrier_at, init_barriers
from ..schedulers.queue import QUEUE_BYTES, Tile, TileQueue
from ..tma import Descriptors
from ..trace import Var, either, one_lane, when, where
from ..variant import Variant
from .decoding import DecodingMainloop
from .fragments import SwappedFragments, WarpgroupFragments
from .mainloop import Mainloop
from .promotion import PromotingMainloop
from .resources import BLOCK_ROWS, CONSUMERS, WARPS, allot, consumer_rows, registers, residents

_TMA_WARP, _SCHEDULER_WARP, _FIRST_COPY_WARP = 0, 1, 2


class Kernel:
    threads = (1 + CONSUMERS) * TEAM_THREADS

    def __init__(self, variant: Variant) -> None:
        resources = allot(variant)
        assert resources
        self.variant, self._resources = variant, resources
        self.shared_memory, self.residents = resources.bytes, residents(variant)
        self.routes = Descriptors(
            *load.operand_routes(variant), *epilogue_routes(resources.buffers)
        )
        self._consumers_per_tile = 1 if variant.pingpong else CONSUMERS

    def run(self, arguments: Arguments, descriptors: Descriptors) -> None:
        variant = self.variant
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        self._set_up(warp, descriptors)
        producer_registers, consumer_registers = registers(variant)
        producer, consumer = either(warp < WARPS)
        with producer:
            cute.arch.setmaxregister_decrease(producer_registers)
            self._produce(warp, arguments, descriptors)
        with consumer:
            cute.arch.setmaxregister_increase(consumer_registers)
            self._consume(warp - WARPS, arguments, descriptors)
        if variant.cluster_size > 1:
            # No CTA exits while a peer may still write to its shared memory or its barriers.
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()

    def _set_up(self, warp: Any, descriptors: Descriptors) -> None:
        variant, resources = self.variant, self._resources
        base = Int32(cute.arch.get_dyn_smem(Int8, ALIGNMENT).toint())
        # Through a shuffle, or ptxas would derive it from a slow special register in every loop.
        # The FP8 loop is the exception: its instructions are then scheduled worse.
        self._base = base if variant.b_scales else cute.arch.make_warp_uniform(base)
        stage_barriers = QUEUE_BYTES
        turns = stage_barriers + 2 * resources.stages * BARRIER_BYTES
        inputs = turns + CONSUMERS * BARRIER_BYTES
        input_count = resources.teams * resources.buffers.input_slots
        assert resources.control_at + inputs + input_count * BARRIER_BYTES <= resources.bytes
        control = self._base + resources.control_at
        readers = 1 + CONSUMERS * WARPS + (load.COPY_WARPS if variant.copies else 0)
        paired = variant.ragged_rows and variant.cluster_m == 2 and variant.tile_m > BLOCK_ROWS
        self._queue = TileQueue(variant, control, readers, shares_out=paired)
        self._stages = load.Stages(variant, resources.stages, self._base, control + stage_barriers)
        self._turns, self._input_barriers = control + turns, control + inputs

        with when(warp == _TMA_WARP), one_lane():
            for descriptor in descriptors:
                if descriptor is not None:
                    ptx.asm("prefetch.tensormap [$0];", descriptor)
        with when(warp == _SCHEDULER_WARP):
            self._queue.init()
        with when(warp == _FIRST_COPY_WARP):
            self._stages.init(self._consumers_per_tile * WARPS)
        with when(warp == _FIRST_COPY_WARP + 1):
            init_barriers(self._turns, CONSUMERS, WARPS)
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

    def _produce(self, warp: Any, arguments: Arguments, descriptors: Descriptors) -> None:
        with when(warp == _TMA_WARP):
            load.load_with_tma(self._stages, arguments.geometry, descriptors, self._queue.tiles())
            # Late, so that the next kernel does not wait on the SMs that sm_count left free.
            cute.arch.griddepcontrol_launch_dependents()
        first_cta = (cute.arch.block_idx()[0] & (self.variant.cluster_size - 1)) == 0
        with when((warp == _SCHEDULER_WARP) & first_cta):
            self._queue.schedule(arguments)
        if self.variant.copies:
            with when(warp >= _FIRST_COPY_WARP):
                copy_stages(self._stages, arguments, self._queue.tiles(), warp - _FIRST_COPY_WARP)

    def _team(self, warp: Any) -> Team:
        """The epilogue's team is the warpgroup, or the warp alone."""
        resources, buffers = self._resources, self._resources.buffers
        alone, thread = buffers.spread > 1, cute.arch.thread_idx()[0] & (buffers.threads - 1)
        index = warp if alone else warp >> 2
        staging = Staging(
            buffers,
            self._base + resources.slots_at + index * buffers.bytes,
            self._input_barriers + index * buffers.input_slots * BARRIER_BYTES,
            index,
            0 if alone else warp & (WARPS - 1),
        )
        return Team(
            thread,
            consumer_rows(self.variant) // buffers.pitch,
            self._consumers_per_tile * buffers.spread,
            self._base + resources.bias_at + index * buffers.bias_bytes,
            SwappedFragments(thread, buffers)
            if self.variant.decoding
            else WarpgroupFragments(thread),
            staging,
        )

    def _consume(self, warp: Any, arguments: Arguments, descriptors: Descriptors) -> None:
        variant, buffers, team = self.variant, self._resources.buffers, self._team(warp)
        index, rows = warp >> 2, consumer_rows(variant)
        first_row = 0 if rows == variant.tile_m else index * rows
        team_row = (warp & (buffers.spread - 1)) * buffers.rows
        epilogue = Epilogue(buffers, team, arguments, descriptors)
        mainloop: Any
        if isinstance(team.fragments, SwappedFragments):
            mainloop = DecodingMainloop(self._stages, arguments, index, team.fragments)
        else:
            fragments = WarpgroupFragments(cute.arch.thread_idx()[0] & (TEAM_THREADS - 1))
            mainloop = (PromotingMainloop if variant.b_scales else Mainloop)(
                self._stages, first_row, team.blocks, fragments, epilogue.backlog
            )
        turns = _Turns(self._turns, index) if variant.pingpong else None

        def compute(tile: Tile) -> None:
            if variant.decoding:
                part = epilogue.begin(tile._replace(n=tile.n * CONSUMERS + index), 0)
                mainloop.run(tile)
            else:
                part = epilogue.begin(tile, first_row + team_row)
                # All warps of a consumer must agree on its rows. A part with no columns has none.
                live = where(part.has_columns, tile.rows - tile.m * variant.tile_m - first_row, 0)
                if turns:
                    turns.wait()
                mainloop.run(self._stages.blocks(tile), live, turns.pass_on if turns else _nothing)
            epilogue.finish(part, mainloop.read)

        owner = Var(0)
        for tile in self._queue.tiles():
            if not variant.pingpong:
                compute(tile)
                continue
            mine, theirs = either(owner.get() == index)
            with mine:
                compute(tile)
            with theirs:
                mainloop.skip(self._stages.blocks(tile))
            owner.set(owner.get() ^ 1)
        if epilogue.backlog:
            epilogue.backlog.flush()
        team.staging.drain()


def _nothing() -> None:
    pass


class _Turns:
    """Orders the two ping-pong mainloops.

    This is also what makes it safe to skip the other's stages: a wait can only tell a barrier's
    present lap from the last, so a consumer must not start before the other has seen its own.
    """

    def __init__(self, barriers: Any, index: Any) -> None:
        self._mine = barrier_at(barriers + index * BARRIER_BYTES)
        self._theirs = barriers + (index ^ 1) * BARRIER_BYTES
        self._lap = Var(index ^ 1)  # the first consumer's first wait passes at once

    def wait(self) -> None:
        cute.arch.mbarrier_wait(self._mine, self._lap.get())
        self._lap.set(self._lap.get() ^ 1)

    def pass_on(self) -> None:
        arrive(self._theirs)
