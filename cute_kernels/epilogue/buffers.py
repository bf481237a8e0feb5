"""The shared memory of one set of epilogue warps. Plain integers: no DSL import."""

from dataclasses import dataclass
from functools import cached_property

from ..memory.layout import ALIGNMENT, SmemLayout
from ..operands import Storage
from ..variant import Variant

WARPGROUP_THREADS = 128


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class EpilogueBuffers:
    """Stages for loading c and storing the outputs, in subtiles of `rows` × `cols` activations.

    A gated preactivation has two columns per activation, so its subtiles are twice as wide.
    """

    variant: Variant
    rows: int
    cols: int
    load_stages: int
    store_stages: int
    threads: int = WARPGROUP_THREADS
    deferred: int = 0  # subtiles of each tile that wait in registers: see `DeferredStore`
    row_split: int = 1  # how many sets of warps interleave their blocks of rows

    @property
    def row_step(self) -> int:
        """The rows from one of these warps' blocks to their next."""
        return self.rows * self.row_split

    def _preact_layout(self, storage: Storage | None) -> SmemLayout | None:
        width = self.cols * (2 if self.variant.activation.gated else 1)
        return storage and SmemLayout(self.rows, width, storage, self.variant.gate_halves)

    @cached_property
    def c(self) -> SmemLayout | None:
        return self._preact_layout(self.variant.operands.c)

    @cached_property
    def out(self) -> SmemLayout | None:
        return self._preact_layout(self.variant.operands.out)

    @cached_property
    def second(self) -> SmemLayout | None:
        """A store stage's second buffer: postact, or the transpose of a symmetric result."""
        out, postact = self.variant.operands.out, self.variant.operands.postact
        storage = Storage(out.dtype, row_major=False) if self.variant.symmetric else postact
        return storage and SmemLayout(self.rows, self.cols, storage)

    @cached_property
    def load_bytes(self) -> int:
        return _aligned(self.c.bytes) if self.c else 0

    @cached_property
    def second_offset(self) -> int:
        return _aligned(self.out.bytes) if self.out else 0

    @cached_property
    def store_bytes(self) -> int:
        return self.second_offset + (_aligned(self.second.bytes) if self.second else 0)

    @cached_property
    def bytes(self) -> int:
        """Of all stages. The load stages come first."""
        return self.load_stages * self.load_bytes + self.store_stages * self.store_bytes

    @cached_property
    def bias_bytes(self) -> int:
        return 4 * self.variant.tile_n if self.variant.operands.bias else 0
