"""Tile maps: from a work index to a cluster's tile.

These are plain integer functions, so the same source runs on Python ints and on the DSL's types.
That rules out ``if``, ``min`` and negative dividends. Coordinates count cluster tiles.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Int = Any

LANES = 32
MAX_SEARCH = LANES**3  # the most groups that `search` can tell apart
MAX_TILES = 2**30  # leaves room in Int32 for the indices that work sources draw past the end


def select(condition: Any, if_true: Int, if_false: Int) -> Int:
    return if_false + (if_true - if_false) * condition


def minimum(x: Int, y: Int) -> Int:
    return select(x < y, x, y)


def maximum(x: Int, y: Int) -> Int:
    return select(x < y, y, x)


def ceil_div(x: Int, y: Int) -> Int:
    return (x + y - 1) // y


def _bit_length(x: Int) -> Int:
    """Of a value below 2³², by binary search."""
    top = x * 0
    for bits in (16, 8, 4, 2, 1):
        top = select((x >> (top + bits)) > 0, top + bits, top)
    return select(x > 0, top + 1, top)


class FastDivisor(NamedTuple):
    """Divides by a 64-bit multiply and a shift. Exact for dividends below 2³¹."""

    value: Int
    multiplier: Int
    shift: Int

    @staticmethod
    def of(value: Int) -> "FastDivisor":
        """Needs 64-bit arithmetic."""
        shift = 31 + _bit_length(value - 1)
        return FastDivisor(value, ceil_div(1 << shift, value), shift)

    def divmod(self, x: Int) -> tuple[Int, Int]:
        quotient = type(x)((self.multiplier * x) >> self.shift)
        return quotient, x - quotient * type(x)(self.value)


class Divisor(NamedTuple):
    """Divides by a value that only the device knows."""

    value: Int

    def divmod(self, x: Int) -> tuple[Int, Int]:
        quotient = x // self.value
        return quotient, x - quotient * self.value


class Bands(NamedTuple):
    """A rectangle of tiles, cut across into bands of equal width but for a short last one."""

    length: Int
    whole: Int  # the number of full-width bands
    area: Any  # divisors: the tiles in a full band, its width, and the last band's width
    width: Any
    last_width: Any

    @staticmethod
    def of(length: Int, across: Int, swizzle: Int, divisor: Callable[[Int], Any]) -> "Bands":
        width = minimum(swizzle, across)
        whole = across // width
        rest = across - whole * width
        last_width = select(rest > 0, rest, width)
        return Bands(length, whole, divisor(length * width), divisor(width), divisor(last_width))


class Grid(NamedTuple):
    """The tiles of a problem, as the host knows them."""

    tiles_m: Int  # per group; an upper bound where rows are ragged
    tiles_n: FastDivisor
    per_slot: FastDivisor  # tiles per group and split-K slice
    total: Int  # an upper bound where rows are ragged
    along_m: Int  # 1 or 0
    swizzle: Int
    bands: Bands

    @staticmethod
    def of(
        tiles_m: Int, tiles_n: Int, slots: Int, along_m: Int, swizzle: Int, triangular: bool
    ) -> "Grid":
        per_slot = _triangle(tiles_m) if triangular else tiles_m * tiles_n
        length = select(along_m == 1, tiles_m, tiles_n)
        across = tiles_m + tiles_n - length
        swizzle = minimum(swizzle, across)
        return Grid(
            tiles_m,
            FastDivisor.of(tiles_n),
            FastDivisor.of(per_slot),
            per_slot * slots,
            along_m,
            swizzle,
            Bands.of(length, across, swizzle, FastDivisor.of),
        )


def _serpentine(index: Int, bands: Bands, along_m: Int) -> tuple[Int, Int]:
    """Crosses a band before stepping along it, and walks every other band backwards."""
    band, within = bands.area.divmod(index)
    step, lane = bands.width.divmod(within)
    last_step, last_lane = bands.last_width.divmod(within)
    step = select(band < bands.whole, step, last_step)
    lane = select(band < bands.whole, lane, last_lane)
    along = select((band & 1) == 0, step, bands.length - 1 - step)
    across = band * type(index)(bands.width.value) + lane
    return select(along_m == 1, along, across), select(along_m == 1, across, along)


def raster(index: Int, grid: Grid) -> tuple[Int, Int, Int]:
    """(slot, m, n) where every slot has the same rectangle of tiles."""
    slot, within = grid.per_slot.divmod(index)
    return slot, *_serpentine(within, grid.bands, grid.along_m)


def _triangle(side: Int) -> Int:
    """side * (side + 1) / 2, without the product that would overflow."""
    return ((side + 1) >> 1) * (side | 1)


def _triangle_row(index: Int) -> Int:
    """The row of a row-major lower triangle that holds `index`, found bit by bit."""
    row = index * 0
    for bit in reversed(range(16)):
        row = select(_triangle(row + (1 << bit)) <= index, row + (1 << bit), row)
    return row


def triangular(index: Int, grid: Grid) -> tuple[Int, Int, Int]:
    """(slot, m, n) with n <= m. A band of rows is a serpentine rectangle, then a small triangle."""
    slot, within = grid.per_slot.divmod(index)
    band, _ = grid.bands.width.divmod(_triangle_row(within))
    top = band * grid.swizzle
    height = minimum(grid.swizzle, grid.tiles_m - top)
    within = within - _triangle(top)
    step, lane = Divisor(height).divmod(within)
    in_rectangle = step < top
    corner = select(in_rectangle, 0, within - top * height)
    corner_row = _triangle_row(corner)
    m = top + select(in_rectangle, lane, corner_row)
    step = select((band & 1) == 0, step, top - 1 - step)
    return slot, m, select(in_rectangle, step, top + corner - _triangle(corner_row))


class Share(NamedTuple):
    """A work tile's part in stream-K's fix-up."""

    partial: Int  # the workspace entry that it stores, or the first that it reads
    peers: Int  # how many it reads, or -1 if it stores one and runs no epilogue

    def packed(self) -> Int:
        return self.partial * (2 * LANES) + self.peers + 1

    @staticmethod
    def unpacked(word: Int) -> "Share":
        return Share(word >> LANES.bit_length(), (word & (2 * LANES - 1)) - 1)


class LastWave(NamedTuple):
    """Stream-K: the tiles of the last wave are cut along K into as many slices as fill it.

    Work indices run over those tiles, and then over slices. So neighbours stay in step along K, and
    every last slice, which waits for the others, comes after them all.
    """

    first: Int  # the tiles before it
    tiles: Int
    slices: Int

    @staticmethod
    def of(total: Int, wave: Int, most_slices: Int) -> "LastWave":
        first = total // wave * wave
        return LastWave(
            first, total - first, minimum(most_slices, wave // maximum(total - first, 1))
        )

    @property
    def end(self) -> Int:
        """Of the work indices."""
        return self.first + self.tiles * self.slices

    def locate(self, index: Int) -> tuple[Int, Int, Int, Share]:
        """(tile index, slice, slices, share)"""
        k_slice, tile = Divisor(maximum(self.tiles, 1)).divmod(maximum(index - self.first, 0))
        slices = select(index < self.first, 1, self.slices)
        last = k_slice == slices - 1
        share = Share(tile * (slices - 1) + select(last, 0, k_slice), select(last, k_slice, -1))
        return minimum(index, self.first + tile), k_slice, slices, share


def search(
    block: Int, slots: Int, tile_end: Callable[[Int], Int], count_lanes: Callable[..., Int]
) -> Int:
    """The first slot whose `tile_end` exceeds `block`, by a warp-wide 32-way search.

    ``count_lanes(f)`` is the number of lanes for which ``f(lane)`` holds.
    """
    slot = block * 0
    for stride in (LANES**2, LANES, 1):

        def passed(lane: Int, first: Int = slot, stride: int = stride) -> Any:
            return tile_end(minimum(first + (lane + 1) * stride, slots) - 1) <= block

        slot = slot + stride * count_lanes(passed)
    return slot


def ragged(
    index: Int,
    grid: Grid,
    slots: Int,
    tile_end: Callable[[Int], Int],
    count_lanes: Callable[..., Int],
) -> tuple[Int, Int, Int]:
    """(slot, m, n) where slot s owns row blocks ``tile_end(s - 1)`` to ``tile_end(s)``."""
    block, _ = grid.tiles_n.divmod(index)
    slot = search(block, slots, tile_end, count_lanes)
    first = select(slot > 0, tile_end(select(slot > 0, slot - 1, 0)), 0)
    tiles_m, tiles_n = tile_end(slot) - first, type(index)(grid.tiles_n.value)
    length = select(grid.along_m == 1, tiles_m, tiles_n)
    bands = Bands.of(length, tiles_m + tiles_n - length, grid.swizzle, Divisor)
    return slot, *_serpentine(index - first * tiles_n, bands, grid.along_m)
