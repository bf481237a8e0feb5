"""An FP8 b, which Hopper scales in fp32 and rounds to bf16, as dequantizing it would."""

from typing import Any

from .. import dsl
from ..memory.columns import column_offset
from ..params import Params
from ..variant import FP8, Variant
from .base import ScaleRun
from .byte_scales import ByteScaled, ByteScaleReader
from .fp8_blocks import SCALE_K
from .mixed_input import Columns, MixedInput, ThreadColumns, permute, widen


class Fp8Weights(MixedInput):
    """With fp32 scales, which may change every 128 of K. A column's words are its scales."""

    def column_words(self, variant: Variant) -> int:
        return -(-variant.tile_k // SCALE_K)

    def copy_scales(self, variant: Variant, params: Params, run: ScaleRun) -> None:
        """A block past the end of K gets a scale of zero."""
        strides, k = params.strides.b_scales, run.tile.first_k + run.k_tile * variant.tile_k
        origin = params.addresses.b_scales + strides.group * run.tile.group
        origin = origin + strides.row * (k >> (SCALE_K.bit_length() - 1))
        for column, targets in self._columns_to_copy(variant, params, run):
            source = origin + column_offset(
                variant, params, "b_scales", column, params.b_scale_shift
            )
            for word, target in enumerate(targets):
                size = dsl.control_flow.where(k + word * SCALE_K < params.k, 4, 0)
                dsl.ptx.copy_async(target, source + strides.row * word, 4, size, run.in_tile)

    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> Any:
        return _Fp32Converter(self, variant, columns)


class Mxfp8Weights(ByteScaled):
    def converter(self, variant: Variant, params: Params, columns: ThreadColumns) -> Any:
        return _E8m0Converter(self, variant, params, columns)


class _Converter:
    accumulator_factor, has_slow_path = 1.0, False
    _variant: Variant
    _columns: ThreadColumns

    def _scale(self, scales: list[Any], k: int, pair: int) -> Any:
        """The fp32 scale of one of a column's pairs."""
        raise NotImplementedError

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        element = "e4m3" if self._variant.operands.b.dtype == FP8 else "e5m2"
        picked, columns = self._columns.quad_lane * 0x22 + 0x10, []
        for column, its_scales in zip(elements, scales, strict=True):
            pairs = []
            if self._columns.in_runs:
                halves = [widen(word, half, element) for word in column for half in (0, 1)]
            else:
                twos = zip(column[::2], column[1::2], strict=True)
                halves = [widen(permute(*two, picked), 0, element) for two in twos]
            for i, pair in enumerate(halves):
                scale = self._scale(its_scales, k, i)
                values = [value * scale for value in dsl.ptx.unpack([pair], "float16")]
                # Not pure, or it would be sunk past the WGMMA fence.
                text = "cvt.rn.bf16x2.f32 $0, $2, $1;"
                pairs += dsl.ptx.asm(text, *values, results=[dsl.cutlass.Int32])
            columns.append(pairs)
        return columns


class _Fp32Converter(_Converter):
    def __init__(self, format: Fp8Weights, variant: Variant, columns: ThreadColumns) -> None:
        self._format, self._variant, self._columns = format, variant, columns
        self.scale_words = format.column_words(variant)

    def begin(self, tile: Any) -> None:
        """Nothing depends on the tile."""

    def load_scales(self, address: Any, k: Any) -> Columns:
        return self._format.load_words(self._variant, self._columns, address)

    def _scale(self, scales: list[Any], k: int, pair: int) -> Any:
        return dsl.ptx.as_float(scales[k // SCALE_K])


class _E8m0Converter(ByteScaleReader, _Converter):
    def _scale(self, scales: list[Any], k: int, pair: int) -> Any:
        """Its two ends, 2⁻¹²⁷ and NaN, both have the first bit of the mantissa set."""
        word, byte = self._scale_of(k, pair)
        exponent = permute(scales[word], 0, 0x4440 + byte)
        end = dsl.control_flow.where((exponent + 1) & 0xFE == 0, 1 << 22, 0)
        return dsl.ptx.as_float(exponent << 23 | end)
