"""The shared memory of one team of epilogue threads. Plain integers: no DSL import."""

from dataclasses import dataclass
from functools import cached_property

from ..panel import ALIGNMENT, Panel
from ..variant import Storage, Variant

TEAM_THREADS = 128


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Buffers:
    """A team works through its part of a tile in steps of `rows` × `cols` activations.

    A gated preactivation has two columns per activation, so its panels are twice as wide.
    """

    variant: Variant
    rows: int
    cols: int
    input_slots: int
    output_slots: int
    threads: int = TEAM_THREADS
    held: int = 0  # steps of each part that wait in registers: see `Backlog`
    spread: int = 1  # how many teams take turns along the rows

    @property
    def pitch(self) -> int:
        """The rows from one of a team's blocks to its next."""
        return self.rows * self.spread

    def _preact_panel(self, storage: Storage | None) -> Panel | None:
        width = self.cols * (2 if self.variant.activation.gated else 1)
        return storage and Panel(self.rows, width, storage, self.variant.gate_halves)

    @cached_property
    def c(self) -> Panel | None:
        return self._preact_panel(self.variant.c)

    @cached_property
    def out(self) -> Panel | None:
        return self._preact_panel(self.variant.out)

    @cached_property
    def second(self) -> Panel | None:
        """An output slot's other panel: postact, or the transpose of a symmetric result."""
        variant = self.variant
        if variant.symmetric and variant.out:
            return Panel(self.rows, self.cols, Storage(variant.out.dtype, row_major=False))
        return variant.postact and Panel(self.rows, self.cols, variant.postact)

    @cached_property
    def input_bytes(self) -> int:
        return _aligned(self.c.bytes) if self.c else 0

    @cached_property
    def second_offset(self) -> int:
        return _aligned(self.out.bytes) if self.out else 0

    @cached_property
    def output_bytes(self) -> int:
        return self.second_offset + (_aligned(self.second.bytes) if self.second else 0)

    @cached_property
    def bytes(self) -> int:
        """All slots: inputs first."""
        return self.input_slots * self.input_bytes + self.output_slots * self.output_bytes

    @cached_property
    def bias_bytes(self) -> int:
        return 4 * self.variant.tile_n if self.variant.bias else 0
