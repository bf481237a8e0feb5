"""The TMA warp: the producer that loads a and b into the mainloop's pipeline."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from cutlass import Int32, cute

from ..dsl.control_flow import Var, elect_one, loop, when
from ..params import Params
from ..schedulers.queue import WorkTile, cluster_position
from ..variant import Variant
from .barriers import PipelineState, barrier_at
from .layout import operand_layouts
from .pipeline import MainloopPipeline
from .tma import Coord, TmaCopy, TmaOperands


def operand_copies(variant: Variant) -> tuple[TmaCopy | None, TmaCopy]:
    """The TMA copies of a and of b. A gathered a has none."""
    a, b = operand_layouts(variant)
    copy = partial(TmaCopy, sm100=variant.sm100)
    ragged = "load" if variant.grouping == "cu_seqlens_k" and not variant.k_major_groups else None
    copy_a = None if variant.operands.a_idx else copy(a, ragged, variant.cluster_n, "row")
    # amax is taken over whole tiles, so it needs the columns past the edge to be zeros.
    overhang = None if variant.operands.amax else "col"
    # Where a tile is gates and then ups, the first CTA of a pair holds the gates.
    one_half = variant.mma_ctas > 1 and variant.gated_product and variant.gate_halves
    multicast = variant.cluster_m // variant.mma_ctas
    return copy_a, copy(b, ragged, multicast, overhang, one_half, bool(variant.operands.b_up))


def cta_mask(count: int, stride: int, index: Any, indices: int, step: int) -> Any:
    """A multicast mask of `count` CTAs, `stride` ranks apart, from rank ``index * step`` on.

    `index` is below `indices`.
    """
    mask = sum(1 << (i * stride) for i in range(count))
    if indices <= 2:
        return mask * (1 + index * ((1 << step) - 1))
    return Int32(mask) << (index * step)


def run_tma_warp(
    pipeline: MainloopPipeline,
    params: Params,
    descriptors: TmaOperands,
    tiles: Iterable[WorkTile],
    load_more: Callable[[WorkTile, Any, PipelineState], None] | None = None,
) -> PipelineState:
    """Loads every K tile of `tiles`, and returns the final pipeline state.

    The elected lane also calls ``load_more(tile, k, state)`` for each stage.
    """
    variant, state = pipeline.variant, PipelineState(pipeline.stages)
    copy_a, copy_b = operand_copies(variant)
    of_b = (descriptors.b, descriptors.b_up) if copy_b.pair else descriptors.b
    m, n = cluster_position(variant)
    same_rows = cta_mask(variant.cluster_n, variant.cluster_m, m, variant.cluster_m, 1)
    same_cols = cta_mask(
        copy_b.multicast, variant.mma_ctas, n, variant.cluster_n, variant.cluster_m
    )
    half, issued = 0, Var(0)
    if variant.mma_ctas > 1:  # b is shared with the same CTA of the other pairs
        m, half = m >> 1, m & 1
        same_cols = Int32(same_cols) << half
    for tile in tiles:
        row, end = tile.first_row + tile.m * variant.tile_m, tile.first_k + tile.k_size
        in_a = Coord(row, 0, tile.group, end, edge=tile.first_row + tile.rows)
        in_b = Coord(0, tile.n * variant.tile_n, tile.group, end, edge=params.n, half=half)
        if variant.mma_ctas > 1 and not copy_b.one_half:
            in_b = in_b._replace(col=in_b.col + half * pipeline.b.cols)
        expected = pipeline.b.bytes + (copy_a.bytes(params.m, in_a) if copy_a else 0)
        for k_tile in loop(pipeline.k_tiles(tile)):
            k = pipeline.first_k(tile) + k_tile * variant.tile_k
            base = pipeline.base + state.index * pipeline.stage_bytes
            full = state.barrier(pipeline.full)
            state.wait_empty(pipeline.empty)
            if head_start := variant.format.head_start:
                with when(issued.get() == head_start // variant.tile_k):
                    cute.arch.mbarrier_wait(barrier_at(pipeline.full), 0)
                issued.set(issued.get() + 1)
            with elect_one():
                if load_more:  # first, as it adds to the bytes that the barrier expects
                    load_more(tile, k, state)
                cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(full), expected)
                coord = in_b._replace(row=k >> (variant.format.b_packing.bit_length() - 1))
                copy_b.load(of_b, coord, base + pipeline.a.bytes, full, m, same_cols)
                if copy_a:
                    copy_a.load(descriptors.a, in_a._replace(col=k), base, full, n, same_rows)
            state.advance()
    return state
