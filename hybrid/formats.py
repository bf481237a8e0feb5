"""The quantized formats. Everything else reads their facts from this table."""

from dataclasses import dataclass
from typing import Any

import torch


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


@dataclass(frozen=True, eq=False)
class Format:
    """How a (rows, K) matrix is stored: value = element × scale (× global scale).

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

    @property
    def square(self) -> bool:
        """Whether the blocks are the same either way round, so that either dimension may be K."""
        return self.block_rows == self.block_k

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
)
NAMES = tuple(format.name for format in _PUBLIC)
# Only FlashInfer's masked GEMM has the last one.
FORMATS = {format.name: format for format in (*_PUBLIC, Format("mxfp4_16", E2M1, E8M0, 1, 16))}


def check_format(argument: str, name: Any) -> Format:
    if not isinstance(name, str) or name not in NAMES:
        known = ", ".join([repr(known) for known in NAMES])
        raise ValueError(f"{argument} is {name!r}; expected one of {known}")
    return FORMATS[name]


def check_blocks(argument: str, k: int, format: Format) -> None:
    """That `k` values make whole blocks."""
    if format.block_k is not None and k % format.block_k != 0:
        raise ValueError(
            f"{argument} has {k} values along the dimension that the blocks run along; expected a "
            f"multiple of {format.block_k}, the block size of {format.name!r}"
        )
