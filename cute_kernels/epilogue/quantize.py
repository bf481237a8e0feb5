"""Quantizes a subtile's output to e4m3, by the same rules as `ops.quantize`."""

from collections import defaultdict
from functools import reduce
from typing import Any

from cutlass import Float32, cute

from ..dsl import ptx
from ..dsl.control_flow import when, where
from ..params import Params
from ..variant import QUANTIZED_BLOCKS
from .fragment import Cell, Values
from .part import EpilogueWarps, TilePart, in_preact
from .vectors import max_abs, reduce_lanes

_LARGEST = 448.0  # 1.75 × 2⁸
_SMALLEST_SCALE = 2.0**-126


def _fp32_scale(amax: Any) -> tuple[Any, Any]:
    """(the stored scale, its reciprocal). A block with Inf or NaN in it gets NaN."""
    scale = max_abs(_SMALLEST_SCALE, amax * (1 / _LARGEST) + amax * 0.0)
    return ptx.as_word(scale), cute.arch.rcp_approx(scale)


def _e8m0_scale(amax: Any) -> tuple[Any, Any]:
    """The same for the smallest power of two at which nothing saturates."""
    bits = ptx.as_word(amax)
    exponent = ((bits + 0x1FFFFF) >> 23) - 8  # carries if the mantissa is over 1.75
    exponent = where(exponent < 0, 0, exponent)
    return where(bits >= 0x7F800000, 255, exponent), ptx.as_float((254 - exponent) << 23)


def quantize(
    warps: EpilogueWarps, params: Params, part: TilePart, block: int, col: int, values: Values
) -> Values:
    """Stores the scales of a subtile's blocks, and returns its values divided by them."""
    buffers, variant = part.buffers, part.buffers.variant
    assert variant.quantize_to
    width, strides = QUANTIZED_BLOCKS[variant.quantize_to], params.strides.out_scales
    choose, size = (_e8m0_scale, 1) if variant.quantize_to == "mxfp8" else (_fp32_scale, 4)
    preact = variant.epilogue == "dact"
    halves = preact and variant.gate_halves
    coord = part.coord(block, col)
    coord = in_preact(buffers, coord) if preact and not halves else coord
    cols = params.n >> 1 if variant.gated_product else params.n
    if preact and variant.gate_interleave:
        cols = cols * 2

    blocks: dict[Cell, Values] = defaultdict(dict)
    for (r, c), value in values.items():
        blocks[r, c // width * width][r, c] = value
    scaled, lanes = {}, warps.fragments.row_lanes
    for (r, c), members in blocks.items():
        amax = reduce(max_abs, members.values(), Float32(0.0))
        scale, reciprocal = choose(reduce_lanes(max_abs, amax, lanes))
        scaled.update({cell: value * reciprocal for cell, value in members.items()})

        half, c = divmod(c, buffers.cols) if halves else (0, c)
        row, first = coord.row + warps.fragments.origin.row + r, coord.col + c
        index = (first + half * cols) >> (width.bit_length() - 1)
        offset = strides.group * coord.group + strides.row * row + strides.col * index
        with when((row < coord.end) & (first < cols) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(params.addresses.out_scales + offset, scale, size)
        cute.arch.sync_warp()
    return scaled
