"""The mirrored store of a symmetric result."""

from typing import Any

from cutlass import Float32

from ..tma import Place, Route
from ..trace import when, where
from .buffers import Buffers
from .fragment import Values
from .part import Team


def emit_mirrored(
    buffers: Buffers, team: Team, route: Route, descriptor: Any, place: Place, values: Values
) -> None:
    """Steps are square. One below the diagonal is stored twice, and one above it never."""
    fragments, mirror, second = team.fragments, buffers.second, buffers.second_offset
    assert mirror and mirror.rows == mirror.cols

    def write(base: Any) -> None:
        fragments.pack(route.panel, values).write(base)
        fragments.pack(mirror, values).write(base + second)
        with when(place.row == place.col):
            team.staging.sync()  # the mirror is complete
            # Read as a row-major panel, the column-major one holds the transpose.
            transposed = fragments.read(route.panel, base + second)
            below = fragments.origin.row - fragments.origin.col
            lower = {
                (r, c): where(below >= c - r, value, transposed[r, c], Float32)
                for (r, c), value in values.items()
            }
            fragments.pack(route.panel, lower).write(base)

    def store(base: Any) -> None:
        with when(place.row >= place.col):
            route.store(descriptor, place, base)
        with when(place.row > place.col):
            route.store(descriptor, place._replace(row=place.col, col=place.row), base + second)

    team.staging.emit(write, store)
