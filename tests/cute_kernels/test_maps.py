"""Each tile map covers each tile exactly once. This is the source that the kernels trace."""

import bisect
import itertools
import math
import random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hybrid.cute_kernels.schedulers import maps
from hybrid.cute_kernels.schedulers.maps import LANES, MAX_SEARCH, MAX_TILES, FastDivisor, Grid

INT32_MAX = 2**31 - 1
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
sides, swizzles = st.integers(1, 19), st.integers(1, 24)


def count_lanes(holds):
    return sum(holds(lane) for lane in range(LANES))


def reader(ends):
    def tile_end(slot):
        assert 0 <= slot < len(ends), "a read outside the table"
        return ends[slot]

    return tile_end


def hard_dividends(divisor):
    """A multiplier that is slightly off fails first beside the largest multiple."""
    last = INT32_MAX // divisor * divisor
    return [0, divisor - 1, divisor, last - 1, last, INT32_MAX]


@settings(seeded, max_examples=1000)
@given(st.integers(1, INT32_MAX), st.integers(0, INT32_MAX))
def test_fast_division_is_exact(divisor, x):
    fast = FastDivisor.of(divisor)
    assert fast.multiplier * INT32_MAX < 2**63
    for dividend in (x, *hard_dividends(divisor)):
        assert fast.divmod(dividend) == divmod(dividend, divisor)


@seeded
@given(sides, sides, st.integers(1, 3), st.booleans(), swizzles)
def test_raster_covers_each_tile_once(tiles_m, tiles_n, slots, along_m, swizzle):
    grid = Grid.of(tiles_m, tiles_n, slots, along_m, swizzle, triangular=False)
    tiles = [maps.raster(index, grid) for index in range(grid.total)]
    assert sorted(tiles) == list(itertools.product(range(slots), range(tiles_m), range(tiles_n)))
    assert tiles == sorted(tiles, key=lambda tile: tile[0])


@pytest.mark.parametrize("along_m", [False, True])
def test_raster_is_a_serpentine_with_a_short_last_band(along_m):
    expected = [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2), (1, 2), (0, 2)]
    grid = Grid.of(3, 3, 1, along_m, 2, triangular=False)
    tiles = [maps.raster(index, grid)[1:] for index in range(9)]
    assert [tile if along_m else tile[::-1] for tile in tiles] == expected


@seeded
@given(sides, st.integers(1, 3), swizzles)
def test_triangular_covers_each_lower_tile_once(side, slots, swizzle):
    grid = Grid.of(side, side, slots, True, swizzle, triangular=True)
    tiles = [maps.triangular(index, grid) for index in range(grid.total)]
    lower = [(slot, m, n) for slot in range(slots) for m in range(side) for n in range(m + 1)]
    assert sorted(tiles) == lower


@seeded
@given(
    st.lists(st.just(0) | st.integers(0, 5), min_size=1, max_size=40),
    st.integers(1, 5),
    st.booleans(),
    st.integers(1, 6),
)
@example([0] * 70 + [1] + [0] * 1100 + [3], 2, True, 2)
@example([1] * 65, 1, False, 1)
def test_ragged_covers_each_tile_once(blocks, tiles_n, along_m, swizzle):
    ends = list(itertools.accumulate(blocks))
    grid = Grid.of(max(ends[-1], 1), tiles_n, len(blocks), along_m, swizzle, triangular=False)
    tiles = [
        maps.ragged(index, grid, len(blocks), reader(ends), count_lanes)
        for index in range(ends[-1] * tiles_n)
    ]
    assert sorted(tiles) == [
        (slot, m, n)
        for slot, rows in enumerate(blocks)
        for m in range(rows)
        for n in range(tiles_n)
    ]
    assert tiles == sorted(tiles, key=lambda tile: tile[0])  # signals and group_order need this


@pytest.mark.parametrize("slots", [1, 31, 32, 33, 1023, 1024, 1025, 4096, MAX_SEARCH])
@pytest.mark.parametrize("occupied", [0.01, 1.0])
def test_search_finds_the_owner_of_a_block(slots, occupied):
    rng = random.Random(slots)
    blocks = [rng.randint(1, 3) * (rng.random() < occupied) for _ in range(slots - 1)]
    ends = list(itertools.accumulate([*blocks, 1]))
    for block in {0, ends[-1] - 1, *(rng.randrange(ends[-1]) for _ in range(100))}:
        found = maps.search(block, slots, reader(ends), count_lanes)
        assert found == bisect.bisect_right(ends, block)


# Python's integers never overflow, so the limits run on the DSL's, compiled for the host.


