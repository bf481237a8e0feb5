"""The mirrored store of a symmetric result."""

from typing import Any

from cutlass import Float32

from ..dsl.control_flow import when, where
from ..memory.tma import Coord, TmaCopy
from .buffers import EpilogueBuffers
from .fragment import Values
from .part import EpilogueWarps


def emit_mirrored(
    buffers: EpilogueBuffers,
    warps: EpilogueWarps,
    copy: TmaCopy,
    descriptor: Any,
    coord: Coord,
    values: Values,
) -> None:
    """Subtiles are square. One below the diagonal is stored twice, and one above it never."""
    fragments, mirror, second = warps.fragments, buffers.second, buffers.second_offset
    assert mirror and mirror.rows == mirror.cols

    def write(base: Any) -> None:
        fragments.pack(copy.layout, values).write(base)
        fragments.pack(mirror, values).write(base + second)
        with when(coord.row == coord.col):
            warps.pipeline.sync()  # the mirror is complete
            # Read as a row-major subtile, the column-major one holds the transpose.
            transposed = fragments.read(copy.layout, base + second)
            below = fragments.origin.row - fragments.origin.col
            lower = {
                (r, c): where(below >= c - r, value, transposed[r, c], Float32)
                for (r, c), value in values.items()
            }
            fragments.pack(copy.layout, lower).write(base)

    def store(base: Any) -> None:
        with when(coord.row >= coord.col):
            copy.store(descriptor, coord, base)
        with when(coord.row > coord.col):
            copy.store(descriptor, coord._replace(row=coord.col, col=coord.row), base + second)

    warps.pipeline.emit(write, store)
