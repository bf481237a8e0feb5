"""What shared code asks of the format of a and b, and of a quantized output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from ..params import Params
    from ..schedulers.queue import WorkTile
    from ..variant import Variant


class ScaleRun(NamedTuple):
    """One lane's share of a load of scales: see `memory.scale_copies`."""

    tile: "WorkTile"
    warp: Any  # among the copy warps
    rows: list[Any]  # lane i of the j-th holds this warp's row 32 j + i in a, or -1
    k_tile: Any  # the K tile whose scales this lane copies,
    line: Any  # for every `RUN_LINES`-th row or column from this one,
    address: Any  # to this scale stage,
    in_tile: Any  # if this holds


@dataclass(frozen=True)
class Format:
    """Unscaled operands. A quantized format overrides what differs."""

    b_packing: ClassVar[int] = 1  # how many of a's K one item of b spans
    head_start: ClassVar[int] = 0  # the K that TMA requests before it waits for the first stage

    def scale_words(self, variant: "Variant") -> int:
        """The 32-bit words of scales that the copy warps load for one K tile."""
        return 0

    def copy_scales(self, variant: "Variant", params: "Params", run: ScaleRun) -> None:
        """Issues one lane's cp.async copies of those words."""

    def load_epilogue_scales(self, variant: "Variant", params: "Params", part: Any) -> Any:
        """Loads any scales that the MMAs leave to Blackwell's epilogue.

        Returns None, or ``f(read, block, first, cols)`` that scales what `read` returns.
        """


UNSCALED = Format()


@dataclass(frozen=True)
class OutputFormat(ABC):
    """e4m3 elements, with a scale for each `block` columns of a row."""

    name: ClassVar[str]
    block: ClassVar[int]
    scale_bytes: ClassVar[int]

    @abstractmethod
    def scale(self, amax: Any) -> tuple[Any, Any]:
        """A block's stored scale, as a word, and its reciprocal. Inf or NaN gives a NaN scale."""
