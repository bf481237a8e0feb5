"""The scheduler warp, and the shared-memory queue through which it hands out tiles.

One warp of a cluster's first CTA draws work indices, maps them to tiles and publishes each tile to
the whole cluster. All other warps only iterate over `TileQueue.tiles`, so none of them knows which
work source or tile map is in use.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, cute

from .. import ptx
from ..arguments import Arguments
from ..ring import BARRIER_BYTES, Cursor, arrive, barrier_at, init_barriers
from ..trace import Var, until_done, when, where
from ..variant import Variant
from . import maps, table


class Tile(NamedTuple):
    """One unit of work. It is published in cluster tiles, and received in CTA tiles."""

    slot: Any  # negative once there is no more work
    group: Any
    m: Any
    n: Any
    first_row: Any  # the group's rows in a and the outputs
    rows: Any
    first_k: Any
    depth: Any


_DEPTH = 2
_TILE_BYTES = 4 * len(Tile._fields)
QUEUE_BYTES = _DEPTH * (_TILE_BYTES + 2 * BARRIER_BYTES)


def cluster_position(variant: Variant) -> tuple[Any, Any]:
    """This CTA's (m, n) within its cluster."""
    rank = cute.arch.block_idx_in_cluster() if variant.cluster_size > 1 else 0
    return rank & (variant.cluster_m - 1), rank >> (variant.cluster_m.bit_length() - 1)


def _count_lanes(holds: Callable[[Any], Any]) -> Any:
    return cute.arch.popc(cute.arch.vote_ballot_sync(holds(cute.arch.lane_idx())))


def _total(variant: Variant, arguments: Arguments) -> Any:
    geometry = arguments.geometry
    if not variant.ragged_rows:
        return geometry.grid.total
    blocks = table.read(arguments, table.TILE_END, geometry.groups - 1)
    return blocks * Int32(geometry.grid.tiles_n.value)


def _decode(variant: Variant, arguments: Arguments, index: Any) -> Tile:
    geometry = arguments.geometry
    if variant.ragged_rows:
        slot, m, n = maps.ragged(
            index,
            geometry.grid,
            geometry.groups,
            lambda slot: table.read(arguments, table.TILE_END, slot),
            _count_lanes,
        )
    else:
        slot, m, n = (maps.triangular if variant.symmetric else maps.raster)(index, geometry.grid)
    if variant.split_k:
        # Slots run over slices, then groups, as the partial products do.
        piece, group = maps.Divisor(geometry.groups).divmod(slot)
        first_k = piece * geometry.slice_k
        depth = maps.minimum(geometry.slice_k, geometry.k - first_k)
        return Tile(slot, group, m, n, 0, geometry.m, first_k, depth)
    group = table.read(arguments, table.GROUP, slot, otherwise=slot)
    if variant.grouping == "batch":
        return Tile(slot, group, m, n, 0, geometry.m, 0, geometry.k)
    span = [table.read(arguments, column, slot) for column in (table.START, table.LENGTH)]
    if variant.ragged_rows:
        return Tile(slot, group, m, n, span[0], span[1], 0, geometry.k)
    return Tile(slot, group, m, n, 0, geometry.m, span[0], span[1])


def _indices(variant: Variant, arguments: Arguments, ready: Callable[[], None]) -> Iterator[Any]:
    """The work source. A launch with one cluster per tile is a static stride that ends at once."""
    geometry = arguments.geometry
    total = _total(variant, arguments)
    index = Var(cute.arch.block_idx()[0] >> (variant.cluster_size.bit_length() - 1))
    for (current,) in until_done(lambda: (index.get() < total, [index.get()]), 1):
        yield current
        # Claim no work before there is room to publish it: another cluster may be free sooner.
        ready()
        taken = Var(current)
        with when((geometry.dynamic != 0) & (cute.arch.lane_idx() == 0)):
            counter = table.word_at(arguments.at.table)
            taken.set(cute.arch.atomic_add(counter, Int32(1), sem="relaxed", scope="gpu"))
        index.set(geometry.clusters + cute.arch.shuffle_sync(taken.get(), 0))


