"""Quantizes (rows, K) matrices in one pass, after an amax pass if a scale spans several tiles."""

import triton
import triton.language as tl

from ..layout import Layout, Rows, store_tile, tile_pointers
from .codec import (
    INFINITY,
    decode_scales,
    encode_e2m1,
    encode_fp8,
    encode_int4,
    from_bits,
    to_bits,
    widen,
)
from .scaling import (
    divide,
    e8m0_scale,
    finite_or_nan,
    fp32_scale,
    is_finite,
    largest_magnitude,
    narrowed_scale,
)
from .tiles import Blocks, Tiling, locate

_SMALLEST_E4M3 = tl.constexpr(2.0**-9)


@triton.jit
def _load_runs(
    x: tl.tensor,
    layout: Layout,
    matrix: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    RUN: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """(rows, runs, RUN) values as fp32. `cols` are the columns of each run's first vector.

    A run is RUN consecutive values along K, read by vector loads of PIECE values. `tl.join` keeps
    a run in one thread's registers, so a block's amax needs few shuffles, and packing needs none.
    """
    if RUN == PIECE:
        live = (rows < layout.rows)[:, None] & (cols < layout.cols)[None, :]
        runs = widen(tl.load(tile_pointers(x, layout, matrix, rows, cols), live, other=0.0))
    else:
        first = _load_runs(x, layout, matrix, rows, cols, RUN // 2, PIECE)
        second = _load_runs(x, layout, matrix, rows, cols + RUN // 2, RUN // 2, PIECE)
        runs = tl.permute(tl.join(first, second), (0, 1, 3, 2))
    return tl.reshape(runs, (rows.shape[0], cols.shape[0] // PIECE, RUN))


@triton.jit
def _load(
    x: tl.tensor,
    row_counts: tl.tensor,
    layout: Layout,
    tiling: Tiling,
    program: tl.tensor,
    RUN: tl.constexpr,
    PIECE: tl.constexpr,
) -> tl.tensor:
    """A program's tile as fp32, with zeros outside the matrix and past its count of rows."""
    matrix, down, across = locate(program, tiling)
    rows = down * tiling.rows + tl.arange(0, tiling.rows)
    if row_counts is not None:
        rows = tl.where(rows < tl.load(row_counts + matrix), rows, layout.rows)
    index = tl.arange(0, tiling.k // RUN * PIECE)
    cols = across * tiling.k + index // PIECE * RUN + index % PIECE
    runs = _load_runs(x, layout, matrix, rows, cols, RUN, PIECE)
    return tl.reshape(runs, (tiling.rows, tiling.k))


@triton.jit
def _store(base: tl.tensor, layout: Layout, tiling: Tiling, tile: tl.tensor) -> None:
    """Stores this program's tile of data or scales. The tile's own shape gives its position."""
    matrix, down, across = locate(tl.program_id(0), tiling)
    rows = down * tile.shape[0] + tl.arange(0, tile.shape[0])
    cols = across * tile.shape[1] + tl.arange(0, tile.shape[1])
    store_tile(base, layout, Rows(matrix, rows, rows < layout.rows), cols, cols < layout.cols, tile)


@triton.jit
def peak_kernel(
    x: tl.tensor,
    row_counts: tl.tensor,
    peaks: tl.tensor,
    layout: Layout,
    tiling: Tiling,
    PER_ROW: tl.constexpr,
    ONLY_FINITE: tl.constexpr,
    RUN: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """The amax of each row or matrix, by an atomic max on the fp32 bits in zeroed `peaks`."""
    # Visit tiles in reverse, so that those which `quantize_kernel` reads first are still in L2.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    matrix, down, _ = locate(program, tiling)
    if row_counts is not None:  # noqa: SIM102 - the outer test is made at compile time
        if tl.load(row_counts + matrix) <= down * tiling.rows:
            return
    tile = _load(x, row_counts, layout, tiling, program, RUN, PIECE)
    if ONLY_FINITE:
        tile = tl.where(is_finite(tile), tile, 0.0)
    if PER_ROW:
        rows = down * tiling.rows + tl.arange(0, tiling.rows)[:, None]
        peaks += matrix.to(tl.int64) * layout.rows + rows
        tl.atomic_max(peaks, to_bits(largest_magnitude(tile, 1)), rows < layout.rows, "relaxed")
    else:
        amax = largest_magnitude(tl.reshape(tile, (tile.numel,), can_reorder=True), 0)
        tl.atomic_max(peaks + matrix + tl.arange(0, 1), to_bits(amax), sem="relaxed")


@triton.jit
def quantize_kernel(
    x: tl.tensor,
    row_counts: tl.tensor,
    peaks: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    layout: Layout,
    data_layout: Layout,
    scale_layout: Layout,
    tiling: Tiling,
    blocks: Blocks,
    ROUND_UP: tl.constexpr,
    RUN: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    """`peaks` is from `peak_kernel`, or None. For e2m1, `data_layout` counts 32-bit words."""
    matrix, down, across = locate(tl.program_id(0), tiling)
    WIDTH: tl.constexpr = blocks.k if blocks.k else tiling.k
    if row_counts is not None:  # noqa: SIM102
        if tl.load(row_counts + matrix) <= down * tiling.rows:
            return
    tile = _load(x, row_counts, layout, tiling, tl.program_id(0), RUN, PIECE)
    tile = tl.reshape(tile, (tiling.rows, tiling.k // WIDTH, WIDTH))

    if peaks is None or global_scale is not None:
        amax = largest_magnitude(tile, 2)
        if blocks.rows != 1:
            amax = largest_magnitude(amax, 0)
    elif blocks.rows == 1:
        rows = down * tiling.rows + tl.arange(0, tiling.rows)[:, None, None]
        peaks += matrix.to(tl.int64) * layout.rows + rows
        amax = from_bits(tl.load(peaks, rows < layout.rows, other=0))
    else:
        amax = from_bits(tl.load(peaks + matrix + tl.zeros((1, 1, 1), tl.int32)))

    if blocks.scale == "e8m0":
        raw, inverse = e8m0_scale(amax, blocks.largest_element, ROUND_UP)
        tile *= inverse
    elif blocks.scale != "e4m3":
        raw = narrowed_scale(fp32_scale(amax, blocks.largest_element), scales.dtype.element_ty)
        if blocks.scale == "power_of_two":
            raw = finite_or_nan(from_bits(to_bits(raw) + (2**23 - 1) & INFINITY), amax)
        tile = divide(tile, widen(raw))
    else:
        peak = from_bits(tl.load(peaks + matrix))
        outer = fp32_scale(peak, blocks.largest_element * blocks.largest_scale)
        tl.store(global_scale + matrix, outer, (down == 0) & (across == 0))
        ideal = tl.maximum(divide(amax, outer * blocks.largest_element), _SMALLEST_E4M3)
        raw = encode_fp8(finite_or_nan(ideal, amax), blocks.scale)
        tile = divide(tile, decode_scales(raw, blocks.scale) * outer)

    tile = tl.reshape(tile, (tiling.rows, tiling.k))
    if blocks.element == "e2m1":
        words = tl.reshape(encode_e2m1(tile), (tiling.rows, tiling.k // WIDTH, WIDTH // 8))
        words = tl.reshape(tl.where(is_finite(amax), words, 0), (tiling.rows, tiling.k // 8))
        _store(data.to(tl.pointer_type(tl.uint32)), data_layout, tiling, words)
    elif blocks.element == "int4":
        _store(data, data_layout, tiling, encode_int4(tile))
    else:
        _store(data, data_layout, tiling, encode_fp8(tile, blocks.element))
    _store(scales, scale_layout, tiling, tl.reshape(raw, (raw.shape[0], raw.shape[1])))