def on_int32(function, *example):
    """`function` of integers and tuples of them, typed as a launch types them."""
    cutlass = pytest.importorskip("cutlass")
    from hybrid.cute_kernels.launch import _cast

    @cutlass.cute.jit(preprocess=False)
    def traced(arguments, results):
        for i, value in enumerate(function(*arguments)):
            assert isinstance(value, cutlass.Int32)
            results[i] = value

    results = torch.zeros(len(function(*example)), dtype=torch.int32)
    view = cutlass.cute.runtime.from_dlpack(results, enable_tvm_ffi=True)
    symbols = tuple(map(_cast, example))
    options = "--enable-tvm-ffi --gpu-arch sm_90a"
    compiled = cutlass.cute.compile(traced, symbols, view, options=options)

    def call(*arguments):
        compiled(arguments, results)
        return tuple(results.tolist())

    return call


def far_indices(total):
    rng = random.Random(total)
    return [0, total // 2, *range(total - 40, total), *(rng.randrange(total) for _ in range(100))]


SMALL = Grid.of(1, 1, 1, True, 1, triangular=False)


@pytest.mark.offline
def test_fast_division_at_the_int32_limit():
    divide = on_int32(lambda x, divisor: divisor.divmod(x), 1, FastDivisor.of(1))
    for divisor in (1, 2, 3, 7, 641, 2**16 + 1, 2**30 - 1, 2**30, 2**30 + 1, INT32_MAX):
        for x in hard_dividends(divisor):
            assert divide(x, FastDivisor.of(divisor)) == divmod(x, divisor)


@pytest.mark.offline
def test_raster_at_the_int32_limit():
    raster = on_int32(maps.raster, 0, SMALL)
    shapes = [(2**25, 32, 1), (7, MAX_TILES // 7, 1), (32771, 32749, 1), (3, 5, MAX_TILES // 15)]
    for shape, along_m, swizzle in itertools.product(shapes, (False, True), (1, 6, INT32_MAX)):
        grid = Grid.of(*shape, along_m, swizzle, triangular=False)
        for index in far_indices(grid.total):
            assert raster(index, grid) == maps.raster(index, grid), (index, grid)


@pytest.mark.offline
def test_triangular_at_the_int32_limit():
    triangular = on_int32(maps.triangular, 0, SMALL)
    shapes = [(math.isqrt(2 * MAX_TILES), 1), (2**15, 1), (5, MAX_TILES // 15)]
    for (side, slots), swizzle in itertools.product(shapes, (1, 6, INT32_MAX)):
        grid = Grid.of(side, side, slots, True, swizzle, triangular=True)
        for index in far_indices(grid.total):
            _, m, n = tile = triangular(index, grid)
            assert tile == maps.triangular(index, grid) and 0 <= n <= m < side, (index, grid)


@pytest.mark.offline
def test_ragged_at_the_int32_limit():
    def ragged(index, grid, slots, blocks):
        def count(holds):
            return sum((holds(lane) for lane in range(LANES)), index * 0)

        return maps.ragged(index, grid, slots, lambda slot: (slot + 1) * blocks, count)

    compiled = on_int32(ragged, 0, SMALL, 1, 1)
    shapes = [(MAX_SEARCH, 4681, 7), (1, 2**25, 32), (3, 1, MAX_TILES // 3)]
    for (slots, blocks, tiles_n), along_m in itertools.product(shapes, (False, True)):
        grid = Grid.of(slots * blocks, tiles_n, 1, along_m, 6, triangular=False)
        for index in far_indices(grid.total):
            arguments = (index, grid, slots, blocks)
            assert compiled(*arguments) == ragged(*arguments), arguments


@seeded
@given(st.integers(0, 400), st.integers(1, 132), st.integers(1, LANES))
def test_the_last_wave_covers_each_slice_once_and_waits_only_for_earlier_work(total, wave, most):
    last = maps.LastWave.of(total, wave, most)
    assert total <= last.end <= -(-total // wave) * wave
    seen, stored = {}, {}
    for index in range(last.end):
        tile, k_slice, slices, share = last.locate(index)
        assert maps.Share.unpacked(share.packed()) == share and share.packed() >= 0
        assert k_slice == seen.setdefault(tile, 0) < slices <= most
        seen[tile] += 1
        if share.peers < 0:
            assert share.partial < wave and share.partial not in stored
            stored[share.partial] = tile, k_slice
            continue
        read = [stored.pop(share.partial + peer) for peer in range(share.peers)]
        assert read == [(tile, i) for i in range(slices - 1)]
    assert sorted(seen) == list(range(total)) and not stored
