"""The compile-time choices of a GEMM kernel."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OperandFormat:
    """How a quantized operand is stored. Encodings are named as in `quant.codec`."""

    element: str
    scale: str
    block_rows: int
    block_k: int
    per_load: int  # elements in one item of its layout: a byte, or 8 in a 32-bit word


@dataclass(frozen=True)
class Variant:
    """What the presence, dtypes and layouts of the tensors do not already say."""

    tile_m: int
    tile_n: int
    tile_k: int
    subtile_n: int = 0  # the epilogue takes this many accumulator columns at a time
    ragged_m: bool = False  # each group has its own range of rows
    ragged_k: bool = False  # each group has its own range of K
    symmetric: bool = False
    backward: bool = False
    gated: bool = False
    interleave: int | None = None
    tf32: bool = False
    long_sum: bool = False  # chunks of K are multiplied apart, and a second accumulator sums them
    multiplies: bool = True  # or else it reads split-K partials
    finishes: bool = True  # or else it writes split-K partials
    a: OperandFormat | None = None
    b: OperandFormat | None = None
    # These three apply where a and b are loaded by TMA.
    a_column_major: bool = False
    b_column_major: bool = False
    streams: bool = False  # one pipeline runs through all of a program's tiles
    # The rest apply where b is quantized.
    mma: str | None = None  # "bf16", "fp16", "fp32", "e4m3", or "scaled" for a block-scaled one
    swapped: bool = False  # the mainloop computes the transpose, with b as the left operand
    prepared: bool = False  # a launch before this one has converted and reordered a

    @property
    def reorders_a(self) -> bool:
        """Whether a has yet to be put in the order of K that converting b by words gives."""
        a_words, b_words = (bool(x and x.per_load == 8) for x in (self.a, self.b))
        return b_words and not (a_words or self.prepared)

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
