"""The MMA warp and the relay warp, and the mainloop's pipeline on Blackwell.

Each CTA of a pair fills its own stage behind its own full barrier. The second CTA's relay warp
forwards each completion, as one more arrival at the leader's. tcgen05.commit then arrives at the
empty barriers of the whole cluster.

A stage that is gathered or masked needs a proxy fence, which would stall the MMA warp. So every
CTA's relay warp takes that on, and the MMA warp waits for them at a ready barrier instead.
"""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from cutlass import Int32, cute

from ..dsl.control_flow import elect_one, loop, when, where
from ..memory.barriers import BARRIER_BYTES, PipelineState, init_barriers
from ..memory.group_edges import GroupEdges
from ..memory.layout import SCALE_RUN
from ..memory.pipeline import MainloopPipeline
from ..schedulers.queue import WorkTile
from ..variant import Variant
from . import encoding, tcgen05
from .accumulators import Accumulators
from .pair import CtaPair
from .resources import MMA_K_BYTES, needs_fence, promotes
from .scales import Scales


class UmmaPipeline(MainloopPipeline):
    BARRIERS = 3  # of each stage

    def __init__(self, variant: Variant, stages: int, base: Any, barriers: Any) -> None:
        super().__init__(variant, stages, base, barriers)
        self.pair = CtaPair(variant)
        self.ready = self.empty + stages * BARRIER_BYTES if needs_fence(variant) else self.full
        # Promotion reads a K tile's scales after its stage is released, by up to the accumulators.
        self.scale_stages += SCALE_RUN

    def init_barriers(self) -> None:
        variant, pair = self.variant, self.pair
        arrivals = 1 + (32 * variant.copy_warps if variant.uses_copy_warps else 0)
        if needs_fence(variant):
            init_barriers(self.ready, self.stages, pair.size)
        else:
            arrivals += Int32(pair.leads) * (pair.size - 1)
        init_barriers(self.full, self.stages, arrivals)
        init_barriers(self.empty, self.stages, variant.cluster_size // pair.size)

    def k_tiles(self, tile: WorkTile) -> Any:
        """Where TMA clips K, an empty group multiplies a stage of zeros, to clear its result."""
        k_tiles = super().k_tiles(tile)
        clipped = self.variant.grouping == "cu_seqlens_k" and not self.variant.k_major_groups
        return where(k_tiles > 0, k_tiles, 1) if clipped else k_tiles


def relay(pipeline: UmmaPipeline, tiles: Iterable[WorkTile]) -> None:
    """Runs the relay warp."""
    variant, state = pipeline.variant, PipelineState(pipeline.stages)
    for tile in tiles:
        edges = GroupEdges(pipeline, tile) if variant.k_major_groups else None
        for _ in loop(pipeline.k_tiles(tile)):
            state.wait_full(pipeline.full)
            if edges:
                edges.mask(state.index)
            if needs_fence(variant):
                cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()  # no lane is still waiting when the stage comes round again
            pipeline.pair.publish(state.barrier(pipeline.ready))
            state.advance()


def _operands(pipeline: MainloopPipeline, stage: Any, k: int) -> Iterator[Any]:
    """The descriptors of a and of b, from item `k` of a stage on."""
    start = tcgen05.field(pipeline.base) + stage * (pipeline.stage_bytes >> 4)
    for layout, base, corner, k_major in (
        (pipeline.a, 0, (0, k), pipeline.a.storage.row_major),
        (pipeline.b, pipeline.a.bytes, (k, 0), not pipeline.b.storage.row_major),
    ):
        offset = base + layout.unswizzled(*layout.inner_outer(*corner))
        fields = encoding.operand_descriptor(layout, k_major)
        yield tcgen05.descriptor(fields, start + (offset >> 4))


def multiply(
    pipeline: UmmaPipeline,
    scales: Scales | None,
    accumulators: Accumulators,
    tiles: Iterable[WorkTile],
) -> None:
    """Runs the MMA warp of a leader CTA."""
    variant, state = pipeline.variant, PipelineState(pipeline.stages)
    cores = tcgen05.TensorCores(variant)
    everyone = (1 << variant.cluster_size) - 1 if variant.cluster_size > 1 else None
    k_blocks = range(0, variant.tile_k, MMA_K_BYTES // pipeline.a.item_bytes)
    promoted = promotes(variant)

    def issue(tile: WorkTile, k_tile: Any, acc: Any, scales_at: Any) -> None:
        if scales:
            scales.copy(cores, state.index, scales_at)
        for k_block, k in enumerate(k_blocks):
            a, b = _operands(pipeline, state.index, k)
            accumulate = k_block > 0 if promoted or k_block else k_tile > 0
            if not scales:
                cores.multiply(acc, a, b, accumulate)
                continue
            # Outside the tile's range of K the operands are zeros, but the scales may be NaN.
            start = k_tile * variant.tile_k + k
            inside = start < tile.k_size if k_block else True
            if variant.k_major_groups:
                start = start + pipeline.first_k(tile) - tile.first_k
                inside, accumulate = (start < tile.k_size) & (start > -MMA_K_BYTES), start > 0
            with when(inside):
                cores.multiply(acc, a, b, accumulate, *scales.of_k_block(scales_at, k_block))

    for tile in tiles:
        with nullcontext() if promoted else accumulators.write(cores) as whole:
            for k_tile in loop(pipeline.k_tiles(tile)):
                with nullcontext(whole) if whole else accumulators.write(cores) as (acc, scales_at):
                    # No tcgen05.fence: a stage is written by no tcgen05 instruction.
                    pipeline.pair.acquire(state.barrier(pipeline.ready), state.phase)
                    cute.arch.sync_warp()
                    with elect_one():
                        issue(tile, k_tile, acc, scales_at)
                        cores.commit(state.barrier(pipeline.empty), everyone)
                state.advance()
    accumulators.drain()
