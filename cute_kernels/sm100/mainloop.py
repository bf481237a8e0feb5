"""The MMA warp, and what the stages' barriers mean on Blackwell.

Each CTA of a pair fills its own stage behind its own barrier, by TMA or by gather alike. The second
CTA's MMA warp issues nothing: it passes each completion on, as one more arrival at the leader's
barrier. The tensor cores themselves then announce that a stage is empty, to the whole cluster.
"""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, cute

from ..load import COPY_WARPS, Stages
from ..ring import Cursor, init_barriers
from ..schedulers.queue import Tile
from ..trace import one_lane, times, when, where
from . import encoding, tcgen05
from .accumulators import Accumulators
from .pair import Pair
from .resources import MMA_DEPTH
from .scales import Scales


class TensorStages(Stages):
    def init_for(self, pair: Pair) -> None:
        variant = self.variant
        arrivals = 1 + (32 * COPY_WARPS if variant.copies else 0)
        init_barriers(self.filled, self.count, arrivals + Int32(pair.leads) * (pair.size - 1))
        init_barriers(self.emptied, self.count, variant.cluster_size // pair.size)

    def blocks(self, tile: Tile) -> Any:
        """An empty group multiplies one stage of zeros, which is how its sums are cleared."""
        blocks = super().blocks(tile)
        return where(blocks > 0, blocks, 1) if self.variant.grouping == "cu_seqlens_k" else blocks


def relay(stages: TensorStages, pair: Pair, tiles: Iterator[Tile]) -> None:
    """The whole life of the MMA warp of a pair's second CTA."""
    cursor = Cursor(stages.count)
    for tile in tiles:
        for _ in times(stages.blocks(tile)):
            stages.wait_filled(cursor)
            cute.arch.sync_warp()  # no lane is still waiting when the stage comes round again
            pair.arrive(cursor.barrier(stages.filled))
            cursor.advance()


def _operands(stages: Stages, slot: Any, k: int) -> Iterator[Any]:
    """The descriptors of a and of b, from item `k` of a stage on."""
    start = tcgen05.field(stages.base) + slot * (stages.bytes >> 4)
    for panel, base, corner, k_major in (
        (stages.a, 0, (0, k), stages.a.storage.row_major),
        (stages.b, stages.a.bytes, (k, 0), not stages.b.storage.row_major),
    ):
        offset = base + panel.unswizzled(*panel.inner_outer(*corner))
        yield tcgen05.descriptor(encoding.operand_descriptor(panel, k_major), start + (offset >> 4))


def multiply(
    stages: TensorStages, scales: Scales | None, accumulators: Accumulators, tiles: Iterator[Tile]
) -> None:
    """The whole life of a leading MMA warp."""
    variant, cursor = stages.variant, Cursor(stages.count)
    cores = tcgen05.TensorCores(variant)
    everyone = (1 << variant.cluster_size) - 1 if variant.cluster_size > 1 else None
    steps = range(0, variant.tile_k, MMA_DEPTH // stages.a.item_bytes)

    def issue(tile: Tile, block: Any, sums: Any, scales_at: Any) -> None:
        if scales:
            scales.copy(cores, cursor.slot, scales_at)
        for step, k in enumerate(steps):
            a, b = _operands(stages, cursor.slot, k)
            add = True if step else block > 0
            if not scales:
                cores.multiply(sums, a, b, add)
                continue
            # Past K the operands are zeros, but a caller's padding of the scales may be NaN.
            with when(block * variant.tile_k + k < tile.depth if step else True):
                cores.multiply(sums, a, b, add, *scales.of_step(scales_at, step))

    for tile in tiles:
        with accumulators.write(cores) as (sums, scales_at):
            for block in times(stages.blocks(tile)):
                stages.wait_filled(cursor)
                cute.arch.sync_warp()
                tcgen05.after_sync()
                with one_lane():
                    issue(tile, block, sums, scales_at)
                    cores.commit(cursor.barrier(stages.emptied), everyone)
                cursor.advance()
