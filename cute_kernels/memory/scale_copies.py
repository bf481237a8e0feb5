"""How the copy warps load scales into their ring, which has an entry for each K tile.

Scales are row-major, so loading one K tile's would touch a sector of every row. They are therefore
loaded for a run of K tiles at once, with neighbouring lanes along K, as soon as the K tile before
that run has been issued. These warps compete with the consumers for issue slots, so the code is
kept short.
"""

from abc import ABC, abstractmethod
from typing import Any

from cutlass import Int32, Uint32, cute

from ..dsl import ptx
from ..dsl.control_flow import clamp, loop, when, where
from ..params import Params
from ..schedulers.queue import WorkTile
from ..variant import SCALE_K
from .barriers import PipelineState
from .columns import nearest_column
from .layout import SCALE_RUN
from .pipeline import COPY_WARPS, MainloopPipeline

_LINES = 32 // SCALE_RUN  # the rows or columns that one instruction serves


class _Scales(ABC):
    """Columns that do not exist get the scales of one that does."""

    def __init__(self, pipeline: MainloopPipeline, params: Params, warp: Any) -> None:
        self._pipeline, self._params, self._warp = pipeline, params, warp
        self._state = PipelineState(pipeline.scale_stages)

    def begin(self, tile: WorkTile, rows: list[Any]) -> None:
        """Starts a tile's first run. Lane i holds the i-th of this warp's `rows` of a, or -1."""
        self._tile, self._rows = tile, rows
        self._start_run(0)

    def follow(self, k_tile: Any) -> None:
        """Call it after acquiring the stage of `k_tile`: the next run's scale stages are free."""
        self._state.advance()
        with when(((k_tile + 1) & (SCALE_RUN - 1)) == 0):
            self._start_run(k_tile + 1)

    def _start_run(self, first_k_tile: Any) -> None:
        # Read afresh, or every address that follows is hoisted out of the K loop, and spilled.
        lane = ptx.asm("mov.u32 $0, %laneid;", results=[Int32])[0]
        ahead, line = lane & (SCALE_RUN - 1), lane >> (SCALE_RUN.bit_length() - 1)
        k_tile, stage, count = (
            first_k_tile + ahead,
            self._state.index + ahead,
            self._pipeline.scale_stages,
        )
        stage = where(stage < count, stage, stage - count)
        self._copy(k_tile, line, stage, k_tile < self._pipeline.k_tiles(self._tile))

    @abstractmethod
    def _copy(self, k_tile: Any, line: Any, stage: Any, in_tile: Any) -> None:
        """This lane's copies: a stage's scales for every `_LINES`-th row or column from `line`."""


class FloatScales(_Scales):
    """The fp32 scales of FP8 operands. A row that does not exist has scales of zero."""

    def _copy(self, k_tile: Any, line: Any, stage: Any, in_tile: Any) -> None:
        variant, tile = self._pipeline.variant, self._tile
        at, params = self._params.addresses, self._params
        of_a, of_b = params.strides.a_scales, params.strides.b_scales
        for_a, for_b = self._pipeline.scales(stage)
        k_tile = Uint32((tile.first_k >> (SCALE_K.bit_length() - 1)) + k_tile)

        origin = at.a_scales + of_a.group * Uint32(tile.group) + of_a.col * k_tile
        for_a = for_a + 4 * (self._warp * (variant.tile_m // COPY_WARPS) + line)
        for i, rows in enumerate(self._rows):
            rows = rows >> params.a_scale_shift
            for half in loop(2):
                for first in (16 * half + j for j in range(0, 16, _LINES)):
                    row = cute.arch.shuffle_sync(rows, first + line)
                    to, size = for_a + 4 * (32 * i + first), where(row >= 0, 4, 0)
                    ptx.copy_async(to, origin + of_a.row * Uint32(row), 4, size, in_tile)

        origin = at.b_scales + of_b.group * Uint32(tile.group) + of_b.row * k_tile
        entries = variant.tile_n // variant.cols_per_scale
        # K is never negative. ptxas would unroll a loop of known length, and spill.
        for i in loop(-(-entries // (_LINES * COPY_WARPS)) + (params.k >> 31)):
            entry = (i * COPY_WARPS + self._warp) * _LINES + line
            column = nearest_column(variant, params.n, tile.n, entry * variant.cols_per_scale)
            source = origin + of_b.col * Uint32(column >> params.b_scale_shift)
            ptx.copy_async(for_b + 4 * entry, source, 4, 4, in_tile & (entry < entries))


class ByteScales(_Scales):
    """The scales of an FP4 b. A stage holds each column's first word, then its second, and so on.

    These are the aligned words that cover the stage's scales, with zeros past the end of K.
    """

    def _copy(self, k_tile: Any, line: Any, stage: Any, in_tile: Any) -> None:
        variant, tile, params = self._pipeline.variant, self._tile, self._params
        assert variant.mixed_input
        shift = variant.mixed_input.values.bit_length() - 1
        first = (tile.first_k + k_tile * variant.tile_k) >> shift
        origin = (
            self._params.addresses.b_scales + params.strides.b_scales.group * tile.group + first
        )
        left, to = (params.k >> shift) - first, self._pipeline.scales(stage)[1]
        for i in loop(variant.tile_n // (32 * COPY_WARPS)):
            corner = (i * COPY_WARPS + self._warp) * 32 + line
            for entry in (corner + j for j in range(0, 32, _LINES)):
                column = nearest_column(variant, params.n, tile.n, entry)
                source = origin + params.strides.b_scales.col * Uint32(column)
                skew = Int32(source) & 3 if variant.mixed_input.skewed else 0
                for word in range(variant.scale_words):
                    size = clamp(left + skew - 4 * word, 0, 4)
                    target = to + 4 * (word * variant.tile_n + entry)
                    ptx.copy_async(target, source - skew + 4 * word, 4, size, in_tile)
