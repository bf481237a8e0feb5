"""The compile-time choices of a GEMM kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """What the presence, dtypes and layouts of the tensors do not already say."""

    tile_m: int
    tile_n: int
    tile_k: int
    subtile_n: int  # the epilogue takes this many accumulator columns at a time
    ragged_m: bool  # each group has its own range of rows
    ragged_k: bool  # each group has its own range of K
    symmetric: bool
    backward: bool
    gated: bool
    interleave: int | None
    tf32: bool = False
    multiplies: bool = True  # or else it reads split-K partials
    finishes: bool = True  # or else it writes split-K partials

    @property
    def paired(self) -> bool:
        """Whether the accumulator holds both the gate and the up columns of its units."""
        return self.gated and not self.backward

    @property
    def tile_units(self) -> int:
        """The columns of the activation's result that one tile makes."""
        return self.tile_n // 2 if self.paired else self.tile_n

    @property
    def square(self) -> int:
        """The side of the smallest square of whole tiles."""
        return max(self.tile_m, self.tile_n)
