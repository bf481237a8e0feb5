"""The scheduler warp, and the shared-memory queue through which it hands out work tiles.

One warp of a cluster's first CTA draws work indices, maps them to tiles and publishes each tile to
the whole cluster. All other warps only iterate over the `TileQueue`, so none of them knows which
work source or tile map is in use.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import AddressSpace, Int32, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, when, where, while_loop
from ..memory.barriers import BARRIER_BYTES, PipelineState, arrive, barrier_at, init_barriers
from ..params import Params
from ..variant import Variant
from . import maps, table


class WorkTile(NamedTuple):
    """One output tile and its range of K. `m` and `n` count cluster tiles until it is received."""

    # The group's position in the schedule, or with stream-K a packed `maps.Share`. It is negative
    # once there is no more work.
    slot: Any
    group: Any
    m: Any
    n: Any
    first_row: Any  # the group's rows in a and the outputs
    rows: Any
    first_k: Any
    k_size: Any


_STAGES = 2
_TILE_BYTES = 4 * len(WorkTile._fields)
QUEUE_BYTES = _STAGES * (_TILE_BYTES + 2 * BARRIER_BYTES)


def cluster_position(variant: Variant) -> tuple[Any, Any]:
    """This CTA's (m, n) within its cluster."""
    rank = cute.arch.block_idx_in_cluster() if variant.cluster_size > 1 else 0
    return rank & (variant.cluster_m - 1), rank >> (variant.cluster_m.bit_length() - 1)


def _count_lanes(holds: Callable[[Any], Any]) -> Any:
    return cute.arch.popc(cute.arch.vote_ballot_sync(holds(cute.arch.lane_idx())))


def _total(variant: Variant, params: Params) -> Any:
    if not variant.ragged_rows:
        return params.grid.total
    blocks = table.read(params, table.tile_end(variant.cluster_rows), params.groups - 1)
    return blocks * Int32(params.grid.tiles_n.value)


def _work_tile(variant: Variant, params: Params, index: Any) -> WorkTile:
    if variant.ragged_rows:
        slot, m, n = maps.ragged(
            index,
            params.grid,
            params.groups,
            lambda slot: table.read(params, table.tile_end(variant.cluster_rows), slot),
            _count_lanes,
        )
    else:
        slot, m, n = (maps.triangular if variant.symmetric else maps.raster)(index, params.grid)
    if variant.split_k:
        # Slots run over slices, then groups, as the partial products do.
        k_slice, group = maps.Divisor(params.groups).divmod(slot)
        first_k = k_slice * params.slice_k
        k_size = maps.minimum(params.slice_k, params.k - first_k)
        return WorkTile(slot, group, m, n, 0, params.m, first_k, k_size)
    group = table.read(params, table.GROUP, slot, otherwise=slot)
    if variant.grouping == "batch":
        return WorkTile(slot, group, m, n, 0, params.m, 0, params.k)
    span = [table.read(params, array, slot) for array in (table.START, table.LENGTH)]
    if variant.ragged_rows:
        return WorkTile(slot, group, m, n, span[0], span[1], 0, params.k)
    return WorkTile(slot, group, m, n, 0, params.m, span[0], span[1])


