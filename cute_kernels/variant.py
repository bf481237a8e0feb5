"""A kernel's compile-time parameters. Sizes, strides and the schedule are run-time arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from .formats.base import UNSCALED, Format, OutputFormat
from .operands import Operands, Storage

FP8 = "float8_e4m3fn"
FP8_E5M2 = "float8_e5m2"
FP4_PAIR = "float4_e2m1fn_x2"  # a kernel counts K in these bytes
ITEM_BYTES = {FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}
ITEM_BYTES |= {FP8_E5M2: 1, FP4_PAIR: 1, "uint8": 1}


class Activation(Protocol):
    """An activation's definition, which the caller owns. Its repr must identify it."""

    @property
    def function(self) -> Callable[..., Any]: ...

    @property
    def gated(self) -> bool: ...

    def bound(self, maths: Mapping[str, Any]) -> Callable[..., Any]: ...


@dataclass(frozen=True)
class Variant:
    """One kernel."""

    operands: Operands  # of `Storage`
    activation: Activation
    tile_m: int = 0
    tile_n: int = 0
    tile_k: int = 0
    cluster_m: int = 1
    cluster_n: int = 1
    pingpong: bool = False
    sm100: bool = False  # whether it is for Blackwell's kernel
    launch_control: bool = False  # clusters take over the tiles of those that have not started
    mma_ctas: int = 1  # neighbours along M that make one MMA, each holding a share of b's columns
    epilogue: Literal["linear", "act", "dact"] = "linear"
    grouping: Literal["batch", "cu_seqlens_m", "cu_seqlens_k", "masked_m"] = "batch"
    gate_interleave: int | None = None
    symmetric: bool = False
    split_k: bool = False  # out holds one partial product per slice of K and group
    stream_k: bool = False  # the last wave's tiles are split along K, and summed in the kernel
    long_sum: bool = False  # K is summed in two levels, if the tile leaves registers for that
    adds_to_out: bool = False  # TMA adds the result to what out holds
    format: Format = UNSCALED  # of a and b
    quantize_to: OutputFormat | None = None  # of postact, or of out in "dact"

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster_rows(self) -> int:
        """The height of a cluster's tile."""
        return self.tile_m * self.cluster_m

    @property
    def scaled(self) -> bool:
        """Whether the kernel applies alpha and beta. Without them, both are 1."""
        return self.operands.alpha is not None

    def with_alpha_beta(self) -> "Variant":
        scalar = Storage("float32")
        return replace(self, operands=self.operands._replace(alpha=scalar, beta=scalar))

    def in_place(self) -> "Variant | None":
        """The kernel for unscaled calls in which c is out, if that need not load c."""
        x = self.operands
        if self.epilogue != "linear" or self.symmetric or x.bias or x.c != x.out:
            return None
        fp32 = x.out.dtype == "float32"  # a narrower result would be rounded twice
        return replace(self, operands=x._replace(c=None), adds_to_out=True) if fp32 else None

    @property
    def k_major_groups(self) -> bool:
        """Whether groups divide a contiguous K, so that whole K tiles are loaded."""
        return self.grouping == "cu_seqlens_k" and self.operands.a.row_major

    @property
    def ragged_rows(self) -> bool:
        """Whether the device alone knows how many rows a group has."""
        return self.grouping in ("cu_seqlens_m", "masked_m")

    @property
    def gate_halves(self) -> bool:
        """Whether gate and up are the two halves of the preactivation's columns."""
        return self.activation.gated and self.gate_interleave is None

    @property
    def gated_product(self) -> bool:
        """Whether the columns of ``a @ b`` are themselves gates and ups."""
        return self.activation.gated and self.epilogue == "act"

    @property
    def tile_cols(self) -> int:
        """A tile's width in activations."""
        return self.tile_n // 2 if self.gated_product else self.tile_n

    @property
    def copy_warps(self) -> int:
        """How many there are, if any. Blackwell's tensor cores drain a stage twice as fast."""
        return 4 if self.sm100 else 2

    @property
    def uses_copy_warps(self) -> bool:
        """Whether some loads go by cp.async: a gathered a, or scales."""
        return bool(self.operands.a_idx or self.format.scale_words(self))
