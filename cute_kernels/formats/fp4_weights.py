"""An FP4 b with one-byte scales, which Hopper converts exactly to 16 bits: mxfp4 and nvfp4.

Only nvfp4's values are sure to lie within fp16's range, so mxfp4 needs a bf16 a.
"""

from functools import reduce
from itertools import chain
from operator import or_
from typing import Any

from .. import dsl
from ..params import Params
from ..variant import Variant
from .byte_scales import ByteScaled, ByteScaleReader
from .mixed_input import Columns, ThreadColumns, permute, widen, words

_LARGE_BITS = 0x80808080 - 2**32  # of a word of e8m0 scales: set where one is 2 or more, or NaN
_E4M3_DEFICIT = 2.0**8  # what elements with e4m3 scales are converted too small by
_EXPONENTS = 0x00800080  # one in the exponent of each bf16 half


class Fp4Weights(ByteScaled):
    b_packing = 2

    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> "_Converter":
        return _Converter(self, variant, params, columns)


class _Converter(ByteScaleReader):
    """An e8m0 scale of 2 or more, which weights seldom have, takes the slow path."""

    def __init__(
        self, format: Fp4Weights, variant: Variant, params: Params, columns: ThreadColumns
    ) -> None:
        super().__init__(format, variant, params, columns)
        self._fp16 = variant.operands.a.dtype == "float16"
        self._picked = columns.quad_lane * 0x11 + 0x40  # selects this thread's byte of each word
        self.has_slow_path = format.encoding == "e8m0"
        self.accumulator_factor = 1.0 if format.encoding == "e8m0" else _E4M3_DEFICIT

    def needs_slow_path(self, address: Any) -> Any:
        base, size = address + 4 * self._columns.watched, 4 * len(self._columns.offsets)
        planes = self._format.planes(self._variant)
        scales = chain(*(dsl.ptx.load_shared(base + at, size) for at in planes))
        return reduce(or_, scales) & _LARGE_BITS

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        columns: Columns = []
        for its_elements, its_scales in zip(elements, scales, strict=True):
            columns.append([])
            for i, pair in enumerate(self._unscaled_pairs(its_elements)):
                word, byte = self._scale_of(k, i)
                columns[-1].append(self._multiply(pair, *self._factor(its_scales[word], byte)))
        return columns

    def enlarge(self, pairs: Columns, scales: Columns, k: int) -> Columns:
        def enlarged(pair: Any, its_scales: list[Any], word: int, byte: int) -> Any:
            scale = permute(its_scales[word], 0, 0x4440 + byte)
            root = dsl.control_flow.where(scale == 255, -1, (127 + (scale >> 7) * 64) << 7)
            return self._multiply(pair, root, 0)

        return [
            [enlarged(pair, its_scales, *self._scale_of(k, i)) for i, pair in enumerate(column)]
            for column, its_scales in zip(pairs, scales, strict=True)
        ]

    def _unscaled_pairs(self, elements: list[Any]) -> list[Any]:
        """The two elements of each of this thread's bytes, times 2⁻¹²⁶, or 2⁻¹⁴ in fp16."""
        count, shift = 4 if self._columns.in_runs else 2, 5 if self._fp16 else 2
        if not self._columns.in_runs:
            twos = zip(elements[::2], elements[1::2], strict=True)
            elements = [permute(*two, self._picked) for two in twos]
        # Each element becomes the top of a byte, under a byte of copies of its sign. A little
        # further up it is a float that is right but for the bias, even where it is subnormal.
        fields = (0x80008000 | 0x00700070 << shift) - 2**32
        return [
            permute(word * 16, word, 0xC480 + 0x1111 * i) * 2**shift & fields
            for word in elements
            for i in range(count)
        ]

    def _factor(self, scales: Any, byte: int) -> tuple[Any, int]:
        """A word, and the half of it that makes `_unscaled_pairs` right for one of four scales.

        It leaves out `_LARGE_BITS`, or `_E4M3_DEFICIT`.
        """
        if self._format.encoding == "e8m0":
            return (scales >> byte % 2 * 8 & 0x007F007F) * 128 + 126 * _EXPONENTS, byte // 2
        two, half = divmod(byte, 2)
        both = widen(scales, two, "e4m3")
        if self._fp16:
            return words("mul.rn.f16x2 $0, $1, $2;", both, 0x54005400)[0], half  # 2¹⁴ over that
        scale = dsl.ptx.unpack([both], "float16")[half]
        return dsl.ptx.as_word(scale * (2.0**126 / _E4M3_DEFICIT)), 1

    def _multiply(self, pair: Any, factors: Any, half: int) -> Any:
        """By one half of `factors`, which the instruction selects at no cost."""
        dtype = "f16" if self._fp16 else "bf16"
        text = (
            "{ .reg .b16 h0, h1; .reg .b32 f; mov.b32 {h0, h1}, $2; "
            f"mov.b32 f, {{h{half}, h{half}}}; mul.rn.{dtype}x2 $0, $1, f; }}"
        )
        # Were it pure, it would be sunk past the WGMMA fence, and ptxas would serialise the MMAs.
        return words(text, pair, factors, pure=False)[0]
