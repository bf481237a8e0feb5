"""An FP4 b with one-byte scales, which Hopper converts exactly to bf16: mxfp4 and nvfp4."""

from dataclasses import dataclass
from functools import reduce
from itertools import chain, pairwise
from operator import or_
from typing import Any

from .. import dsl
from ..memory.columns import nearest_column
from ..memory.layout import COPY_WARPS, RUN_LINES
from ..params import Params
from ..variant import Variant
from .base import Columns, MixedInput, ScaleRun, ThreadColumns

_LARGE_BITS = 0x80808080 - 2**32  # of a word of e8m0 scales: set where one is 2 or more, or NaN
_E4M3_DEFICIT = 2.0**8  # what elements converted with `_e4m3_factors` are too small by
_FIELDS = 0x81C081C0 - 2**32  # of each half: the sign, and bits 6 to 8
_EXPONENTS = 0x00800080  # one in the exponent of each half


@dataclass(frozen=True)
class Fp4Weights(MixedInput):
    """A K tile's scales are each column's first word, then each column's second, and so on.

    These are the aligned words that cover the K tile's scales, with zeros past the end of K.
    """

    encoding: str  # of the scales: "e8m0" or "e4m3"
    block: int  # how many elements share a scale
    skewed: bool  # whether a column's scales may start off a 4-byte boundary

    b_packing = 2

    def column_words(self, variant: Variant) -> int:
        return variant.tile_k // self.block // 4 + self.skewed

    def scale_words(self, variant: Variant) -> int:
        return self.column_words(variant) * variant.tile_n

    def copy_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        """A column that does not exist gets the scales of one that does."""
        tile, strides, shift = run.tile, params.strides.b_scales, self.block.bit_length() - 1
        first = (tile.first_k + run.k_tile * variant.tile_k) >> shift
        origin = params.addresses.b_scales + strides.group * tile.group + first
        left = (params.k >> shift) - first
        for i in dsl.control_flow.loop(variant.tile_n // (32 * COPY_WARPS)):
            corner = (i * COPY_WARPS + run.warp) * 32 + run.line
            for entry in (corner + j for j in range(0, 32, RUN_LINES)):
                column = nearest_column(variant, params.n, tile.n, entry)
                source = origin + strides.col * dsl.cutlass.Uint32(column)
                skew = dsl.cutlass.Int32(source) & 3 if self.skewed else 0
                for word in range(self.column_words(variant)):
                    size = dsl.control_flow.clamp(left + skew - 4 * word, 0, 4)
                    target = run.address + 4 * (word * variant.tile_n + entry)
                    dsl.ptx.copy_async(target, source - skew + 4 * word, 4, size, run.in_tile)

    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> "_Converter":
        return _Converter(self, variant, params, columns)


class _Converter:
    """An e8m0 scale of 2 or more, which weights seldom have, takes the slow path."""

    def __init__(
        self, format: Fp4Weights, variant: Variant, params: Params, columns: ThreadColumns
    ) -> None:
        self._format, self._variant, self._params, self._columns = format, variant, params, columns
        # The byte offsets of a column's words of scales.
        self._planes = [4 * word * variant.tile_n for word in range(format.column_words(variant))]
        self._picked = columns.quad_lane * 0x11 + 0x40  # selects this thread's byte of each word
        self.scale_words = len(self._planes) - format.skewed
        self.has_slow_path = format.encoding == "e8m0"
        self.accumulator_factor = 1.0 if format.encoding == "e8m0" else _E4M3_DEFICIT

    def begin(self, tile: Any) -> None:
        """Finds how many bits into a word each column's scales start."""
        params, strides, int32 = self._params, self._params.strides.b_scales, dsl.cutlass.Int32
        origin = int32(params.addresses.b_scales + strides.group * tile.group)
        self._skews = []
        for offset in self._columns.offsets if self._format.skewed else ():
            col = nearest_column(self._variant, params.n, tile.n, self._columns.first + offset)
            self._skews.append((origin + int32(strides.col) * col) << 3)

    def load_scales(self, address: Any) -> Columns:
        base, columns = address + 4 * self._columns.first, []
        for i, offset in enumerate(self._columns.offsets):
            words = [dsl.ptx.load_shared(base + (at + 4 * offset), 4)[0] for at in self._planes]
            if self._skews:
                text = "shf.r.wrap.b32 $0, $1, $2, $3;"
                words = [_words(text, *two, self._skews[i])[0] for two in pairwise(words)]
            columns.append(words)
        return columns

    def needs_slow_path(self, address: Any) -> Any:
        base, size = address + 4 * self._columns.watched, 4 * len(self._columns.offsets)
        words = chain(*(dsl.ptx.load_shared(base + at, size) for at in self._planes))
        return reduce(or_, words) & _LARGE_BITS

    def _scale_of(self, k: int, pair: int) -> tuple[int, int]:
        """The word and the byte that scale one of a column's pairs. A WGMMA takes two pairs."""
        return divmod((k + pair // 2 * 16) // self._format.block, 4)

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        factors = _e8m0_factors if self._format.encoding == "e8m0" else _e4m3_factors
        columns: Columns = []
        for words, its_scales in zip(elements, scales, strict=True):
            columns.append([])
            for i in range(0, len(words), 2):
                word, byte = self._scale_of(k, i)
                factor = factors(its_scales[word])[byte]
                raw = _unscaled_pairs(words[i], words[i + 1], self._picked)
                columns[-1] += [_multiply(pair, factor) for pair in raw]
        return columns

    def finish(self, pairs: Columns, scales: Columns, k: int) -> Columns:
        def enlarged(pair: Any, words: list[Any], word: int, byte: int) -> Any:
            root = _e8m0_root(words[word], byte)
            return _multiply(_multiply(pair, root), root)

        return [
            [enlarged(pair, words, *self._scale_of(k, i)) for i, pair in enumerate(column)]
            for column, words in zip(pairs, scales, strict=True)
        ]


def _words(text: str, *inputs: Any, count: int = 1, pure: bool = True) -> list[Any]:
    """Inline PTX from Int32 to Int32."""
    int32 = dsl.cutlass.Int32
    return dsl.ptx.asm(text, *map(int32, inputs), results=[int32] * count, pure=pure)


def _permute(low: Any, high: Any, selector: Any) -> Any:
    return _words("prmt.b32 $0, $1, $2, $3;", low, high, selector)[0]


def _multiply(x: Any, y: Any) -> Any:
    # Were it pure, it would be sunk past the WGMMA fence, and ptxas would serialise the MMAs.
    return _words("mul.rn.bf16x2 $0, $1, $2;", x, y, pure=False)[0]


def _unscaled_pairs(first: Any, second: Any, picked: Any) -> list[Any]:
    """The two elements of one byte of each word, times 2⁻¹²⁶."""
    both = _permute(first, second, picked)
    # Each element becomes the top of a byte, under a byte of copies of its sign. Two places further
    # up it is a bf16 that is right but for the bias, even where it is subnormal.
    return [_permute(both * 16, both, 0xC480 + 0x1111 * i) * 4 & _FIELDS for i in (0, 1)]


def _e8m0_factors(word: Any) -> list[Any]:
    """For each scale, what makes `_unscaled_pairs` right, apart from its `_LARGE_BITS`."""
    small = word & ~_LARGE_BITS
    return [(_permute(small, 0, 0x4440 + i) + 126) * _EXPONENTS for i in range(4)]


def _e8m0_root(word: Any, index: int) -> Any:
    """The square root of what a scale's `_LARGE_BITS` stand for."""
    scale = _permute(word, 0, 0x4440 + index)
    return dsl.control_flow.where(scale == 255, -1, (127 + (scale >> 7) * 64) * _EXPONENTS)


def _e4m3_factors(word: Any) -> list[Any]:
    """For each scale, what makes `_unscaled_pairs` right, apart from `_E4M3_DEFICIT`."""
    text = (
        "{ .reg .b16 l, h; mov.b32 {l, h}, $2; "
        "cvt.rn.f16x2.e4m3x2 $0, l; cvt.rn.f16x2.e4m3x2 $1, h; }"
    )
    scales = dsl.ptx.unpack(_words(text, word, count=2), "float16")
    factors = (dsl.ptx.as_word(scale * (2.0**126 / _E4M3_DEFICIT)) for scale in scales)
    return [_permute(factor, 0, 0x3232) for factor in factors]
