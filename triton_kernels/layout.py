"""How kernels address strided tensors. Offsets are always 64-bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launch import VECTOR_BYTES, multiple


class Layout(NamedTuple):
    """One matrix per group. A unit stride is a compile-time constant."""

    rows: Any
    cols: Any
    group_stride: Any
    row_stride: Any
    col_stride: Any


class Strides(NamedTuple):
    """One vector per group."""

    group_stride: Any
    stride: Any


def matrix_layout(
    rows: int, cols: int, group_stride: int, row_stride: int, col_stride: int, itemsize: int
) -> Layout:
    """A `Layout` that tells the compiler what it needs for 16-byte accesses, and no more.

    The marks are all or nothing, so that odd sizes share one kernel variant.
    """
    width = VECTOR_BYTES // itemsize

    def marked(*steps: int) -> tuple[int, ...]:
        return steps if any(s % width for s in steps) else tuple(multiple(s, width) for s in steps)

    if col_stride == 1:
        cols, group_stride, row_stride = marked(cols, group_stride, row_stride)
        return Layout(rows, cols, group_stride, row_stride, tl.constexpr(1))
    if row_stride == 1:
        rows, group_stride, col_stride = marked(rows, group_stride, col_stride)
        return Layout(rows, cols, group_stride, tl.constexpr(1), col_stride)
    return Layout(rows, cols, group_stride, row_stride, col_stride)


@triton.jit
def tile_pointers(
    base: tl.tensor, layout: Layout, group: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """The addresses of `rows` by `cols` in one group's matrix."""
    base += tl.cast(group, tl.int64) * layout.group_stride
    base += rows.to(tl.int64)[:, None] * layout.row_stride
    return base + cols.to(tl.int64)[None, :] * layout.col_stride


@triton.jit
def vector_pointers(
    base: tl.tensor, strides: Strides, group: tl.tensor, index: tl.tensor
) -> tl.tensor:
    """The addresses of `index` in one group's vector."""
    base += tl.cast(group, tl.int64) * strides.group_stride
    return base + tl.cast(index, tl.int64) * strides.stride


class Rows(NamedTuple):
    """Some rows of one group's matrix, and which of them exist."""

    group: Any
    index: Any
    live: Any


@triton.jit
def load_tile(
    base: tl.tensor, layout: Layout, rows: Rows, cols: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """A tile as fp32, with zeros where a row or a column is not live."""
    pointers = tile_pointers(base, layout, rows.group, rows.index, cols)
    return tl.load(pointers, rows.live[:, None] & live[None, :], other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    base: tl.tensor, layout: Layout, rows: Rows, cols: tl.tensor, live: tl.tensor, tile: tl.tensor
) -> None:
    pointers = tile_pointers(base, layout, rows.group, rows.index, cols)
    tl.store(pointers, tile.to(base.dtype.element_ty), rows.live[:, None] & live[None, :])
