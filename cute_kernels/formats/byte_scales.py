"""One-byte scales of a mixed-input b: how they reach shared memory, and then registers."""

from abc import ABC
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from .. import dsl
from ..memory.columns import column_offset, nearest_column
from ..params import Params
from ..variant import Variant
from .base import ScaleRun
from .mixed_input import Columns, MixedInput, ThreadColumns, words


@dataclass(frozen=True)
class ByteScaled(MixedInput, ABC):
    """A column's words are the aligned ones that cover a K tile's scales, with zeros past K."""

    encoding: str  # of the scales: "e8m0" or "e4m3"
    block: int  # how many elements share a scale
    skewed: bool  # whether a column's scales may start off a 4-byte boundary

    def shares_words(self, variant: Variant) -> bool:
        """Whether a word holds the scales of several K tiles."""
        return variant.tile_k < 4 * self.block

    def column_words(self, variant: Variant) -> int:
        return -(-variant.tile_k // (4 * self.block)) + self.skewed

    def copy_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        tile, strides, shift = run.tile, params.strides.b_scales, self.block.bit_length() - 1
        first = (tile.first_k + run.k_tile * variant.tile_k) >> shift
        origin = params.addresses.b_scales + strides.group * tile.group + first
        left = (params.k >> shift) - first
        for column, targets in self._columns_to_copy(variant, params, run):
            source = origin + column_offset(variant, params, "b_scales", column)
            skew = dsl.cutlass.Int32(source) & 3 if self.skewed or self.shares_words(variant) else 0
            for word, target in enumerate(targets):
                size = dsl.control_flow.clamp(left + skew - 4 * word, 0, 4)
                dsl.ptx.copy_async(target, source - skew + 4 * word, 4, size, run.in_tile)


class ByteScaleReader:
    """The part of a `Converter` that loads its columns' scales, first scale lowest."""

    def __init__(
        self, format: ByteScaled, variant: Variant, params: Params, columns: ThreadColumns
    ) -> None:
        self._format, self._variant, self._params, self._columns = format, variant, params, columns
        self.scale_words = format.column_words(variant) - format.skewed

    def begin(self, tile: Any) -> None:
        """Finds how many bits into a word each column's scales start."""
        params, strides, int32 = self._params, self._params.strides.b_scales, dsl.cutlass.Int32
        origin = int32(params.addresses.b_scales + strides.group * tile.group)
        self._skews = [0] * len(self._columns.offsets)
        for i, offset in enumerate(self._columns.offsets if self._format.skewed else ()):
            col = nearest_column(self._variant, params.n, tile.n, self._columns.first + offset)
            offset = column_offset(self._variant, params, "b_scales", col)
            self._skews[i] = (origin + int32(offset)) << 3

    def load_scales(self, address: Any, k: Any) -> Columns:
        format, variant = self._format, self._variant
        columns = format.load_words(variant, self._columns, address)
        shift = format.block.bit_length() - 1
        if format.skewed or format.shares_words(variant):
            bits = (k >> shift) << 3 if format.shares_words(variant) else 0
            columns = [
                [
                    words("shf.r.wrap.b32 $0, $1, $2, $3;", *two, skew + bits)[0]
                    for two in pairwise(column if format.skewed else column * 2)
                ]
                for column, skew in zip(columns, self._skews, strict=True)
            ]
        if self._columns.in_runs:  # the scale of this thread's run replaces that of the first
            bits = (self._columns.quad_lane * 16 >> shift) << 3
            columns = [[word >> bits for word in column] for column in columns]
        return columns

    def _scale_of(self, k: int, pair: int) -> tuple[int, int]:
        """The word and the byte that scale one of a column's pairs. A WGMMA takes two pairs."""
        return divmod((k if self._columns.in_runs else k + pair // 2 * 16) // self._format.block, 4)
