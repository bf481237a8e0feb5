"""The quantized formats. Everything else reads their facts from this table."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .operands import FLOATS


@dataclass(frozen=True, eq=False)
class Encoding:
    """A type of number that elements or scales are stored in.

    Attributes:
        native: PyTorch's dtype for it.
        stored: the dtype that checkpoints use, and so `ops.quantize` too.
        raw: the dtype that kernels see. Not every GPU has types for the narrow floats.
        largest: its largest finite value.
        per_byte: how many share one tensor element, the first in the low bits.
    """

    name: str
    native: torch.dtype
    stored: torch.dtype
    raw: torch.dtype
    largest: float
    per_byte: int = 1


E4M3 = Encoding("e4m3", torch.float8_e4m3fn, torch.float8_e4m3fn, torch.uint8, 448.0)
E5M2 = Encoding("e5m2", torch.float8_e5m2, torch.float8_e5m2, torch.uint8, 57344.0)
E2M1 = Encoding("e2m1", torch.float4_e2m1fn_x2, torch.uint8, torch.uint8, 6.0, per_byte=2)
E8M0 = Encoding("e8m0", torch.float8_e8m0fnu, torch.uint8, torch.uint8, 2.0**127)
FP32 = Encoding("fp32", torch.float32, torch.float32, torch.float32, torch.finfo(torch.float32).max)
INT4 = Encoding("int4", torch.uint8, torch.uint8, torch.uint8, 7.0, per_byte=2)
POWER_OF_TWO = replace(FP32, name="power_of_two")  # only the quantizers tell it from FP32
# int4's scales, which kernels read as they are and multiply into the elements.
_FLOATS = {t: Encoding("float", t, t, t, torch.finfo(t).max) for t in FLOATS}
INT4_GROUPS = (32, 64, 128)  # or else a whole row
DEFAULT_ZERO_POINT = 8


@dataclass(frozen=True, eq=False)
class Format:
    """How a (rows, K) matrix is stored: value = (element - zero point) × scale (× global scale).

    Attributes:
        block_rows, block_k: the values that share a scale. None stands for the whole extent.
        two_level: whether each matrix may also have an fp32 global scale.
    """

    name: str
    element: Encoding
    scale: Encoding
    block_rows: int | None
    block_k: int | None
    two_level: bool = False

    def __reduce__(self) -> Any:
        """Formats are compared by identity, so a copy is the table's own."""
        return _lookup, (next(key for key, format in FORMATS.items() if format is self),)

    @property
    def square(self) -> bool:
        """Whether the blocks are the same either way round, so that either dimension may be K."""
        return self.block_rows == self.block_k

    @property
    def spans_rows(self) -> bool:
        """Whether a scale depends on more than one row, so that padding could reach it."""
        return self.block_rows != 1 or self.two_level

    @property
    def partial_blocks(self) -> bool:
        """Whether the last block may be partial."""
        return self.scale is FP32

    @property
    def fits_fp16(self) -> bool:
        """Whether an element times its block's scale lies within fp16's range."""
        return self.scale is E4M3 or self.scale.raw is torch.float16

    def parts(self, shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shapes and raw dtypes of the elements, scales and any global scale, K last."""
        *batch, rows, k = shape
        parts = [
            ((*batch, rows, k // self.element.per_byte), self.element.raw),
            ((*batch, *self.scale_shape(rows, k)), self.scale.raw),
        ]
        return [*parts, (tuple(batch), torch.float32)] if self.two_level else parts

    def scale_shape(self, rows: int, k: int) -> tuple[int, int]:
        return _blocks(rows, self.block_rows), _blocks(k, self.block_k)


def _blocks(extent: int, block: int | None) -> int:
    return 1 if block is None else (extent + block - 1) // block


_PUBLIC = (
    Format("fp8_tensor", E4M3, FP32, None, None),
    Format("fp8_row", E4M3, FP32, 1, None),
    Format("fp8_1x128", E4M3, FP32, 1, 128),
    Format("fp8_128x128", E4M3, FP32, 128, 128),
    Format("mxfp8", E4M3, E8M0, 1, 32),
    Format("mxfp8_e5m2", E5M2, E8M0, 1, 32),
    Format("mxfp4", E2M1, E8M0, 1, 32),
    Format("nvfp4", E2M1, E4M3, 1, 16, two_level=True),
    Format("int4", INT4, _FLOATS[torch.bfloat16], 1, None),  # see `format_of`
)
NAMES = tuple(format.name for format in _PUBLIC)
# Only FlashInfer's masked GEMM has the last one.
FORMATS = {format.name: format for format in (*_PUBLIC, Format("mxfp4_16", E2M1, E8M0, 1, 16))}
TOKEN_BLOCK = 128  # in the operands of a weight gradient, each group starts on a multiple of this


def int4_key(group: int | None, scale_dtype: torch.dtype) -> str:
    return f"int4/{group}/{scale_dtype}"


def power_of_two_key(name: str) -> str:
    return f"{name}/power_of_two"


# Variants that share a public name.
FORMATS |= {
    int4_key(group, dtype): Format("int4", INT4, scale, 1, group)
    for group in (*INT4_GROUPS, None)
    for dtype, scale in _FLOATS.items()
} | {power_of_two_key(f.name): replace(f, scale=POWER_OF_TWO) for f in _PUBLIC if f.scale is FP32}


def _lookup(key: str) -> Format:
    return FORMATS[key]


def format_of(name: str, k: int, scales: torch.Tensor, k_dim: int = -1) -> Format:
    """An operand's format. int4's group and type of scale are those of its `scales`."""
    if name != "int4":
        return FORMATS[name]
    groups = scales.shape[k_dim]
    return FORMATS[int4_key(int(k // groups) if groups > 1 else None, scales.dtype)]


def swizzled_shape(scales: tuple[int, ...], groups: int = 1) -> tuple[int, ...]:
    """In M32x4: atoms of 128 rows by 4 columns, of which each group starts a new row."""
    *batch, rows, cols = scales
    return *batch, (rows + 127) // 128 + groups - 1, (cols + 3) // 4, 32, 4, 4


def check_format(argument: str, name: Any) -> Format:
    """Only a tensor's own `format` may be int4, which nothing is quantized to on the fly."""
    names = NAMES if argument == "format" else NAMES[:-1]
    if not isinstance(name, str) or name not in names:
        known = ", ".join([repr(known) for known in names])
        raise ValueError(f"{argument} is {name!r}; expected one of {known}")
    return FORMATS[name]


def check_blocks(argument: str, k: int, format: Format) -> None:
    """That `k` values make whole blocks, if the format needs that."""
    block = format.block_k or format.element.per_byte
    if not format.partial_blocks and k % block != 0:
        raise ValueError(
            f"{argument} has {k} values along the dimension that the blocks run along; expected a "
            f"multiple of {block}, the block size of {format.name!r}"
        )
