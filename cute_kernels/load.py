"""The ring of shared-memory stages through which a and b stream, and the TMA warp."""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Int32, cute

from .arguments import Geometry
from .panel import SCALE_RUN, operand_panels, scale_bytes
from .ring import BARRIER_BYTES, Cursor, arrive, barrier_at, init_barriers
from .schedulers.queue import Tile, cluster_position
from .tma import Descriptors, Place, Route
from .trace import Var, one_lane, times, when
from .variant import Variant

COPY_WARPS = 2
_HEAD_START = 256  # of K


def operand_routes(variant: Variant) -> tuple[Route | None, Route]:
    """The routes of a, unless it is gathered, and of b."""
    a, b = operand_panels(variant)
    ragged = "load" if variant.grouping == "cu_seqlens_k" else None
    route_a = None if variant.a_idx else Route(a, ragged, variant.cluster_n, "row")
    # amax is taken over whole tiles, so it needs the columns past the edge to be zeros.
    overhang = None if variant.amax else "col"
    # Where a tile is gates and then ups, the first CTA of a pair holds the gates.
    one_half = variant.mma_ctas > 1 and variant.gated_product and variant.gate_halves
    sharers = variant.cluster_m // variant.mma_ctas
    return route_a, Route(b, ragged, sharers, overhang, one_half, reads_ahead=not variant.decoding)


def cta_mask(count: int, stride: int, index: Any, indices: int, step: int) -> Any:
    """`count` CTAs that are `stride` ranks apart, from rank ``index * step`` on.

    `index` is below `indices`.
    """
    mask = sum(1 << (i * stride) for i in range(count))
    if indices <= 2:
        return mask * (1 + index * ((1 << step) - 1))
    return Int32(mask) << (index * step)


class Stages:
    """The ring. A stage is a's panel, then b's. A longer ring of scales follows it."""

    def __init__(self, variant: Variant, count: int, base: Any, barriers: Any) -> None:
        self.variant = variant
        self.count = count
        self.a, self.b = operand_panels(variant)
        self.bytes = self.a.bytes + self.b.bytes
        self.scale_slots = count + SCALE_RUN
        self.base = base
        self.filled = barriers
        self.emptied = barriers + count * BARRIER_BYTES

    def init(self, consumer_warps: int) -> None:
        copiers = 32 * COPY_WARPS if self.variant.copies else 0
        init_barriers(self.filled, self.count, 1 + copiers)
        # A multicast overwrites the peers' stages too, so their consumers must also be done.
        init_barriers(self.emptied, self.count, consumer_warps * self.variant.cluster_size)

    def scales(self, slot: Any) -> tuple[Any, Any]:
        """The addresses of a scale slot's scales: a's, which are one for each row, and b's."""
        first = self.base + self.count * self.bytes + slot * scale_bytes(self.variant)
        return first, first + (0 if self.variant.decoding else 4 * self.variant.tile_m)

    def blocks(self, tile: Tile) -> Any:
        """How many stages a tile takes."""
        return (tile.depth + (self.variant.tile_k - 1)) >> (self.variant.tile_k.bit_length() - 1)

    def wait_filled(self, cursor: Cursor) -> None:
        """Called by whoever multiplies a stage."""
        cursor.wait_filled(self.filled)
        if self.variant.a_idx:  # cp.async wrote through another proxy than the MMA reads through
            cute.arch.fence_view_async_shared()

    def release(self, slot: Any) -> None:
        """Called by each consumer warp once it has read a stage."""
        arrive(self.emptied + slot * BARRIER_BYTES, self.variant.cluster_size)


def load_with_tma(
    stages: Stages,
    geometry: Geometry,
    descriptors: Descriptors,
    tiles: Iterator[Tile],
    load_more: Callable[[Tile, Any, Cursor], None] | None = None,
) -> Cursor:
    """The TMA warp's whole life. One lane calls ``load_more(tile, k, cursor)`` for each stage."""
    variant, cursor = stages.variant, Cursor(stages.count)
    route_a, route_b = operand_routes(variant)
    m, n = cluster_position(variant)
    same_rows = cta_mask(variant.cluster_n, variant.cluster_m, m, variant.cluster_m, 1)
    same_cols = cta_mask(route_b.sharers, variant.mma_ctas, n, variant.cluster_n, variant.cluster_m)
    half, issued = 0, Var(0)
    if variant.mma_ctas > 1:  # b is shared with the same CTA of the other pairs
        m, half = m >> 1, m & 1
        same_cols = Int32(same_cols) << half
    for tile in tiles:
        row, end = tile.first_row + tile.m * variant.tile_m, tile.first_k + tile.depth
        in_a = Place(row, 0, tile.group, end, edge=tile.first_row + tile.rows)
        in_b = Place(0, tile.n * variant.tile_n, tile.group, end, edge=geometry.n, half=half)
        if variant.mma_ctas > 1 and not route_b.one_half:
            in_b = in_b._replace(col=in_b.col + half * stages.b.cols)
        expected = stages.b.bytes + (route_a.bytes(geometry.a, in_a) if route_a else 0)
        for block in times(stages.blocks(tile)):
            k = tile.first_k + block * variant.tile_k
            base, filled = stages.base + cursor.slot * stages.bytes, cursor.barrier(stages.filled)
            cursor.wait_emptied(stages.emptied)
            if variant.decoding:
                # Decoding is slower than DRAM, so the sooner it starts the better. Later stages
                # would hold up the first, and its scales.
                with when(issued.get() == _HEAD_START // variant.tile_k):
                    cute.arch.mbarrier_wait(barrier_at(stages.filled), 0)
                issued.set(issued.get() + 1)
            with one_lane():
                if load_more:  # first, as it adds to the bytes that the barrier expects
                    load_more(tile, k, cursor)
                cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(filled), expected)
                place = in_b._replace(row=k >> 1 if variant.decoding else k)
                route_b.load(descriptors.b, place, base + stages.a.bytes, filled, m, same_cols)
                if route_a:
                    route_a.load(descriptors.a, in_a._replace(col=k), base, filled, n, same_rows)
            cursor.advance()
    return cursor
