"""The copy warps, which add to each stage what TMA cannot: a gathered a, and FP8 scales.

Each warp serves consecutive lines of a's panel. Its lanes hold those lines' indices in a, 32 to a
register, with -1 for a line that reads as zeros.
"""

from collections.abc import Iterator
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from . import ptx
from .arguments import Arguments, ScaleSteps
from .columns import product_column
from .load import COPY_WARPS, Stages
from .ring import Cursor, barrier_at
from .schedulers.queue import Tile
from .trace import Var, clamp, times, when, where
from .variant import ITEM_BYTES, SCALE_DEPTH


class _Share:
    """One warp's lines of a."""

    def __init__(self, stages: Stages, arguments: Arguments, warp: Any) -> None:
        self._panel, self._index_dtype, self._arguments = stages.a, stages.variant.a_idx, arguments
        extent = arguments.geometry.a
        self._inner_size, self._sources = stages.a.inner_outer(extent.rows, extent.cols)
        self._lines = stages.a.outer // COPY_WARPS
        self.warp, self.first_line = warp, warp * self._lines

    def fetch_indices(self, first: Any, end: Any) -> list[Any]:
        """For the panel that starts at line `first` of the gathered a, which ends at `end`."""
        arguments, indices = self._arguments, []
        for line in range(0, self._lines, 32):
            entry = first + self.first_line + line + cute.arch.lane_idx()
            if self._index_dtype:
                address = arguments.at.a_idx + arguments.geometry.a_idx.item * entry
                size = ITEM_BYTES[self._index_dtype]
                indices.append(ptx.load_global(address, size, entry < end, otherwise=-1))
            else:
                indices.append(where(entry < end, entry, -1))
        return indices

    def checked(self, indices: list[Any]) -> list[Any]:
        return [where((i >= 0) & (i < self._sources), Int32(i), -1) for i in indices]

    def gather(self, base: Any, indices: list[Any], first_inner: Any) -> None:
        panel, lane = self._panel, cute.arch.lane_idx()
        items = 16 // panel.item_bytes
        lanes_per_line = panel.inner // items
        my_line = lane >> (lanes_per_line.bit_length() - 1)
        my_inner = (lane & (lanes_per_line - 1)) * items
        offset = panel.offset(*panel.row_col(my_inner, self.first_line + my_line))
        inner = first_inner + my_inner
        valid_bytes = clamp(Int32(self._inner_size) - inner, 0, items) * panel.item_bytes
        origin = self._arguments.at.a + Int64(inner) * panel.item_bytes
        pitch = Int64(Uint32(self._arguments.geometry.a.pitch))
        for line in range(0, self._lines, 32 // lanes_per_line):
            index = cute.arch.shuffle_sync(indices[line // 32], my_line + line % 32)
            ptx.copy_async(
                panel.address(base, offset, *panel.row_col(0, line)),
                origin + pitch * Int64(Uint32(index)),
                16,
                where(index >= 0, valid_bytes, 0),
            )


class _Scales:
    """One thread's scales of a tile. Those of rows and columns that do not exist are zero."""

    def __init__(
        self, stages: Stages, arguments: Arguments, tile: Tile, share: _Share, rows: list[Any]
    ) -> None:
        variant, lane = stages.variant, cute.arch.lane_idx()
        self._stages, self._arguments, self._tile = stages, arguments, tile
        self._row, self._rows = share.first_line + lane, rows
        self._entry = lane + 32 * share.warp
        self._entries = variant.tile_n // variant.cols_per_scale
        self._cols = []
        for first in range(0, self._entries, 32 * COPY_WARPS):
            column = (self._entry + first) * variant.cols_per_scale
            column, exists = product_column(variant, arguments.geometry.n, tile.n, column)
            self._cols.append(where(exists, column, -1))

    def _copy(self, to: Any, address: Any, steps: ScaleSteps, line: Any, block: Any) -> None:
        source = address + steps.group * self._tile.group + steps.block * block
        source = source + Int64(Uint32(steps.line)) * Int64(Uint32(line >> Int32(steps.shift)))
        ptx.copy_async(to, source, 4, where(line >= 0, 4, 0))

    def copy(self, slot: Any, k: Any) -> None:
        at, geometry = self._arguments.at, self._arguments.geometry
        block = k >> (SCALE_DEPTH.bit_length() - 1)
        for_a, for_b = self._stages.scales(slot)
        for i, row in enumerate(self._rows):
            self._copy(for_a + 4 * (self._row + 32 * i), at.a_scales, geometry.a_scales, row, block)
        for i, col in enumerate(self._cols):
            entry = self._entry + 32 * COPY_WARPS * i
            with when(entry < self._entries):
                self._copy(for_b + 4 * entry, at.b_scales, geometry.b_scales, col, block)
            cute.arch.sync_warp()


def copy_stages(stages: Stages, arguments: Arguments, tiles: Iterator[Tile], warp: Any) -> None:
    """A copy warp's whole life. `warp` counts from 0 to COPY_WARPS."""
    variant, cursor, share = stages.variant, Cursor(stages.count), _Share(stages, arguments, warp)

    def fill(indices: list[Any], first_inner: Any, scales: _Scales | None = None) -> None:
        cursor.wait_emptied(stages.emptied)
        if variant.a_idx:
            share.gather(stages.base + cursor.slot * stages.bytes, indices, first_inner)
        if scales:
            scales.copy(cursor.slot, first_inner)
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
                indices = share.checked([index.get() for index in coming])
                following = share.fetch_indices(tile.first_k + (block + 1) * variant.tile_k, end)
                fill(indices, row)
                for index, value in zip(coming, following, strict=True):
                    index.set(value)
        else:
            indices = share.checked(share.fetch_indices(row, tile.first_row + tile.rows))
            scales = _Scales(stages, arguments, tile, share, indices) if variant.b_scales else None
            for block in times(stages.blocks(tile)):
                fill(indices, tile.first_k + block * variant.tile_k, scales)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
