"""FP8 with fp32 scales that may change every 128 of K: operands, and an output."""

from dataclasses import dataclass
from math import gcd
from typing import Any, Literal

from .. import dsl
from ..memory.columns import column_offset, nearest_column
from ..memory.layout import RUN_LINES
from ..params import Params
from ..schedulers.maps import minimum
from ..variant import Variant
from .base import Format, OutputFormat, ScaleRun

SCALE_K = 128
SCALE_COLUMNS = 16  # of which a thread holds four: their scales lie side by side in shared memory
_LARGEST = 448.0  # of e4m3
_SMALLEST_SCALE = 2.0**-126


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """A K tile's scales are one for each row of a, and then b's. Promotion applies them."""

    b_scales: Literal["block", "column"]  # whether b has a scale per 128 columns, or per column

    def cols_per_scale(self, variant: Variant) -> int:
        """How many of a tile's columns are sure to share a scale of b."""
        unbroken = variant.tile_cols if variant.gate_halves else variant.tile_n
        return gcd(64, unbroken) if self.b_scales == "block" else 1

    def b_offset(self, variant: Variant) -> int:
        """The bytes from a K tile's first scale to b's."""
        return 4 * variant.tile_m

    def scale_words(self, variant: Variant) -> int:
        words = variant.tile_m + variant.tile_n // self.cols_per_scale(variant)
        return -(-words // 32) * 32

    def copy_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        k_tile = dsl.cutlass.Uint32((run.tile.first_k >> (SCALE_K.bit_length() - 1)) + run.k_tile)
        self._copy_a_scales(variant, params, run._replace(k_tile=k_tile))
        self._copy_b_scales(variant, params, run._replace(k_tile=k_tile))

    def _copy_a_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        """A row past the end gets the last one's scales, and one with a bad index zeros."""
        strides, unsigned, tile = params.strides.a_scales, dsl.cutlass.Uint32, run.tile
        origin = params.addresses.a_scales + strides.group * unsigned(tile.group)
        origin = origin + strides.col * run.k_tile
        share = variant.tile_m // variant.copy_warps
        mine, last = run.warp * share + run.line, tile.first_row + tile.rows - 1
        for line in range(0, share, RUN_LINES):
            if variant.operands.a_idx:
                row = dsl.cutlass.cute.arch.shuffle_sync(run.rows[line // 32], line % 32 + run.line)
                size = dsl.control_flow.where(row >= 0, 4, 0)
            else:
                row, size = minimum(tile.first_row + tile.m * variant.tile_m + mine + line, last), 4
            source = origin + strides.row * unsigned(row >> params.a_scale_shift)
            dsl.ptx.copy_async(run.address + 4 * mine + 4 * line, source, 4, size)

    def _copy_b_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        """A column that does not exist gets the scales of one that does."""
        strides, unsigned = params.strides.b_scales, dsl.cutlass.Uint32
        origin = params.addresses.b_scales + strides.group * unsigned(run.tile.group)
        origin = origin + strides.row * run.k_tile
        span, mine = self.cols_per_scale(variant), run.warp * RUN_LINES + run.line
        entries, step = variant.tile_n // span, variant.copy_warps * RUN_LINES
        for first in range(0, entries, step):
            entry = first + mine if first + step <= entries else minimum(first + mine, entries - 1)
            column = nearest_column(variant, params.n, run.tile.n, entry * span)
            offset = column_offset(variant, params, "b_scales", column, params.b_scale_shift)
            if span == 1 and not variant.sm100:
                entry = (mine & 6) * 2 + (mine & 1) + (first & -SCALE_COLUMNS) + (first & 8) // 4
            target = run.address + self.b_offset(variant) + 4 * entry
            dsl.ptx.copy_async(target, origin + offset, 4, 4)


class Fp8BlockOutput(OutputFormat):
    name, block, scale_bytes = "fp8_1x128", SCALE_K, 4

    def scale(self, amax: Any) -> tuple[Any, Any]:
        scale = dsl.ptx.max_abs(_SMALLEST_SCALE, amax * (1 / _LARGEST) + amax * 0.0)
        return dsl.ptx.as_word(scale), dsl.cutlass.cute.arch.rcp_approx(scale)
