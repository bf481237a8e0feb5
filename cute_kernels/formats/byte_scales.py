"""A mixed-input b's entries for each block of K: how they reach shared memory, then registers."""

from abc import ABC
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from .. import dsl
from ..memory.columns import column_offset, nearest_column
from ..params import Params
from ..variant import Variant
from .base import ScaleRun
from .mixed_input import Columns, MixedInput, ThreadColumns, words

WHOLE_ROW = 2**31  # as a block


class Entries(NamedTuple):
    """An operand that is contiguous along K, such as the scales."""

    name: str
    size: int  # of an entry, in bytes
    block: int  # how many elements share one
    skewed: bool  # whether a column's may start off a 4-byte boundary

    def before(self, k: Any) -> Any:
        """The bytes of a column's entries before the one for `k`."""
        return (k >> (self.block.bit_length() - 1)) * self.size

    def shares_words(self, variant: Variant) -> bool:
        """Whether a word holds the entries of several K tiles."""
        return self.before(variant.tile_k) < 4 and self.size < 4

    def registers(self, variant: Variant) -> int:
        return max(self.before(variant.tile_k) // 4, 1)

    def words(self, variant: Variant) -> int:
        """A single entry never straddles two."""
        return self.registers(variant) + (self.skewed and variant.tile_k > self.block)


@dataclass(frozen=True)
class ByteScaled(MixedInput, ABC):
    """A column's words are the aligned ones that cover a K tile's entries, with zeros past K."""

    encoding: str  # of the scales
    block: int
    skewed: bool

    @property
    def entries(self) -> list[Entries]:
        return [Entries("b_scales", 1, self.block, self.skewed)]

    def column_words(self, variant: Variant) -> int:
        return sum(each.words(variant) for each in self.entries)

    def copy_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        tile, sources = run.tile, []
        for each in self.entries:
            first = each.before(tile.first_k + run.k_tile * variant.tile_k)
            left = each.before(params.k - 1) + each.size - first
            sources.append((each, _origin(params, each, tile) + first, left))
        for column, addresses in self._columns_to_copy(variant, params, run):
            targets = iter(addresses)
            for each, origin, left in sources:
                source, skew = origin + column_offset(variant, params, each.name, column), 0
                if each.skewed or each.shares_words(variant):
                    skew = dsl.cutlass.Int32(source) & 3
                for at in range(0, 4 * each.words(variant), 4):
                    size = dsl.control_flow.clamp(left + skew - at, 0, 4)
                    dsl.ptx.copy_async(next(targets), source - skew + at, 4, size, run.in_tile)


def _origin(params: Params, entries: Entries, tile: Any) -> Any:
    group_stride = getattr(params.strides, entries.name).group
    return getattr(params.addresses, entries.name) + group_stride * tile.group


class ByteScaleReader:
    """The part of a `Converter` that loads its columns' entries, the first of each kind lowest."""

    def __init__(
        self, format: ByteScaled, variant: Variant, params: Params, columns: ThreadColumns
    ) -> None:
        self._format, self._variant, self._params, self._columns = format, variant, params, columns
        self.scale_words = sum(each.registers(variant) for each in format.entries)

    def begin(self, tile: Any) -> None:
        """Finds how many bits into a word each column's entries start."""
        variant, params, int32 = self._variant, self._params, dsl.cutlass.Int32

        def skew(each: Entries, offset: int) -> Any:
            col = nearest_column(variant, params.n, tile.n, self._columns.first + offset)
            start = int32(_origin(params, each, tile))
            return (start + int32(column_offset(variant, params, each.name, col))) << 3

        self._skews = [
            [skew(each, offset) if each.skewed else 0 for each in self._format.entries]
            for offset in self._columns.offsets
        ]

    def load_scales(self, address: Any, k: Any) -> Columns:
        columns: Columns = []
        loaded = self._format.load_words(self._variant, self._columns, address)
        for column, skews in zip(loaded, self._skews, strict=True):
            columns.append([])
            for each, skew in zip(self._format.entries, skews, strict=True):
                count = each.words(self._variant)
                columns[-1] += self._aligned(each, column[:count], skew, k)
                column = column[count:]
        return columns

    def _aligned(self, entries: Entries, column: list[Any], skew: Any, k: Any) -> list[Any]:
        def shifted(mode: str, column: list[Any], bits: Any) -> list[Any]:
            text = f"shf.r.{mode}.b32 $0, $1, $2, $3;"
            return [words(text, *two, bits)[0] for two in pairwise([*column, column[-1]])]

        shared = entries.shares_words(self._variant)
        if entries.skewed or shared:
            column = shifted("wrap", column, skew + (entries.before(k) << 3 if shared else 0))
        column = column[: entries.registers(self._variant)]
        if self._columns.in_runs and entries.block < 64:
            # The entry of this thread's run replaces that of the first.
            column = shifted("clamp", column, entries.before(self._columns.quad_lane * 16) << 3)
        return column

    def _scale_of(self, k: int, pair: int, kind: int = 0) -> tuple[int, int]:
        """The word and the byte of the entry for one of a column's pairs. A WGMMA takes two."""
        entries = self._format.entries
        word, byte = divmod(
            entries[kind].before(k + (0 if self._columns.in_runs else pair // 2 * 16)), 4
        )
        return word + sum(each.registers(self._variant) for each in entries[:kind]), byte