def _slice_of_tile(variant: Variant, params: Params, wave: maps.LastWave, index: Any) -> WorkTile:
    index, k_slice, slices, share = wave.locate(index)
    tile = _work_tile(variant, params, index)
    k_tiles = maps.ceil_div(tile.k_size, variant.tile_k)
    begin, end = (k_tiles * i // slices * variant.tile_k for i in (k_slice, k_slice + 1))
    k_size = maps.minimum(end, tile.k_size) - begin
    return tile._replace(slot=share.packed(), first_k=tile.first_k + begin, k_size=k_size)


def _indices(
    variant: Variant, params: Params, total: Any, ready: Callable[[], None], source: Any
) -> Iterator[Any]:
    """Yields this cluster's work indices: from `source`, by a stride, or from the work counter.

    A launch with one cluster per tile is a static stride that ends after one index.
    """
    index = Var(cute.arch.block_idx()[0] >> (variant.cluster_size.bit_length() - 1))
    for (current,) in while_loop(lambda: (index.get() < total, [index.get()]), 1):
        yield current
        # Claim no work before there is room to publish it: another cluster may be free sooner.
        ready()
        if source:
            index.set(source.next_index(total))
            continue
        taken = Var(current)
        with when((params.dynamic != 0) & (cute.arch.lane_idx() == 0)):
            taken.set(table.claim(params, total))
        index.set(params.clusters + cute.arch.shuffle_sync(taken.get(), 0))


def _split_evenly(tile: WorkTile, m: Any, tile_m: int) -> WorkTile:
    """Where a group's last rows all fall to the first CTA of two, gives each CTA half a tile.

    The first sees the group end early, and the second sees it start half a tile sooner.
    """
    start, half = tile.m * (2 * tile_m), tile_m // 2
    uneven = (tile.rows > start + half) & (tile.rows <= start + tile_m)
    back = where(uneven, m * half, 0)
    rows = where(uneven & (m == 0), start + half, tile.rows + back)
    return tile._replace(first_row=tile.first_row - back, rows=rows)


class TileQueue:
    """`readers` warps of each CTA must iterate over it to the end.

    `splits_tail` is for kernels that skip the empty half of a tile: see `_split_evenly`.
    """

    def __init__(
        self, variant: Variant, base: Any, readers: int, splits_tail: bool = False
    ) -> None:
        self._variant, self._splits_tail = variant, splits_tail
        self._readers = readers
        self._entries = base
        self._full = base + _STAGES * _TILE_BYTES
        self._empty = self._full + _STAGES * BARRIER_BYTES  # only the first CTA's are used

    def init(self) -> None:
        init_barriers(self._full, _STAGES, 1)
        init_barriers(self._empty, _STAGES, self._readers * self._variant.cluster_size)

    def schedule(self, params: Params, source: Any = None) -> None:
        """Runs the scheduler warp: publishes every work tile, and then an end marker."""
        variant, state = self._variant, PipelineState(_STAGES)
        total, work_tile = _total(variant, params), partial(_work_tile, variant, params)
        if variant.stream_k:
            wave = maps.LastWave.of(total, params.wave, params.slices)
            total, work_tile = wave.end, partial(_slice_of_tile, variant, params, wave)
        ready = partial(state.wait_empty, self._empty)
        for index in _indices(variant, params, total, ready, source):
            self._publish(state, work_tile(index))
        self._publish(state, WorkTile(-1, 0, 0, 0, 0, 0, 0, 0))
        if variant.sm100 and variant.cluster_size > 1:
            ready()  # this CTA must outlive the others' arrivals for the last tile

    def _publish(self, state: PipelineState, tile: WorkTile) -> None:
        entry = self._entries + state.index * _TILE_BYTES
        full = barrier_at(state.barrier(self._full))
        quads = {at: tuple(Int32(x) for x in tile[at // 4 :][:4]) for at in (0, 16)}
        lane = cute.arch.lane_idx()
        with when(lane < self._variant.cluster_size):
            if self._variant.cluster_size == 1:
                for at, words in quads.items():
                    ptx.store_shared(entry + at, words, 16)
                cute.arch.mbarrier_arrive(full)
            else:
                cute.arch.mbarrier_arrive_and_expect_tx(full, _TILE_BYTES, lane)
                for at, words in quads.items():
                    target = cute.make_ptr(Int32, entry + at, AddressSpace.smem, assumed_align=16)
                    cute.arch.store_async_dsmem(target, words, full, lane)
        cute.arch.sync_warp()  # see `elect_one`
        state.advance()

    def __iter__(self) -> Iterator[WorkTile]:
        variant, state = self._variant, PipelineState(_STAGES)

        def receive() -> tuple[Any, list[Any]]:
            state.wait_full(self._full)
            entry = self._entries + state.index * _TILE_BYTES
            words = ptx.load_shared(entry, 16) + ptx.load_shared(entry + 16, 16)
            words = [cute.arch.make_warp_uniform(word) for word in words]
            if variant.cluster_size > 1:
                # Orders these reads before the asynchronous store that refills the entry.
                cute.arch.fence_view_async_shared()
            cute.arch.sync_warp()
            # Nothing follows the last entry, and an arrival for it could outlive the first CTA.
            with when(words[0] >= 0):
                arrive(state.barrier(self._empty), variant.cluster_size, first_cta=True)
            state.advance()
            return words[0] >= 0, words

        for words in while_loop(receive, len(WorkTile._fields)):
            tile = WorkTile(*words)
            m, n = cluster_position(variant)
            if self._splits_tail:
                tile = _split_evenly(tile, m, variant.tile_m)
            yield tile._replace(m=tile.m * variant.cluster_m + m, n=tile.n * variant.cluster_n + n)