def _shared_out(tile: Tile, m: Any, tile_m: int) -> Tile:
    """A pair's last rows, if one CTA would have them all, as half a tile for each CTA.

    The first sees the group end early, and the second sees it start half a tile sooner.
    """
    start, half = tile.m * (2 * tile_m), tile_m // 2
    uneven = (tile.rows > start + half) & (tile.rows <= start + tile_m)
    back = where(uneven, m * half, 0)
    rows = where(uneven & (m == 0), start + half, tile.rows + back)
    return tile._replace(first_row=tile.first_row - back, rows=rows)


class TileQueue:
    """`readers` warps of each CTA must iterate over `tiles` to the end.

    With `shares_out`, for kernels that skip the empty half of a tile, see `_shared_out`.
    """

    def __init__(self, variant: Variant, base: Any, readers: int, shares_out: bool = False) -> None:
        self._variant, self._shares_out = variant, shares_out
        self._readers = readers
        self._entries = base
        self._filled = base + _DEPTH * _TILE_BYTES
        self._emptied = self._filled + _DEPTH * BARRIER_BYTES  # only the first CTA's are used

    def init(self) -> None:
        init_barriers(self._filled, _DEPTH, 1)
        init_barriers(self._emptied, _DEPTH, self._readers * self._variant.cluster_size)

    def schedule(self, arguments: Arguments) -> None:
        """The scheduler warp's whole life."""
        cursor = Cursor(_DEPTH)
        for index in _indices(self._variant, arguments, lambda: cursor.wait_emptied(self._emptied)):
            self._publish(cursor, _decode(self._variant, arguments, index))
        self._publish(cursor, Tile(-1, 0, 0, 0, 0, 0, 0, 0))

    def _publish(self, cursor: Cursor, tile: Tile) -> None:
        entry = self._entries + cursor.slot * _TILE_BYTES
        filled = barrier_at(cursor.barrier(self._filled))
        quads = {at: tuple(Int32(x) for x in tile[at // 4 :][:4]) for at in (0, 16)}
        lane = cute.arch.lane_idx()
        with when(lane < self._variant.cluster_size):
            if self._variant.cluster_size == 1:
                for at, words in quads.items():
                    ptx.store_shared(entry + at, words, 16)
                cute.arch.mbarrier_arrive(filled)
            else:
                cute.arch.mbarrier_arrive_and_expect_tx(filled, _TILE_BYTES, lane)
                for at, words in quads.items():
                    target = cute.make_ptr(Int32, entry + at, AddressSpace.smem, assumed_align=16)
                    cute.arch.store_async_dsmem(target, words, filled, lane)
        cute.arch.sync_warp()  # see `one_lane`
        cursor.advance()

    def tiles(self) -> Iterator[Tile]:
        variant, cursor = self._variant, Cursor(_DEPTH)

        def receive() -> tuple[Any, list[Any]]:
            cursor.wait_filled(self._filled)
            entry = self._entries + cursor.slot * _TILE_BYTES
            words = ptx.load_shared(entry, 16) + ptx.load_shared(entry + 16, 16)
            words = [cute.arch.make_warp_uniform(word) for word in words]
            if variant.cluster_size > 1:
                # Orders these reads before the asynchronous store that refills the entry.
                cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            # Nothing follows the last entry, and an arrival for it could outlive the first CTA.
            with when(words[0] >= 0):
                arrive(cursor.barrier(self._emptied), variant.cluster_size, first_cta=True)
            cursor.advance()
            return words[0] >= 0, words

        for words in until_done(receive, len(Tile._fields)):
            tile = Tile(*words)
            m, n = cluster_position(variant)
            if self._shares_out:
                tile = _shared_out(tile, m, variant.tile_m)
            yield tile._replace(m=tile.m * variant.cluster_m + m, n=tile.n * variant.cluster_n + n)
