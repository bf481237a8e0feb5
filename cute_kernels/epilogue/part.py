"""The warps that run an epilogue, and their part of a tile.

A part is a few blocks of rows, and a block is a row of subtiles. "Columns" count activations unless
they are named otherwise: a gated preactivation has two for each.
"""

from dataclasses import dataclass
from typing import Any

from ..memory.tma import Coord
from ..schedulers.queue import WorkTile
from .buffers import EpilogueBuffers
from .fragment import Fragments
from .pipeline import EpiloguePipeline


@dataclass(frozen=True)
class EpilogueWarps:
    """The warps that run one `Epilogue` in step: a warpgroup, or a single warp."""

    thread: Any
    blocks: int  # blocks of rows in its part
    per_tile: int  # how many such sets share a tile
    bias: Any  # its shared-memory buffer
    fragments: Fragments
    pipeline: EpiloguePipeline


@dataclass(frozen=True)
class TilePart:
    """The rows of a tile that one `EpilogueWarps` owns, and the values prefetched for them."""

    buffers: EpilogueBuffers
    tile: WorkTile
    row: Any  # its first row, within the group
    rows: Any  # the group's rows from `row` on; at most 0 if the part lies outside the output
    has_columns: Any
    alpha: Any  # None stands for 1, here and for the other factors
    up_alpha: Any  # takes its place in the up half
    beta: Any
    row_scales: dict[int, Any]  # by offset from the thread's first row
    bias: list[Any]

    def has_rows(self, block: int) -> Any:
        return self.rows > block * self.buffers.row_step

    def coord(self, block: int, col: int) -> Coord:
        """A subtile's coordinates in postact."""
        tile, variant = self.tile, self.buffers.variant
        return Coord(
            tile.first_row + self.row + block * self.buffers.row_step,
            tile.n * variant.tile_cols + col,
            tile.slot if variant.split_k else tile.group,
            tile.first_row + tile.rows,
        )


def in_preact(buffers: EpilogueBuffers, coord: Coord) -> Coord:
    """The coordinates in c and out of the subtile that is at `coord` in postact."""
    return coord._replace(col=coord.col * 2) if buffers.variant.activation.gated else coord


def product_spans(buffers: EpilogueBuffers, col: int) -> list[tuple[int, int]]:
    """The (first, count) accumulator columns that make up a subtile, in shared-memory order."""
    variant, cols = buffers.variant, buffers.cols
    if not variant.gated_product:
        return [(col, cols)]
    return (
        [(col, cols), (col + variant.tile_cols, cols)]
        if variant.gate_halves
        else [(2 * col, 2 * cols)]
    )
