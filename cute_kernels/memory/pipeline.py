"""The mainloop's pipeline: the shared-memory stages through which a and b stream."""

from typing import Any

from cutlass import cute

from ..dsl.control_flow import where
from ..schedulers.queue import WorkTile
from ..variant import Variant
from .barriers import BARRIER_BYTES, PipelineState, arrive, init_barriers
from .layout import COPY_WARPS, SCALE_RUN, operand_layouts, scale_bytes


class MainloopPipeline:
    """A stage is a's tile, then b's. Scales have a longer ring of their own, after the stages."""

    def __init__(self, variant: Variant, stages: int, base: Any, barriers: Any) -> None:
        self.variant = variant
        self.stages = stages
        self.a, self.b = operand_layouts(variant)
        self.stage_bytes = self.a.bytes + self.b.bytes
        self.scale_stages = stages + SCALE_RUN
        self.base = base
        self.full = barriers
        self.empty = barriers + stages * BARRIER_BYTES

    def init(self, consumer_warps: int) -> None:
        copiers = 32 * COPY_WARPS if self.variant.uses_copy_warps else 0
        init_barriers(self.full, self.stages, 1 + copiers)
        # A multicast overwrites the peers' stages too, so their consumers must also be done.
        init_barriers(self.empty, self.stages, consumer_warps * self.variant.cluster_size)

    def scales(self, stage: Any) -> Any:
        """The address of a scale stage."""
        return self.base + self.stages * self.stage_bytes + stage * scale_bytes(self.variant)

    def first_k(self, tile: WorkTile) -> Any:
        """Where a work tile's first K tile starts."""
        return tile.first_k & -self.variant.tile_k if self.variant.k_major_groups else tile.first_k

    def k_tiles(self, tile: WorkTile) -> Any:
        """The number of K tiles, and so of stages, in a work tile."""
        size, tile_k = tile.k_size, self.variant.tile_k
        if self.variant.k_major_groups:
            size = where(size > 0, size + (tile.first_k & (tile_k - 1)), 0)
        return (size + (tile_k - 1)) >> (tile_k.bit_length() - 1)

    def wait_full(self, state: PipelineState) -> None:
        """The consumer's wait, before it multiplies a stage."""
        state.wait_full(self.full)
        # cp.async writes in the generic proxy, and the MMAs read in the async proxy.
        if self.variant.operands.a_idx:
            cute.arch.fence_view_async_shared()

    def release(self, stage: Any, after: Any = None) -> None:
        """Called by each consumer warp once it has read a stage. `after` is as in `arrive`."""
        arrive(self.empty + stage * BARRIER_BYTES, self.variant.cluster_size, after=after)
