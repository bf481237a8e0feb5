"""What all formats of a quantized b under a 16-bit a share. Hopper converts b in registers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from .. import dsl
from ..memory.columns import nearest_column
from ..memory.layout import COPY_WARPS, RUN_LINES
from ..params import Params
from ..variant import Variant
from .base import Format, ScaleRun

Columns = list[list[Any]]  # Int32 words, for each of a thread's columns of b


class Converter(Protocol):
    """One thread's conversion of its columns of b. A chunk is a part of a K tile, from `k` on."""

    scale_words: int  # the registers that hold one column's scales for a K tile
    accumulator_factor: float  # what the converted values are too small by
    has_slow_path: bool  # whether some scales need `enlarge` after `convert`

    def begin(self, tile: Any) -> None: ...

    def load_scales(self, address: Any, k: Any) -> Columns:
        """From the scale stage of the K tile that starts at `k` of the whole product."""

    def needs_slow_path(self, address: Any) -> Any:
        """Nonzero in some lane of every warp, if any of the consumer's scales needs `enlarge`."""

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        """Each column's scaled pairs of 16-bit values in a chunk: two for each WGMMA."""

    def enlarge(self, pairs: Columns, scales: Columns, k: int) -> Columns:
        """Multiplies by the square root of what `convert` left out, so call it twice."""


class ThreadColumns(NamedTuple):
    """Where a mixed-input consumer's columns lie in b's tile."""

    first: Any  # this thread's own are at these `offsets` from `first`
    offsets: list[int]
    watched: Any  # `len(offsets)` columns from here, over a warp's lanes, cover the consumer's
    quad_lane: Any  # its place among the four threads that share its columns
    in_runs: bool  # whether each of those takes 16 consecutive elements, or else two of every eight


class MixedInput(Format, ABC):
    """A K tile's scales are each column's first word, then each column's second, and so on."""

    # Conversion is slower than DRAM, so it should start early. The first stage and its scales
    # land before more loads compete with them.
    head_start = 256

    @abstractmethod
    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> Converter: ...

    @abstractmethod
    def column_words(self, variant: Variant) -> int: ...

    def scale_words(self, variant: Variant) -> int:
        return self.column_words(variant) * variant.tile_n

    def planes(self, variant: Variant) -> range:
        """The byte offsets of a column's words."""
        return range(0, 4 * self.scale_words(variant), 4 * variant.tile_n)

    def load_words(self, variant: Variant, columns: ThreadColumns, address: Any) -> Columns:
        base, planes = address + 4 * columns.first, self.planes(variant)
        return [
            [dsl.ptx.load_shared(base + (at + 4 * offset), 4)[0] for at in planes]
            for offset in columns.offsets
        ]

    def _columns_to_copy(
        self, variant: Variant, params: Params, run: ScaleRun
    ) -> Iterator[tuple[Any, list[Any]]]:
        """A lane's columns of b, each with its words' addresses in shared memory.

        A column that does not exist gets the scales of one that does.
        """
        for i in dsl.control_flow.loop(variant.tile_n // (32 * COPY_WARPS)):
            corner = (i * COPY_WARPS + run.warp) * 32 + run.line
            for entry in (corner + j for j in range(0, 32, RUN_LINES)):
                column = nearest_column(variant, params.n, run.tile.n, entry)
                yield column, [run.address + (4 * entry + at) for at in self.planes(variant)]


def words(text: str, *inputs: Any, count: int = 1, pure: bool = True) -> list[Any]:
    """Inline PTX from Int32 to Int32."""
    int32 = dsl.cutlass.Int32
    return dsl.ptx.asm(text, *map(int32, inputs), results=[int32] * count, pure=pure)


def permute(low: Any, high: Any, selector: Any) -> Any:
    return words("prmt.b32 $0, $1, $2, $3;", low, high, selector)[0]


def widen(word: Any, half: int, encoding: str) -> Any:
    """The two FP8 values in one half of a word, as fp16."""
    convert = f"cvt.rn.f16x2.{encoding}x2 $0, h{half};"
    return words(f"{{ .reg .b16 h0, h1; mov.b32 {{h0, h1}}, $1; {convert} }}", word)[0]
