"""A kernel's compile-time parameters. Sizes, strides and the schedule are run-time arguments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal, NamedTuple, Protocol

from .operands import Operands, Storage

FP8 = "float8_e4m3fn"
FP8_E5M2 = "float8_e5m2"
FP4_PAIR = "float4_e2m1fn_x2"  # a kernel counts K in these bytes
ITEM_BYTES = {FP8: 1, "bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}
ITEM_BYTES |= {FP8_E5M2: 1, FP4_PAIR: 1}
SCALE_K = 128  # FP8 operands change their fp32 scales at most this often along K
QUANTIZED_BLOCKS = {"fp8_1x128": 128, "mxfp8": 32}  # what the epilogue can quantize to


class Activation(Protocol):
    """An activation's definition, which the caller owns. Its repr must identify it."""

    @property
    def function(self) -> Callable[..., Any]: ...

    @property
    def gated(self) -> bool: ...

    def bound(self, maths: Mapping[str, Any]) -> Callable[..., Any]: ...


class BlockScales(NamedTuple):
    """The one-byte scales of both operands, which Blackwell's tensor cores apply themselves."""

    encoding: str  # "e8m0" or "e4m3"
    values: int  # how many share a scale


class MixedInput(NamedTuple):
    """The one-byte scales of an FP4 b, which Hopper's consumers convert to bf16 in registers."""

    encoding: str  # "e8m0" or "e4m3"
    values: int  # how many share a scale
    skewed: bool  # whether a column's scales may start off a 4-byte boundary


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
    mma_ctas: int = 1  # neighbours along M that make one MMA, each holding a share of b's columns
    epilogue: Literal["linear", "act", "dact"] = "linear"
    grouping: Literal["batch", "cu_seqlens_m", "cu_seqlens_k", "masked_m"] = "batch"
    gate_interleave: int | None = None
    symmetric: bool = False
    split_k: bool = False  # out holds one partial product per slice of K and group
    # With FP8 operands: b has a scale per 128 columns, per column, or per column for all of K.
    b_scales: Literal["block", "column", "fixed"] | None = None
    block_scales: BlockScales | None = None
    mixed_input: MixedInput | None = None
    line_scales: bool = False  # Blackwell's FP8: an fp32 scale per row of a and per column of b
    quantize_to: str | None = None  # of postact, or of out in "dact"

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
    def cols_per_scale(self) -> int:
        """How many of a tile's columns are sure to share a scale of b."""
        unbroken = self.tile_cols if self.gate_halves else self.tile_n
        return gcd(64, unbroken) if self.b_scales == "block" else 1

    @property
    def uses_copy_warps(self) -> bool:
        """Whether some loads go by cp.async: a gathered a, or scales."""
        return bool(self.operands.a_idx or self.b_scales or self.mixed_input)

    @property
    def scale_words(self) -> int:
        """The aligned words that hold one column's scales in one stage of an FP4 b."""
        assert self.mixed_input
        return self.tile_k // self.mixed_input.values // 4 + self.mixed_input.skewed

    @property
    def epilogue_view(self) -> "Variant":
        """As the epilogue sees it. A mixed-input consumer takes half of the columns."""
        return replace(self, tile_n=self.tile_n // 2) if self.mixed_input else self
