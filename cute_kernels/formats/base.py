"""What shared code asks of the format of a and b, and of a quantized output."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

if TYPE_CHECKING:
    from ..params import Params
    from ..schedulers.queue import WorkTile
    from ..variant import Variant

Columns = list[list[Any]]  # Int32 words, for each of a thread's columns of b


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
    b_prefetches_next_line: ClassVar[bool] = True  # see `TmaCopy`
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


class Converter(Protocol):
    """One thread's conversion of its columns of b. A chunk is a part of a K tile, from `k` on."""

    scale_words: int  # the registers that hold one column's scales for a K tile
    accumulator_factor: float  # what the converted values are too small by
    has_slow_path: bool  # whether some scales need `finish` after `convert`

    def begin(self, tile: "WorkTile") -> None: ...

    def load_scales(self, address: Any) -> Columns: ...

    def needs_slow_path(self, address: Any) -> Any:
        """Nonzero in some lane of every warp, if any of the consumer's scales needs `finish`."""

    def convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        """Each column's scaled pairs of 16-bit values in a chunk: two for each WGMMA."""

    def finish(self, pairs: Columns, scales: Columns, k: int) -> Columns: ...


class ThreadColumns(NamedTuple):
    """Where a mixed-input consumer's columns lie in b's tile."""

    first: Any  # this thread's own are at these `offsets` from `first`
    offsets: list[int]
    watched: Any  # `len(offsets)` columns from here, over a warp's lanes, cover the consumer's
    quad_lane: Any  # its place among the four threads that share its columns


class MixedInput(Format, ABC):
    """A quantized b under a 16-bit a. Hopper's consumers convert b in registers."""

    b_prefetches_next_line = False
    # Conversion is slower than DRAM, so it should start early. The first stage and its scales
    # land before more loads compete with them.
    head_start = 256

    @abstractmethod
    def converter(
        self, variant: "Variant", params: "Params", columns: ThreadColumns
    ) -> Converter: ...


@dataclass(frozen=True)
class OutputFormat(ABC):
    """e4m3 elements, with a scale for each `block` columns of a row."""

    name: ClassVar[str]
    block: ClassVar[int]
    scale_bytes: ClassVar[int]

    @abstractmethod
    def scale(self, amax: Any) -> tuple[Any, Any]:
        """A block's stored scale, as a word, and its reciprocal. Inf or NaN gives a NaN scale."""
