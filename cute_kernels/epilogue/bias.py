"""The bias: loaded before the mainloop, shared through shared memory, and read by subtile."""

from typing import Any

from ..dsl import ptx
from ..dsl.control_flow import when
from ..memory.columns import column_offset, product_column
from ..params import Params
from ..schedulers.queue import WorkTile
from .buffers import EpilogueBuffers
from .part import EpilogueWarps, product_spans
from .vectors import load_item


def fetch(
    buffers: EpilogueBuffers, warps: EpilogueWarps, params: Params, tile: WorkTile
) -> list[Any]:
    """Loads the bias of accumulator columns thread, thread + threads, and so on."""
    variant = buffers.variant
    if not variant.operands.bias:
        return []
    strides, values = params.strides.bias, []
    for first in range(0, variant.tile_n, buffers.threads):
        column, exists = product_column(variant, params.n, tile.n, warps.thread + first)
        address = params.addresses.bias + strides.group * tile.group
        address = address + column_offset(variant, params, "bias", column)
        values.append(load_item(address, variant.operands.bias.dtype, exists))
    return values


def share(buffers: EpilogueBuffers, warps: EpilogueWarps, values: list[Any]) -> None:
    # The buffer is free: the previous tile's last barrier came after its last read of it.
    for i, value in enumerate(values):
        column = warps.thread + i * buffers.threads
        with when(column < buffers.variant.tile_n):
            ptx.store_shared(warps.bias + 4 * column, [ptx.as_word(value)], 4)
    warps.pipeline.sync()


def read(buffers: EpilogueBuffers, warps: EpilogueWarps, col: int) -> dict[int, Any]:
    """The bias of each of this thread's columns in a subtile."""
    base = warps.bias + 4 * warps.fragments.origin.col
    bias: dict[int, Any] = {}
    for i, (first, count) in enumerate(product_spans(buffers, col)):
        cols = sorted({c for _, c in warps.fragments.cells(count)})
        run = 2 if 1 in cols else 1  # neighbouring columns, which one load serves
        for c in cols[::run]:
            words = ptx.load_shared(base + 4 * (first + c), 4 * run)
            bias.update(enumerate(ptx.unpack(words, "float32"), i * count + c))
    return bias
