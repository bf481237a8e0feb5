"""Copies matrices between any two layouts."""

import triton
import triton.language as tl

from .dependent import wait_for_previous
from .layout import Layout, tile_pointers


@triton.jit
def copy_kernel(
    out: tl.tensor,
    x: tl.tensor,
    out_layout: Layout,
    x_layout: Layout,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    wait_for_previous()
    down, across = tl.cdiv(x_layout.rows, ROWS), tl.cdiv(x_layout.cols, COLS)
    block = tl.program_id(0) // across
    rows = (block % down).to(x_layout.rows.dtype) * ROWS + tl.arange(0, ROWS)
    cols = (tl.program_id(0) % across).to(x_layout.cols.dtype) * COLS + tl.arange(0, COLS)
    live = (rows < x_layout.rows)[:, None] & (cols < x_layout.cols)[None, :]
    tile = tl.load(tile_pointers(x, x_layout, block // down, rows, cols), live)
    tl.store(tile_pointers(out, out_layout, block // down, rows, cols), tile, live)
