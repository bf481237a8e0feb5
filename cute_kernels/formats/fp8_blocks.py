"""FP8 with fp32 scales that may change every 128 of K: Hopper's FP8 operands, and an output."""

from dataclasses import dataclass
from math import gcd
from typing import Any, Literal

from .. import dsl
from ..memory.columns import column_offset, nearest_column
from ..memory.layout import COPY_WARPS, RUN_LINES
from ..params import Params
from ..variant import Variant
from .base import Format, OutputFormat, ScaleRun

SCALE_K = 128
SCALE_COLUMNS = 16  # of which a thread holds four: their scales lie side by side in shared memory
_LARGEST = 448.0  # of e4m3
_SMALLEST_SCALE = 2.0**-126


@dataclass(frozen=True)
class Fp8Blocks(Format):
    """A K tile's scales are one for each row of a, and then b's. `sm90.promotion` applies them."""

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
        """A row that does not exist gets scales of zero."""
        strides, unsigned = params.strides.a_scales, dsl.cutlass.Uint32
        origin = params.addresses.a_scales + strides.group * unsigned(run.tile.group)
        origin = origin + strides.col * run.k_tile
        base = run.address + 4 * (run.warp * (variant.tile_m // COPY_WARPS) + run.line)
        for i, rows in enumerate(run.rows):
            rows = rows >> params.a_scale_shift
            for half in dsl.control_flow.loop(2):
                for first in (16 * half + j for j in range(0, 16, RUN_LINES)):
                    row = dsl.cutlass.cute.arch.shuffle_sync(rows, first + run.line)
                    to, size = base + 4 * (32 * i + first), dsl.control_flow.where(row >= 0, 4, 0)
                    source = origin + strides.row * unsigned(row)
                    dsl.ptx.copy_async(to, source, 4, size, run.in_tile)

    def _copy_b_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        """A column that does not exist gets the scales of one that does."""
        strides, unsigned = params.strides.b_scales, dsl.cutlass.Uint32
        origin = params.addresses.b_scales + strides.group * unsigned(run.tile.group)
        origin = origin + strides.row * run.k_tile
        base, span = run.address + self.b_offset(variant), self.cols_per_scale(variant)
        entries = variant.tile_n // span
        # K is never negative. ptxas would unroll a loop of known length, and spill.
        for i in dsl.control_flow.loop(-(-entries // (RUN_LINES * COPY_WARPS)) + (params.k >> 31)):
            entry = (i * COPY_WARPS + run.warp) * RUN_LINES + run.line
            column = entry * span
            if span == 1:
                column = entry & ~14 | (entry & 12) >> 1 | (entry & 2) << 2
            column = nearest_column(variant, params.n, run.tile.n, column)
            source = origin + column_offset(
                variant, params, "b_scales", column, params.b_scale_shift
            )
            dsl.ptx.copy_async(base + 4 * entry, source, 4, 4, run.in_tile & (entry < entries))


class Fp8BlockOutput(OutputFormat):
    name, block, scale_bytes = "fp8_1x128", SCALE_K, 4

    def scale(self, amax: Any) -> tuple[Any, Any]:
        scale = dsl.ptx.max_abs(_SMALLEST_SCALE, amax * (1 / _LARGEST) + amax * 0.0)
        return dsl.ptx.as_word(scale), dsl.cutlass.cute.arch.rcp_approx(scale)
