"""Everything that a kernel is compiled for. Sizes, strides and the schedule are not among it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


class Activation(Protocol):
    """An activation's definition, which the caller owns. Its repr must identify it."""

    @property
    def function(self) -> Callable[..., Any]: ...

    @property
    def gated(self) -> bool: ...

    def bound(self, maths: Mapping[str, Any]) -> Callable[..., Any]: ...


class Storage(NamedTuple):
    """How a matrix lies in memory."""

    dtype: str
    row_major: bool


@dataclass(frozen=True)
class Variant:
    """One kernel. A tensor's field is None where the kernel lacks it; vectors give a dtype."""

    tile_m: int
    tile_n: int
    tile_k: int
    cluster_m: int
    cluster_n: int
    pingpong: bool
    a: Storage
    b: Storage
    out: Storage | None
    activation: Activation
    epilogue: Literal["linear", "act", "dact"] = "linear"
    grouping: Literal["batch", "cu_seqlens_m", "cu_seqlens_k", "masked_m"] = "batch"
    gate_interleave: int | None = None
    symmetric: bool = False
    split_k: bool = False  # out holds one partial product per slice of K and group
    c: Storage | None = None
    postact: Storage | None = None
    bias: str | None = None
    row_scale: str | None = None
    a_idx: str | None = None
    scaled: bool = False  # without it, alpha and beta are 1
    amax: bool = False
    signals: bool = False

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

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
