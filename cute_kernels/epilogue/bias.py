"""The bias: fetched before the mainloop, shared through shared memory, and read step by step."""

from typing import Any

from .. import ptx
from ..arguments import Arguments
from ..columns import product_column
from ..schedulers.queue import Tile
from ..trace import when
from .buffers import Buffers
from .part import Team, product_spans
from .vectors import load_item


def fetch(buffers: Buffers, team: Team, arguments: Arguments, tile: Tile) -> list[Any]:
    """The bias of accumulator columns thread, thread + the team's size, ..."""
    variant = buffers.variant
    if not variant.bias:
        return []
    steps, values = arguments.geometry.bias, []
    for first in range(0, variant.tile_n, buffers.threads):
        column, exists = product_column(variant, arguments.geometry.n, tile.n, team.thread + first)
        address = arguments.at.bias + steps.group * tile.group + steps.item * column
        values.append(load_item(address, variant.bias, exists))
    return values


def share(buffers: Buffers, team: Team, values: list[Any]) -> None:
    # The barrier of the previous part's last step came after its last read of the buffer.
    for i, value in enumerate(values):
        column = team.thread + i * buffers.threads
        with when(column < buffers.variant.tile_n):
            ptx.store_shared(team.bias + 4 * column, [ptx.as_word(value)], 4)
    team.staging.sync()


def read(buffers: Buffers, team: Team, col: int) -> dict[int, Any]:
    """The bias of each of this thread's columns in a step."""
    base, bias = team.bias + 4 * team.fragments.origin.col, {}
    for i, (first, count) in enumerate(product_spans(buffers, col)):
        for c in sorted({c & ~1 for _, c in team.fragments.cells(count)}):
            pair = ptx.unpack(ptx.load_shared(base + 4 * (first + c), 8), "float32")
            bias[i * count + c], bias[i * count + c + 1] = pair
    return bias
