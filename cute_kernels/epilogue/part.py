"""Who runs an epilogue, and on what.

A team's part of a tile is a few blocks of rows, and a block is a few steps of columns. "Columns"
count activations unless they are named otherwise: a gated preactivation has two for each.
"""

from dataclasses import dataclass
from typing import Any

from ..schedulers.queue import Tile
from ..tma import Place
from .buffers import Buffers
from .fragment import Fragments
from .staging import Staging


@dataclass(frozen=True)
class Team:
    """The threads that run one `Epilogue`."""

    thread: Any
    blocks: int  # blocks of rows in its part
    per_tile: int  # how many teams share a tile
    bias: Any  # its shared-memory buffer
    fragments: Fragments
    staging: Staging


@dataclass(frozen=True)
class Part:
    """A team's share of a tile, and the values fetched for it while the MMAs run."""

    buffers: Buffers
    tile: Tile
    row: Any  # its first row, within the group
    rows: Any  # the group's rows from `row` on; at most 0 if the part lies outside the output
    has_columns: Any
    alpha: Any  # None stands for 1, here and for the other factors
    beta: Any
    row_scales: dict[int, Any]  # by offset from the thread's first row
    bias: list[Any]

    def has_rows(self, block: int) -> Any:
        return self.rows > block * self.buffers.pitch

    def place(self, block: int, col: int) -> Place:
        """Where a step lies in postact."""
        tile, variant = self.tile, self.buffers.variant
        return Place(
            tile.first_row + self.row + block * self.buffers.pitch,
            tile.n * variant.tile_cols + col,
            tile.slot if variant.split_k else tile.group,
            tile.first_row + tile.rows,
        )


def in_preact(buffers: Buffers, place: Place) -> Place:
    """Where the step at `place` lies in c and out."""
    return place._replace(col=place.col * 2) if buffers.variant.activation.gated else place


def product_spans(buffers: Buffers, col: int) -> list[tuple[int, int]]:
    """The (first, count) accumulator columns that make up a step, in its panel's order."""
    variant, cols = buffers.variant, buffers.cols
    if not variant.gated_product:
        return [(col, cols)]
    return (
        [(col, cols), (col + variant.tile_cols, cols)]
        if variant.gate_halves
        else [(2 * col, 2 * cols)]
    )
