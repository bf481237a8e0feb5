"""The copy warps: producers that load by cp.async what TMA cannot, a gathered a and scales.

A line is a row of a row-major tile, or a column of a column-major one. Each warp loads consecutive
lines of a's tile. Its lanes hold those lines' indices in a, 32 to a register, with -1 for a line
that reads as zeros.
"""

from collections.abc import Callable, Iterable
from typing import Any

from cutlass import Int32, Int64, Uint32, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, clamp, if_else, loop, where
from ..params import Params, extent
from ..schedulers.queue import WorkTile
from ..variant import ITEM_BYTES
from .barriers import PipelineState, barrier_at
from .layout import scale_bytes
from .pipeline import MainloopPipeline
from .scale_copies import ScaleLoader


class _GatheredLines:
    """One warp's lines of a's tile."""

    def __init__(self, pipeline: MainloopPipeline, params: Params, warp: Any) -> None:
        self._layout, self._params = pipeline.a, params
        self._a_idx = pipeline.variant.operands.a_idx
        a = extent(pipeline.variant, params, "a")
        self._inner_size, self._sources = pipeline.a.inner_outer(a.rows, a.cols)
        self._pitch = a.pitch
        self._lines = pipeline.a.outer // pipeline.variant.copy_warps
        self._first_line = warp * self._lines
        items, lane = 16 // pipeline.a.item_bytes, cute.arch.lane_idx()
        lanes_per_line = pipeline.a.inner // items
        self._my_line = lane >> (lanes_per_line.bit_length() - 1)
        self._my_inner = (lane & (lanes_per_line - 1)) * items
        self._copies = range(0, self._lines, 32 // lanes_per_line) if self._a_idx else []
        # The copies whose source offsets are precomputed, as many as registers allow.
        per_stage = pipeline.variant.grouping == "cu_seqlens_k" or len(self._copies) > 16
        scaled = scale_bytes(pipeline.variant)
        self._held = self._copies[: 0 if scaled else 8 if per_stage else 16]

    def fetch_indices(self, first: Any, end: Any) -> list[Any]:
        """Loads the indices of the tile that starts at gathered line `first`, up to line `end`."""
        params, indices = self._params, []
        for line in range(0, self._lines, 32):
            entry = first + self._first_line + line + cute.arch.lane_idx()
            if self._a_idx:
                address = params.addresses.a_idx + params.strides.a_idx.row * entry
                size = ITEM_BYTES[self._a_idx.dtype]
                indices.append(ptx.load_global(address, size, entry < end, otherwise=-1))
            else:
                indices.append(where(entry < end, entry, -1))
        return indices

    def in_bounds(self, indices: list[Any]) -> list[Any]:
        return [where((i >= 0) & (i < self._sources), Int32(i), -1) for i in indices]

    def source_offsets(self, indices: list[Any]) -> Callable[[int], Any]:
        """A function from each of this thread's copies to its line's offset, in 16-byte units."""
        pitch = Int32(self._pitch >> 4)

        def shuffled(values: list[Any], line: int) -> Any:
            return cute.arch.shuffle_sync(values[line // 32], self._my_line + line % 32)

        if not self._held:
            return lambda line: shuffled(indices, line) * pitch
        starts = [index * pitch for index in indices]
        held = {line: shuffled(starts, line) for line in self._held}
        return lambda line: held[line] if line in held else shuffled(starts, line)

    def gather(self, base: Any, start_of: Callable[[int], Any], first_inner: Any) -> None:
        layout, inner = self._layout, first_inner + self._my_inner
        offset = layout.offset(*layout.row_col(self._my_inner, self._first_line + self._my_line))
        origin = self._params.addresses.a + Int64(inner) * layout.item_bytes
        size = Int32(self._inner_size)
        targets = {i: layout.address(base, offset, *layout.row_col(0, i)) for i in self._copies}
        # So few warps keep up with the tensor cores only if a copy takes very few instructions.
        inside, at_the_edge = if_else(first_inner + layout.inner <= size)
        with inside:
            for line, target in targets.items():
                ptx.copy_piece_async(target, origin, start_of(line))
        with at_the_edge:
            valid_bytes = clamp(size - inner, 0, 16 // layout.item_bytes) * layout.item_bytes
            for line, target in targets.items():
                start = start_of(line)
                source = origin + (Int64(Uint32(start)) << 4)
                ptx.copy_async(target, source, 16, where(start >= 0, valid_bytes, 0))


def run_copy_warp(
    pipeline: MainloopPipeline, params: Params, tiles: Iterable[WorkTile], warp: Any
) -> None:
    """Fills every stage of `tiles`. `warp` counts the copy warps from 0."""
    variant, state = pipeline.variant, PipelineState(pipeline.stages)
    lines = _GatheredLines(pipeline, params, warp)
    scales = ScaleLoader(pipeline, params, warp) if scale_bytes(variant) else None

    def fill(start_of: Callable[[int], Any], first_inner: Any) -> None:
        state.wait_empty(pipeline.empty)
        if variant.operands.a_idx:
            lines.gather(pipeline.base + state.index * pipeline.stage_bytes, start_of, first_inner)
        # Each thread arrives when its own copies land. The barrier also counts TMA's bytes.
        cute.arch.cp_async_mbarrier_arrive_noinc(barrier_at(state.barrier(pipeline.full)))
        state.advance()

    for tile in tiles:
        row = tile.first_row + tile.m * variant.tile_m
        if variant.grouping == "cu_seqlens_k" and variant.operands.a_idx:
            # Every stage has its own indices. Fetching them a stage early hides their latency.
            end = tile.first_k + tile.k_size
            coming = [Var(i, type(i)) for i in lines.fetch_indices(tile.first_k, end)]
            for k_tile in loop(pipeline.k_tiles(tile)):
                start_of = lines.source_offsets(lines.in_bounds([index.get() for index in coming]))
                following = lines.fetch_indices(tile.first_k + (k_tile + 1) * variant.tile_k, end)
                fill(start_of, row)
                for index, value in zip(coming, following, strict=True):
                    index.set(value)
        else:
            indices = lines.in_bounds(lines.fetch_indices(row, tile.first_row + tile.rows))
            start_of = lines.source_offsets(indices)
            for k_tile in loop(pipeline.k_tiles(tile)):
                if scales:
                    scales.load(tile, indices, k_tile)
                fill(start_of, tile.first_k + k_tile * variant.tile_k)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
