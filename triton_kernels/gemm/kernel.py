"""The GEMM kernel: each program loops over tiles, computes each one and finishes it.

Split-K launches it twice. The first variant only multiplies, and stores each slice's product in
`partials`, which is fp32 (splits, groups, m, n). The second sums those in order and finishes them.

A matrix that comes with a descriptor moves by TMA, and any other through pointers.
"""

import triton
import triton.language as tl

from ..dependent import let_next_start, wait_for_previous
from ..descriptor import load_box
from ..layout import Layout, Rows, load_tile, store_tile, vector_pointers
from .epilogue import EpilogueArgs, epilogue
from .load import MainloopArgs, load_a, load_b, open_b, rows_of_a
from .quantized import apply_global_scales, open_any_a, open_quantized_b, quantized_step
from .tiles import Tiling, WorkTile, accumulator_columns, count_tiles, locate, signal_if_last

_PARTIALS_IN_FLIGHT = tl.constexpr(8192)  # elements, which is 64 registers in each of 128 threads
_CHUNK_K = tl.constexpr(512)


@triton.jit
def _zeros(ROWS: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    return tl.zeros((ROWS, COLS), tl.float32)


@triton.jit
def _mainloop(
    mainloop_args: MainloopArgs,
    layouts: MainloopArgs,
    rows: Rows,
    columns: tl.tuple,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    B: tl.constexpr = V.b
    a = open_any_a(mainloop_args, layouts, rows_of_a(mainloop_args, layouts, rows, V), V)
    cols, units = Rows(rows.group, columns[0], columns[1]), columns[2]
    if B is None:
        b = open_b(mainloop_args, layouts, cols, units, V)
    else:
        b = open_quantized_b(mainloop_args, layouts, cols, units, V)

    acc = _zeros(V.tile_n, V.tile_m) if V.swapped else _zeros(V.tile_m, V.tile_n)
    for k in range(k_begin, k_end, V.tile_k):
        if B is None:
            a_tile = load_a(a, mainloop_args, layouts, k, k_end, V)
            b_tile = load_b(b, layouts.b, k, k_end, V)
            acc = tl.dot(a_tile, b_tile, acc, input_precision="tf32" if V.tf32 else "ieee")
        else:
            acc = quantized_step(acc, a, b, mainloop_args, layouts, k, V)
    acc = acc.T if V.swapped else acc
    return apply_global_scales(acc, mainloop_args, layouts, rows.group, cols.index < units)


@triton.jit
def _tma_mainloop(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    tile: WorkTile,
    k_begin: tl.tensor,
    k_end: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """A step that passes `k_end` also passes the operands' end, and reads zeros there."""
    acc = _zeros(V.tile_m, V.tile_n)
    for k in range(k_begin, k_end, V.tile_k):
        a_tile = load_box(a, tile.group, tile.row, k, V.a_column_major)
        b_tile = load_box(b, tile.group, k, tile.tile_n * V.tile_n, V.b_column_major)
        acc = tl.dot(a_tile, b_tile, acc)
    return acc


@triton.jit
def _slice_of_k(tile: WorkTile, split: tl.tensor, splits: tl.tensor, V: tl.constexpr) -> tl.tuple:
    slice_k = tl.cdiv(tl.cdiv(tile.k_end - tile.k_begin, V.tile_k), splits) * V.tile_k
    begin = tile.k_begin + split * slice_k
    return begin, tl.minimum(begin + slice_k, tile.k_end)


@triton.jit
def _sum_partials(
    partials: tl.tensor,
    layout: Layout,
    split_stride: tl.tensor,
    splits: tl.tensor,
    rows: Rows,
    columns: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """Adds the slices in order. Several are loaded at once, so that their latencies overlap."""
    AT_ONCE: tl.constexpr = max(_PARTIALS_IN_FLIGHT // (V.tile_m * V.tile_n), 1)
    acc = _zeros(V.tile_m, V.tile_n)
    for first in range(0, splits, AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            partial = partials + tl.cast(first + i, tl.int64) * split_stride
            present = Rows(rows.group, rows.index, rows.live & (first + i < splits))
            acc += load_tile(partial, layout, present, columns[0], columns[1])
    return acc


@triton.jit
def gemm_kernel(
    mainloop_args: MainloopArgs,
    epilogue_args: EpilogueArgs,
    table: tl.tensor,
    partials: tl.tensor,
    a_descriptor: tl.tensor_descriptor,
    b_descriptor: tl.tensor_descriptor,
    out_descriptor: tl.tensor_descriptor,
    mainloop_layouts: MainloopArgs,
    epilogue_layouts: EpilogueArgs,
    partial_layout: Layout,
    split_stride: tl.tensor,
    tiling: Tiling,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    if not (V.multiplies and V.finishes):
        let_next_start()
        if V.finishes:
            wait_for_previous()  # which writes the partials
    if V.streams:
        tl.assume(tiling.k > 0)  # or the loop is compiled a second time, for tiles with no steps
    tiles = count_tiles(table, tiling, V)
    work = tiles if V.finishes else tiles * tiling.splits
    # Whatever is hoisted out of this loop takes registers from the mainloop.
    for item in tl.range(
        tl.program_id(0), work, tl.num_programs(0), disable_licm=True, flatten=V.streams
    ):
        tile = locate(item if V.finishes else item % tiles, table, tiling, V)
        row = tile.row + tl.arange(0, V.tile_m)
        rows = Rows(tile.group, row, row < tile.row_end)
        cols, live = accumulator_columns(tile, tiling, V)
        columns = (cols, live, tiling.units)
        k_begin, k_end = tile.k_begin, tile.k_end
        if not V.finishes:
            split = item // tiles
            k_begin, k_end = _slice_of_k(tile, split, tiling.splits, V)

        if not V.multiplies:
            acc = _sum_partials(
                partials, partial_layout, split_stride, tiling.splits, rows, columns, V
            )
        elif V.long_sum:
            acc = _zeros(V.tile_m, V.tile_n)
            for begin in range(k_begin, k_end, _CHUNK_K):
                end = tl.minimum(begin + _CHUNK_K, k_end)
                acc += _mainloop(mainloop_args, mainloop_layouts, rows, columns, begin, end, V)
        elif a_descriptor is not None:
            acc = _tma_mainloop(a_descriptor, b_descriptor, tile, k_begin, k_end, V)
        else:
            acc = _mainloop(mainloop_args, mainloop_layouts, rows, columns, k_begin, k_end, V)

        if not V.finishes:
            partial = partials + split.to(tl.int64) * split_stride
            store_tile(partial, partial_layout, rows, cols, live, acc)
        else:
            epilogue(
                acc,
                epilogue_args,
                epilogue_layouts,
                out_descriptor,
                tile,
                rows,
                tiling,
                V,
                ACTIVATION,
            )
            if epilogue_layouts.signals is not None:
                signal = vector_pointers(
                    epilogue_args.signals, epilogue_layouts.signals, tile.group, 0
                )
                signal_if_last(signal, table, tile, tiling)
