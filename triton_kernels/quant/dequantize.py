"""Dequantizes (rows, K) matrices, or only the matrices and rows that a grouped GEMM will read."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..dependent import let_next_start, wait_for_previous
from ..layout import Layout
from .codec import DEFAULT_ZERO_POINT, decode, decode_scales
from .tiles import Blocks, Tiling, locate

RUN = tl.constexpr(8)  # the vector width: consecutive values along K, which share one scale


class VectorStrides(NamedTuple):
    """The strides of the arguments that have one element per matrix."""

    global_scale: Any
    row_counts: Any
    group_sizes: Any
    group_offsets: Any


@triton.jit
def _element(vector: tl.tensor, stride: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(vector + index.to(tl.int64) * stride)


@triton.jit
def _block_of(index: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return index // SIZE if SIZE else tl.zeros_like(index)


@triton.jit
def _pointers(
    base: tl.tensor, layout: Layout, matrix: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """The addresses at rows and columns that broadcast against each other."""
    base += matrix.to(tl.int64) * layout.group_stride
    return base + rows.to(tl.int64) * layout.row_stride + cols.to(tl.int64) * layout.col_stride


@triton.jit
def dequantize_kernel(
    out: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    global_scale: tl.tensor,
    row_counts: tl.tensor,
    group_sizes: tl.tensor,
    group_offsets: tl.tensor,
    layout: Layout,
    data_layout: Layout,
    scale_layout: Layout,
    zero_layout: Layout,
    strides: VectorStrides,
    tiling: Tiling,
    blocks: Blocks,
    COLUMN_MAJOR: tl.constexpr,
) -> None:
    let_next_start()
    wait_for_previous()
    matrix, down, across = locate(tl.program_id(0), tiling)
    if group_sizes is not None:  # noqa: SIM102 - the outer test is made at compile time
        if _element(group_sizes, strides.group_sizes, matrix) <= 0:
            return
    if group_offsets is not None:
        start = _element(group_offsets, strides.group_offsets, matrix)
        if _element(group_offsets, strides.group_offsets, matrix + 1) <= start:
            return
    limit = layout.rows
    if row_counts is not None:
        count = _element(row_counts, strides.row_counts, matrix)
        if count <= down * tiling.rows:
            return
        limit = tl.minimum(count, limit).to(tl.int32)

    PER_BYTE: tl.constexpr = 2 if blocks.element == "e2m1" or blocks.element == "int4" else 1
    # Index the tile as (vectors in memory order, RUN), so that a thread loads only its own scales.
    ACROSS: tl.constexpr = tiling.k // RUN
    index = tl.arange(0, tiling.rows * ACROSS)[:, None]
    rows = down * tiling.rows + (index % tiling.rows if COLUMN_MAJOR else index // ACROSS)
    runs = across * ACROSS + (index // tiling.rows if COLUMN_MAJOR else index % ACROSS)
    live = rows < limit

    cols = runs * (RUN // PER_BYTE) + tl.arange(0, RUN // PER_BYTE)[None, :]
    raw = tl.load(
        _pointers(data, data_layout, matrix, rows, cols), live & (cols < data_layout.cols)
    )
    # Clamping the indices of the scales costs less than masking them.
    scale_rows = _block_of(tl.minimum(rows, limit - 1), blocks.rows)
    scale_cols = tl.minimum(_block_of(runs, blocks.k // RUN), scale_layout.cols - 1)
    factors = tl.load(_pointers(scales, scale_layout, matrix, scale_rows, scale_cols))

    values = decode(raw, blocks.element).to(tl.float32)
    if zeros is not None:
        values -= tl.load(_pointers(zeros, zero_layout, matrix, scale_rows, scale_cols))
    elif blocks.element == "int4":
        values -= DEFAULT_ZERO_POINT
    values *= decode_scales(factors, blocks.scale)
    if global_scale is not None:
        values *= _element(global_scale, strides.global_scale, matrix)
    cols = runs * RUN + tl.arange(0, RUN)[None, :]
    live &= cols < layout.cols
    tl.store(_pointers(out, layout, matrix, rows, cols), values.to(out.dtype.element_ty), live)
