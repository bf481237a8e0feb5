"""The producers: they stream a and b through a ring of shared-memory stages."""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from . import ptx
from .arguments import Arguments
from .panel import Panel, operand_panels
from .ring import BARRIER_BYTES, Cursor, arrive, barrier_at, init_barriers
from .schedulers.queue import Tile, cluster_position
from .tma import Descriptors, Place, Route
from .trace import Var, clamp, one_lane, times, where
from .variant import ITEM_BYTES, Variant

GATHER_WARPS = 2


def operand_routes(variant: Variant) -> tuple[Route | None, Route]:
    """The routes of a, unless it is gathered, and of b."""
    a, b = operand_panels(variant)
    ragged = "load" if variant.grouping == "cu_seqlens_k" else None
    route_a = None if variant.a_idx else Route(a, ragged, variant.cluster_n)
    return route_a, Route(b, ragged, variant.cluster_m)


class Stages:
    """The ring. A stage is a's panel, then b's."""

    def __init__(self, variant: Variant, count: int, base: Any, barriers: Any) -> None:
        self.variant = variant
        self.count = count
        self.a, self.b = operand_panels(variant)
        self.bytes = self.a.bytes + self.b.bytes
        self.base = base
        self.filled = barriers
        self.emptied = barriers + count * BARRIER_BYTES

    def init(self, consumer_warps: int) -> None:
        gatherers = 32 * GATHER_WARPS if self.variant.a_idx else 0
        init_barriers(self.filled, self.count, 1 + gatherers)
        # A multicast overwrites the peers' stages too, so their consumers must also be done.
        init_barriers(self.emptied, self.count, consumer_warps * self.variant.cluster_size)

    def blocks(self, tile: Tile) -> Any:
        """How many stages a tile takes."""
        return (tile.depth + (self.variant.tile_k - 1)) >> (self.variant.tile_k.bit_length() - 1)

    def release(self, slot: Any) -> None:
        """Called by each consumer warp once it has read a stage."""
        arrive(self.emptied + slot * BARRIER_BYTES, self.variant.cluster_size)


def load_with_tma(stages: Stages, descriptors: Descriptors, tiles: Iterator[Tile]) -> None:
    """The TMA warp's whole life."""
    variant, cursor = stages.variant, Cursor(stages.count)
    route_a, route_b = operand_routes(variant)
    m, n = cluster_position(variant)
    same_rows = sum(1 << (j * variant.cluster_m) for j in range(variant.cluster_n)) * (1 + m)
    same_cols = ((1 << variant.cluster_m) - 1) * (1 + n * ((1 << variant.cluster_m) - 1))
    for tile in tiles:
        row, col = tile.first_row + tile.m * variant.tile_m, tile.n * variant.tile_n
        end = tile.first_k + tile.depth
        for block in times(stages.blocks(tile)):
            k = tile.first_k + block * variant.tile_k
            base, filled = stages.base + cursor.slot * stages.bytes, cursor.barrier(stages.filled)
            cursor.wait_emptied(stages.emptied)
            with one_lane():
                expected = stages.bytes if route_a else stages.b.bytes
                cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(filled), expected)
                if route_a:
                    place = Place(row, k, tile.group, end)
                    route_a.load(descriptors.a, place, base, filled, n, same_rows)
                place = Place(k, col, tile.group, end)
                route_b.load(descriptors.b, place, base + stages.a.bytes, filled, m, same_cols)
            cursor.advance()


class _Gather:
    """One warp's share of a's panel: consecutive lines, each from the source that a_idx names."""

    def __init__(self, panel: Panel, index_dtype: str, arguments: Arguments, warp: Any) -> None:
        self._panel, self._index_bytes, self._arguments = panel, ITEM_BYTES[index_dtype], arguments
        extent = arguments.geometry.a
        self._inner_size, self._sources = panel.inner_outer(extent.rows, extent.cols)
        self._lines = panel.outer // GATHER_WARPS
        self._first_line = warp * self._lines
        lanes_per_line = panel.inner * panel.item_bytes // 16
        self._lines_per_copy = 32 // lanes_per_line
        lane = cute.arch.lane_idx()
        self._line = lane >> (lanes_per_line.bit_length() - 1)
        self._inner = (lane & (lanes_per_line - 1)) * (16 // panel.item_bytes)
        self._offset = panel.offset(*panel.row_col(self._inner, self._first_line + self._line))

    def fetch_indices(self, first: Any, end: Any) -> list[Any]:
        """One entry of a_idx per lane and 32 lines, or -1 from `end` on."""
        arguments, indices = self._arguments, []
        for line in range(0, self._lines, 32):
            entry = first + self._first_line + line + cute.arch.lane_idx()
            address = arguments.at.a_idx + arguments.geometry.a_idx.item * entry
            indices.append(ptx.load_global(address, self._index_bytes, entry < end, -1))
        return indices

    def checked(self, indices: list[Any]) -> list[Any]:
        return [where((i >= 0) & (i < self._sources), Int32(i), -1) for i in indices]

    def copy(self, base: Any, indices: list[Any], first_inner: Any) -> None:
        panel, inner = self._panel, first_inner + self._inner
        valid_bytes = clamp(Int32(self._inner_size) - inner, 0, 16 // panel.item_bytes)
        valid_bytes = valid_bytes * panel.item_bytes
        origin = self._arguments.at.a + Int64(inner) * panel.item_bytes
        pitch = Int64(Uint32(self._arguments.geometry.a.pitch))
        for line in range(0, self._lines, self._lines_per_copy):
            index = cute.arch.shuffle_sync(indices[line // 32], self._line + line % 32)
            ptx.copy_async(
                panel.address(base, self._offset, *panel.row_col(0, line)),
                origin + pitch * Int64(Uint32(index)),
                where(index >= 0, valid_bytes, 0),
            )


def gather(stages: Stages, arguments: Arguments, tiles: Iterator[Tile], warp: Any) -> None:
    """A gather warp's whole life. `warp` counts from 0 to GATHER_WARPS."""
    variant, cursor = stages.variant, Cursor(stages.count)
    assert variant.a_idx
    share = _Gather(stages.a, variant.a_idx, arguments, warp)

    def fill(indices: list[Any], first_inner: Any) -> None:
        cursor.wait_emptied(stages.emptied)
        share.copy(stages.base + cursor.slot * stages.bytes, indices, first_inner)
        # Each thread arrives when its own copies have landed, beside b's TMA bytes.
        cute.arch.cp_async_mbarrier_arrive_noinc(barrier_at(cursor.barrier(stages.filled)))
        cursor.advance()

    for tile in tiles:
        row = tile.first_row + tile.m * variant.tile_m
        if variant.grouping == "cu_seqlens_m":
            indices = share.checked(share.fetch_indices(row, tile.first_row + tile.rows))
            for block in times(stages.blocks(tile)):
                fill(indices, block * variant.tile_k)
        else:
            # Every stage has its own indices. Fetching them a stage early hides their latency.
            end = tile.first_k + tile.depth
            coming = [Var(i, type(i)) for i in share.fetch_indices(tile.first_k, end)]
            for block in times(stages.blocks(tile)):
                indices = share.checked([index.get() for index in coming])
                following = share.fetch_indices(tile.first_k + (block + 1) * variant.tile_k, end)
                fill(indices, row)
                for index, value in zip(coming, following, strict=True):
                    index.set(value)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
