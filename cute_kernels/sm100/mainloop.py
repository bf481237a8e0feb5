"""The MMA warp, and the mainloop's pipeline on Blackwell.

Each CTA of a pair fills its own stage behind its own full barrier, by TMA or by gather alike. The
second CTA's MMA warp issues nothing: it forwards each completion, as one more arrival at the
leader's full barrier. tcgen05.commit then arrives at the empty barriers of the whole cluster.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from cutlass import Int32, cute

from ..dsl.control_flow import elect_one, loop, when, where
from ..memory.barriers import PipelineState, init_barriers
from ..memory.layout import COPY_WARPS
from ..memory.pipeline import MainloopPipeline
from ..schedulers.queue import WorkTile
from . import encoding, tcgen05
from .accumulators import Accumulators
from .pair import CtaPair
from .resources import MMA_K_BYTES
from .scales import Scales


class UmmaPipeline(MainloopPipeline):
    def init_for(self, pair: CtaPair) -> None:
        variant = self.variant
        arrivals = 1 + (32 * COPY_WARPS if variant.uses_copy_warps else 0)
        init_barriers(self.full, self.stages, arrivals + Int32(pair.leads) * (pair.size - 1))
        init_barriers(self.empty, self.stages, variant.cluster_size // pair.size)

    def k_tiles(self, tile: WorkTile) -> Any:
        """An empty group multiplies one stage of zeros, which clears its accumulator."""
        k_tiles = super().k_tiles(tile)
        may_be_empty = self.variant.grouping == "cu_seqlens_k"
        return where(k_tiles > 0, k_tiles, 1) if may_be_empty else k_tiles


def relay(pipeline: UmmaPipeline, pair: CtaPair, tiles: Iterable[WorkTile]) -> None:
    """Runs the MMA warp of a pair's second CTA."""
    state = PipelineState(pipeline.stages)
    for tile in tiles:
        for _ in loop(pipeline.k_tiles(tile)):
            pipeline.wait_full(state)
            cute.arch.sync_warp()  # no lane is still waiting when the stage comes round again
            pair.arrive(state.barrier(pipeline.full))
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

    def issue(tile: WorkTile, k_tile: Any, acc: Any, scales_at: Any) -> None:
        if scales:
            scales.copy(cores, state.index, scales_at)
        for k_block, k in enumerate(k_blocks):
            a, b = _operands(pipeline, state.index, k)
            accumulate = True if k_block else k_tile > 0
            if not scales:
                cores.multiply(acc, a, b, accumulate)
                continue
            # Past K the operands are zeros, but a caller's padding of the scales may be NaN.
            with when(k_tile * variant.tile_k + k < tile.k_size if k_block else True):
                cores.multiply(acc, a, b, accumulate, *scales.of_k_block(scales_at, k_block))

    for tile in tiles:
        with accumulators.write(cores) as (acc, scales_at):
            for k_tile in loop(pipeline.k_tiles(tile)):
                pipeline.wait_full(state)
                cute.arch.sync_warp()
                tcgen05.after_sync()
                with elect_one():
                    issue(tile, k_tile, acc, scales_at)
                    cores.commit(state.barrier(pipeline.empty), everyone)
                state.advance()
