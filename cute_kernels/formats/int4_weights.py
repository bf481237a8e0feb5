"""An int4 b, which Hopper converts to a's type: its scales first, and then each value.

A pair starts as a byte in both halves of a word. The low half keeps the low nibble, and the high
half the high one where it lies, at 16 times its value. In bf16 those bits are subnormal numbers, or
just above, so they are linear in the code, and an FMA finishes the pair.
"""

from dataclasses import dataclass
from typing import Any

from .. import dsl
from ..params import Params
from ..variant import ITEM_BYTES, Variant
from .byte_scales import ByteScaled, ByteScaleReader, Entries
from .mixed_input import Columns, ThreadColumns, permute, words

_ZERO_POINT = 8
_SUBNORMAL = -133  # the exponent of bf16's last bit
# Without zero points, scales are multiplied by 2 to this power, so they must be under 2²⁸.
_BOOST = 100
_FP16_BASES = 0x54006400  # 1024 and 64, in which the two nibbles are worth their codes


def _powers(low: int, high: int, sign: int = 0) -> int:
    """Two powers of two, as bf16x2."""
    return (low + 127 << 7) + (high + 127 << 23) + sign * (0x80008000 - 2**32)


@dataclass(frozen=True)
class Int4Weights(ByteScaled):
    """`encoding` is the scales' dtype."""

    b_packing = 2
    zeros_skewed: bool | None  # None if there are no zero points

    @property
    def entries(self) -> list[Entries]:
        scales = Entries("b_scales", ITEM_BYTES[self.encoding], self.block, self.skewed)
        if self.zeros_skewed is None:
            return [scales]
        return [scales, Entries("b_zeros", 1, self.block, self.zeros_skewed)]

    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> Any:
        return _Converter(self, variant, params, columns)


class _Converter(ByteScaleReader):
    has_slow_path = False

    def __init__(
        self, format: Int4Weights, variant: Variant, params: Params, columns: ThreadColumns
    ) -> None:
        super().__init__(format, variant, params, columns)
        self._dtype, self._has_zeros = variant.operands.a.dtype, format.zeros_skewed is not None
        self._fp16 = self._dtype == "float16"
        self._picked = columns.quad_lane * 0x0101 + 0x7050  # this thread's byte, under a base's
        shortfall = 0 if self._fp16 else -_SUBNORMAL - (127 if self._has_zeros else _BOOST)
        self.accumulator_factor = 2.0**shortfall

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        return [
            [self._value(pair, entries, k, i) for i, pair in enumerate(self._codes(column))]
            for column, entries in zip(elements, scales, strict=True)
        ]

    def _codes(self, elements: list[Any]) -> list[Any]:
        """Each of this thread's bytes, as a pair. In fp16 that is added to `_FP16_BASES`."""
        bases = _FP16_BASES if self._fp16 else 0
        if not self._columns.in_runs:
            pairs = [permute(word, bases, self._picked) for word in elements]
        elif self._fp16:
            pairs = [permute(w, bases, 0x7050 + 0x0101 * i) for w in elements for i in range(4)]
        else:  # the low nibbles' signs supply the zeros
            masked = [(word & 0x0F0F0F0F, word & 0xF0F0F0F0 - 2**32) for word in elements]
            return [permute(*two, 0x8480 + 0x0101 * i) for two in masked for i in range(4)]
        return [pair & 0xFFF0FF0F - 2**32 for pair in pairs]

    def _value(self, pair: Any, entries: list[Any], k: int, index: int) -> Any:
        """All but the last one or two instructions are shared by a block's pairs.

        The last is not pure, or it would be sunk past the WGMMA fence.
        """
        scale, zero = self._scale(entries, *self._scale_of(k, index)), _ZERO_POINT * 0x10001
        if self._has_zeros:
            word, byte = self._scale_of(k, index, kind=1)
            zero = permute(entries[word], 0, 0x4040 + 0x0101 * byte)
        if self._fp16:
            offset = self._op("add", zero | 0x64006400, 0xE3800000 - 2**32)  # 1024 - 960 is 64
            return self._op("mul", self._op("sub", pair, offset), scale, pure=False)
        if self._has_zeros:
            offset = self._op("mul", zero, _powers(127, 127, sign=1))
            exact = self._op("fma", pair, _powers(127, 123), offset)
            return self._op("mul", exact, scale, pure=False)
        # Eight times a scale is exact, so this too rounds only once.
        factor = self._op("mul", scale, _powers(_BOOST, _BOOST - 4))
        eight = _BOOST + _SUBNORMAL + 3
        offset = self._op("mul", scale, _powers(eight, eight, sign=1))
        return self._op("fma", pair, factor, offset, pure=False)

    def _scale(self, entries: list[Any], word: int, byte: int) -> Any:
        """A scale in a's type, in both halves of a word."""
        encoding = self._format.encoding
        if encoding == self._dtype:
            return permute(entries[word], 0, 0x1010 + 0x1111 * byte)
        scale = dsl.ptx.unpack([entries[word]], encoding)[byte // 2]
        return dsl.ptx.asm(
            "cvt.rn.bf16x2.f32 $0, $1, $1;", scale, results=[dsl.cutlass.Int32], pure=True
        )[0]

    def _op(self, name: str, *inputs: Any, pure: bool = True) -> Any:
        arguments = ", ".join(f"${i}" for i in range(len(inputs) + 1))
        text = f"{name}.rn.{'f16' if self._fp16 else 'bf16'}x2 {arguments};"
        return words(text, *inputs, pure=pure)[0]
