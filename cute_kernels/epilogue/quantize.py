"""Quantizes a subtile's output to e4m3, by the same rules as `ops.quantize`."""

from collections import defaultdict
from functools import reduce
from typing import Any

from cutlass import Float32, cute

from ..dsl import ptx
from ..dsl.control_flow import when, where
from ..params import Params
from .fragment import Cell, Values
from .part import EpilogueWarps, TilePart, in_preact
from .vectors import reduce_lanes

_SPAN = 16  # the output's width is a multiple of this, since TMA stores whole 16-byte pieces


def _amax(block: Values, cols_left: Any) -> Any:
    """Of this thread's cells of a block, in the columns that exist.

    Past the edge, the accumulator can hold the products of other columns of b.
    """
    spans: dict[int, list[Any]] = defaultdict(list)
    for (_, col), value in block.items():
        spans[col // _SPAN * _SPAN].append(value)
    start, amax = min(spans), Float32(0.0)
    for col in sorted(spans):
        wider = reduce(ptx.max_abs, spans[col], amax)
        amax = wider if col == start else where(col - start < cols_left, wider, amax, Float32)
    return amax


def quantize(
    warps: EpilogueWarps,
    params: Params,
    part: TilePart,
    block: int,
    col: int,
    subtiles: list[Values],
) -> None:
    """Stores the scales of the blocks in neighbouring subtiles, and divides the values by them."""
    buffers, variant = part.buffers, part.buffers.variant
    format = variant.quantize_to
    assert format
    width, strides = format.block, params.strides.out_scales
    preact = variant.epilogue == "dact"
    halves = preact and variant.gate_halves
    coord = part.coord(block, col)
    coord = in_preact(buffers, coord) if preact and not halves else coord
    cols = params.n >> 1 if variant.gated_product else params.n
    if preact and variant.gate_interleave:
        cols = cols * 2

    blocks: dict[Cell, Values] = defaultdict(dict)
    values = {
        (r, c + i * buffers.cols): value
        for i, subtile in enumerate(subtiles)
        for (r, c), value in subtile.items()
    }
    for (r, c), value in values.items():
        blocks[r, c // width * width][r, c] = value
    scaled, lanes = {}, warps.fragments.row_lanes
    for (r, c), members in blocks.items():
        half, c = divmod(c, buffers.cols) if halves else (0, c)
        row, first = coord.row + warps.fragments.origin.row + r, coord.col + c
        amax = _amax(members, cols - first)
        scale, reciprocal = format.scale(reduce_lanes(ptx.max_abs, amax, lanes))
        scaled.update({cell: value * reciprocal for cell, value in members.items()})

        index = (first + half * cols) >> (width.bit_length() - 1)
        offset = strides.group * coord.group + strides.row * row + strides.col * index
        with when((row < coord.end) & (first < cols) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(params.addresses.out_scales + offset, scale, format.scale_bytes)
        cute.arch.sync_warp()
    for i, subtile in enumerate(subtiles):
        subtile.update({(r, c): scaled[r, c + i * buffers.cols] for r, c in subtile})
