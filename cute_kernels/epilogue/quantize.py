"""Quantizes a step's output to e4m3, by the same rules as `ops.quantize`."""

from collections import defaultdict
from functools import reduce
from typing import Any

from cutlass import Float32, cute

from .. import ptx
from ..arguments import Arguments
from ..trace import when, where
from ..variant import QUANTIZED_BLOCKS
from .fragment import Cell, Values
from .part import Part, Team, in_preact
from .vectors import larger_magnitude, over_lanes

_LARGEST = 448.0  # 1.75 × 2⁸
_SMALLEST_SCALE = 2.0**-126


def _fp32_scale(amax: Any) -> tuple[Any, Any]:
    """(the stored scale, its reciprocal). A block with Inf or NaN in it gets NaN."""
    scale = larger_magnitude(_SMALLEST_SCALE, amax * (1 / _LARGEST) + amax * 0.0)
    return ptx.as_word(scale), cute.arch.rcp_approx(scale)


def _e8m0_scale(amax: Any) -> tuple[Any, Any]:
    """The same for the smallest power of two at which nothing saturates."""
    bits = ptx.as_word(amax)
    exponent = ((bits + 0x1FFFFF) >> 23) - 8  # carries if the mantissa is over 1.75
    exponent = where(exponent < 0, 0, exponent)
    return where(bits >= 0x7F800000, 255, exponent), ptx.as_float((254 - exponent) << 23)


def quantize(
    team: Team, arguments: Arguments, part: Part, block: int, col: int, values: Values
) -> Values:
    """Stores the scales of a step's blocks, and returns its values divided by them."""
    buffers, variant, geometry = part.buffers, part.buffers.variant, arguments.geometry
    assert variant.quantize_to
    width, steps = QUANTIZED_BLOCKS[variant.quantize_to], geometry.out_scales
    choose, size = (_e8m0_scale, 1) if variant.quantize_to == "mxfp8" else (_fp32_scale, 4)
    preact = variant.epilogue == "dact"
    halves = preact and variant.gate_halves
    place = part.place(block, col)
    place = in_preact(buffers, place) if preact and not halves else place
    cols = geometry.n >> 1 if variant.gated_product else geometry.n
    if preact and variant.gate_interleave:
        cols = cols * 2

    blocks: dict[Cell, Values] = defaultdict(dict)
    for (r, c), value in values.items():
        blocks[r, c // width * width][r, c] = value
    scaled, lanes = {}, team.fragments.row_lanes
    for (r, c), members in blocks.items():
        amax = reduce(larger_magnitude, members.values(), Float32(0.0))
        scale, reciprocal = choose(over_lanes(larger_magnitude, amax, lanes))
        scaled.update({cell: value * reciprocal for cell, value in members.items()})

        half, c = divmod(c, buffers.cols) if halves else (0, c)
        row, first = place.row + team.fragments.origin.row + r, place.col + c
        index = (first + half * cols) >> (width.bit_length() - 1)
        offset = steps.group * place.group + steps.line * row + steps.block * index
        with when((row < place.end) & (first < cols) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(arguments.at.out_scales + offset, scale, size)
        cute.arch.sync_warp()
    return scaled
