"""How the copy warps bring scales into their ring, which has a slot for each stage.

Scales are row-major, so one stage's would take a sector from every row. They are therefore fetched
for a run of stages at once, with neighbouring lanes along K, as soon as the stage before that run
is under way. Every instruction here is taken from a consumer warp, so there are few.
"""

from abc import ABC, abstractmethod
from typing import Any

from cutlass import Int32, Uint32, cute

from . import ptx
from .arguments import Arguments
from .columns import nearest_column
from .load import COPY_WARPS, Stages
from .panel import SCALE_RUN
from .ring import Cursor
from .schedulers.queue import Tile
from .trace import clamp, times, when, where
from .variant import SCALE_DEPTH

_LINES = 32 // SCALE_RUN  # the rows or columns that one instruction serves


class _Scales(ABC):
    """Columns that do not exist get the scales of one that does."""

    def __init__(self, stages: Stages, arguments: Arguments, warp: Any) -> None:
        self._stages, self._arguments, self._warp = stages, arguments, warp
        self._cursor = Cursor(stages.scale_slots)

    def begin(self, tile: Tile, rows: list[Any]) -> None:
        """Starts a tile's first run. Lane i holds the i-th of this warp's `rows` of a, or -1."""
        self._tile, self._rows = tile, rows
        self._start_run(0)

    def follow(self, block: Any) -> None:
        """Call it once the stage of `block` has been free: the next run's slots then are, too."""
        self._cursor.advance()
        with when(((block + 1) & (SCALE_RUN - 1)) == 0):
            self._start_run(block + 1)

    def _start_run(self, first_block: Any) -> None:
        # Read afresh, or every address that follows is hoisted out of the K loop, and spilled.
        lane = ptx.asm("mov.u32 $0, %laneid;", results=[Int32])[0]
        ahead, line = lane & (SCALE_RUN - 1), lane >> (SCALE_RUN.bit_length() - 1)
        block, slot, slots = (
            first_block + ahead,
            self._cursor.slot + ahead,
            self._stages.scale_slots,
        )
        slot = where(slot < slots, slot, slot - slots)
        self._copy(block, line, slot, block < self._stages.blocks(self._tile))

    @abstractmethod
    def _copy(self, block: Any, line: Any, slot: Any, in_tile: Any) -> None:
        """This lane's copies: a stage's scales for every `_LINES`-th row or column from `line`."""


class FloatScales(_Scales):
    """The fp32 scales of FP8 operands. A row that does not exist has scales of zero."""

    def _copy(self, block: Any, line: Any, slot: Any, in_tile: Any) -> None:
        variant, tile = self._stages.variant, self._tile
        at, geometry = self._arguments.at, self._arguments.geometry
        of_a, of_b = geometry.a_scales, geometry.b_scales
        for_a, for_b = self._stages.scales(slot)
        block = Uint32((tile.first_k >> (SCALE_DEPTH.bit_length() - 1)) + block)

        origin = at.a_scales + of_a.group * Uint32(tile.group) + of_a.block * block
        for_a = for_a + 4 * (self._warp * (variant.tile_m // COPY_WARPS) + line)
        for i, rows in enumerate(self._rows):
            rows = rows >> Int32(of_a.shift)
            for half in times(2):
                for first in (16 * half + j for j in range(0, 16, _LINES)):
                    row = cute.arch.shuffle_sync(rows, first + line)
                    to, size = for_a + 4 * (32 * i + first), where(row >= 0, 4, 0)
                    ptx.copy_async(to, origin + of_a.line * Uint32(row), 4, size, in_tile)

        origin = at.b_scales + of_b.group * Uint32(tile.group) + of_b.block * block
        entries = variant.tile_n // variant.cols_per_scale
        # K is never negative. ptxas would unroll a loop of known length, and spill.
        for i in times(-(-entries // (_LINES * COPY_WARPS)) + (geometry.k >> 31)):
            place = (i * COPY_WARPS + self._warp) * _LINES + line
            column = nearest_column(variant, geometry.n, tile.n, place * variant.cols_per_scale)
            source = origin + of_b.line * Uint32(column >> Int32(of_b.shift))
            ptx.copy_async(for_b + 4 * place, source, 4, 4, in_tile & (place < entries))


class ByteScales(_Scales):
    """The scales of a decoded b. A slot holds each column's first word, then its second, and so on.

    These are the aligned words that cover the stage's scales, with zeros past the end of K.
    """

    def _copy(self, block: Any, line: Any, slot: Any, in_tile: Any) -> None:
        variant, tile, geometry = self._stages.variant, self._tile, self._arguments.geometry
        assert variant.decoding
        shift = variant.decoding.values.bit_length() - 1
        first = (tile.first_k + block * variant.tile_k) >> shift
        origin = self._arguments.at.b_scales + geometry.b_scales.group * tile.group + first
        left, to = (geometry.k >> shift) - first, self._stages.scales(slot)[1]
        for i in times(variant.tile_n // (32 * COPY_WARPS)):
            corner = (i * COPY_WARPS + self._warp) * 32 + line
            for place in (corner + j for j in range(0, 32, _LINES)):
                column = nearest_column(variant, geometry.n, tile.n, place)
                source = origin + geometry.b_scales.line * Uint32(column)
                skew = Int32(source) & 3 if variant.decoding.skewed else 0
                for word in range(variant.scale_words):
                    size = clamp(left + skew - 4 * word, 0, 4)
                    target = to + 4 * (word * variant.tile_n + place)
                    ptx.copy_async(target, source - skew + 4 * word, 4, size, in_tile)
