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
    base = team.bias + 4 * team.fragments.origin.col
    bias: dict[int, Any] = {}
    for i, (first, count) in enumerate(product_spans(buffers, col)):
        cols = sorted({c for _, c in team.fragments.cells(count)})
        run = 2 if 1 in cols else 1  # neighbouring columns, which one load serves
        for c in cols[::run]:
            words = ptx.load_shared(base + 4 * (first + c), 4 * run)
            bias.update(enumerate(ptx.unpack(words, "float32"), i * count + c))
    return bias
