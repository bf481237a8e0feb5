"""The copy warps, which add to each stage what TMA cannot: a gathered a, and scales.

Each warp serves consecutive lines of a's panel. Its lanes hold those lines' indices in a, 32 to a
register, with -1 for a line that reads as zeros.
"""

from collections.abc import Callable, Iterator
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from . import ptx
from .arguments import Arguments
from .load import COPY_WARPS, Stages
from .ring import Cursor, barrier_at
from .scale_copies import ByteScales, FloatScales
from .schedulers.queue import Tile
from .trace import Var, clamp, either, times, where
from .variant import ITEM_BYTES


class _Share:
    """One warp's lines of a."""

    def __init__(self, stages: Stages, arguments: Arguments, warp: Any) -> None:
        self._panel, self._index_dtype, self._arguments = stages.a, stages.variant.a_idx, arguments
        extent = arguments.geometry.a
        self._inner_size, self._sources = stages.a.inner_outer(extent.rows, extent.cols)
        self._lines = stages.a.outer // COPY_WARPS
        self._first_line = warp * self._lines
        items, lane = 16 // stages.a.item_bytes, cute.arch.lane_idx()
        lanes_per_line = stages.a.inner // items
        self._my_line = lane >> (lanes_per_line.bit_length() - 1)
        self._my_inner = (lane & (lanes_per_line - 1)) * items
        self._copies = range(0, self._lines, 32 // lanes_per_line) if self._index_dtype else []
        # The copies whose sources are worked out ahead of time, as far as registers allow.
        per_stage = stages.variant.grouping == "cu_seqlens_k" or len(self._copies) > 16
        scaled = stages.variant.b_scales or stages.variant.decoding
        self._held = self._copies[: 0 if scaled else 8 if per_stage else 16]

    def fetch_indices(self, first: Any, end: Any) -> list[Any]:
        """For the panel that starts at line `first` of the gathered a, which ends at `end`."""
        arguments, indices = self._arguments, []
        for line in range(0, self._lines, 32):
            entry = first + self._first_line + line + cute.arch.lane_idx()
            if self._index_dtype:
                address = arguments.at.a_idx + arguments.geometry.a_idx.item * entry
                size = ITEM_BYTES[self._index_dtype]
                indices.append(ptx.load_global(address, size, entry < end, otherwise=-1))
            else:
                indices.append(where(entry < end, entry, -1))
        return indices

    def checked(self, indices: list[Any]) -> list[Any]:
        return [where((i >= 0) & (i < self._sources), Int32(i), -1) for i in indices]

    def spread(self, indices: list[Any]) -> Callable[[int], Any]:
        """Where each of this thread's copies finds its line in a, counted in 16 bytes."""
        pitch = Int32(self._arguments.geometry.a.pitch >> 4)

        def shuffled(values: list[Any], line: int) -> Any:
            return cute.arch.shuffle_sync(values[line // 32], self._my_line + line % 32)

        if not self._held:
            return lambda line: shuffled(indices, line) * pitch
        starts = [index * pitch for index in indices]
        held = {line: shuffled(starts, line) for line in self._held}
        return lambda line: held[line] if line in held else shuffled(starts, line)

    def gather(self, base: Any, start_of: Callable[[int], Any], first_inner: Any) -> None:
        panel, inner = self._panel, first_inner + self._my_inner
        offset = panel.offset(*panel.row_col(self._my_inner, self._first_line + self._my_line))
        origin = self._arguments.at.a + Int64(inner) * panel.item_bytes
        size = Int32(self._inner_size)
        targets = {i: panel.address(base, offset, *panel.row_col(0, i)) for i in self._copies}
        # Two warps keep up with the tensor cores only if a copy takes very few instructions.
        inside, at_the_edge = either(first_inner + panel.inner <= size)
        with inside:
            for line, target in targets.items():
                ptx.copy_piece_async(target, origin, start_of(line))
        with at_the_edge:
            valid_bytes = clamp(size - inner, 0, 16 // panel.item_bytes) * panel.item_bytes
            for line, target in targets.items():
                start = start_of(line)
                source = origin + (Int64(Uint32(start)) << 4)
                ptx.copy_async(target, source, 16, where(start >= 0, valid_bytes, 0))


def copy_stages(stages: Stages, arguments: Arguments, tiles: Iterator[Tile], warp: Any) -> None:
    """A copy warp's whole life. `warp` counts from 0 to COPY_WARPS."""
    variant, cursor, share = stages.variant, Cursor(stages.count), _Share(stages, arguments, warp)
    scales = None
    if variant.b_scales or variant.decoding:
        scales = (ByteScales if variant.decoding else FloatScales)(stages, arguments, warp)

    def fill(start_of: Callable[[int], Any], first_inner: Any) -> None:
        cursor.wait_emptied(stages.emptied)
        if variant.a_idx:
            share.gather(stages.base + cursor.slot * stages.bytes, start_of, first_inner)
        # Each thread arrives when its own copies have landed, beside TMA's bytes.
        cute.arch.cp_async_mbarrier_arrive_noinc(barrier_at(cursor.barrier(stages.filled)))
        cursor.advance()

    for tile in tiles:
        row = tile.first_row + tile.m * variant.tile_m
        if variant.grouping == "cu_seqlens_k":
            # Every stage has its own indices. Fetching them a stage early hides their latency.
            end = tile.first_k + tile.depth
            coming = [Var(i, type(i)) for i in share.fetch_indices(tile.first_k, end)]
            for block in times(stages.blocks(tile)):
                start_of = share.spread(share.checked([index.get() for index in coming]))
                following = share.fetch_indices(tile.first_k + (block + 1) * variant.tile_k, end)
                fill(start_of, row)
                for index, value in zip(coming, following, strict=True):
                    index.set(value)
        else:
            indices = share.checked(share.fetch_indices(row, tile.first_row + tile.rows))
            if scales:
                scales.begin(tile, indices)
            start_of = share.spread(indices)
            for block in times(stages.blocks(tile)):
                fill(start_of, tile.first_k + block * variant.tile_k)
                if scales:
                    scales.follow(block)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
