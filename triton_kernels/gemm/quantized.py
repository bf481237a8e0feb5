"""One step of the mainloop on quantized operands. Their tiles and layouts have K last, even b's.

Scales reach the product in one of three ways. Narrow ones multiply the elements as these are
decoded, which is exact, or else go to a block-scaled MMA. fp32 ones would round the elements, so
they multiply each step's product as it joins the accumulator. "float" ones, such as int4's, may
change within a step, so they multiply the elements all the same.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..interpreter import INTERPRETED
from ..layout import Layout, Rows, store_tile, tile_pointers, vector_pointers
from ..quant.codec import DEFAULT_ZERO_POINT, decode, decode_scales, widen
from .e2m1 import decode_words, reorder
from .int4 import decode_int4_words
from .load import MainloopArgs, load_a, open_a, round_to_tf32


class Source(NamedTuple):
    """The addresses of a tile's elements and scales at K = 0, and which of its rows exist."""

    elements: Any
    scales: Any
    live: Any


@triton.jit
def _open_scales(
    scales: tl.tensor, layout: Layout, rows: Rows, C: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    scales += tl.cast(rows.group, tl.int64) * layout.group_stride
    scales += (rows.index // C.block_rows).to(tl.int64) * layout.row_stride
    if C.scale != "fp32":
        blocks = tl.arange(0, (V.tile_k + C.block_k - 1) // C.block_k).to(tl.int64)
        scales = scales[:, None] + blocks[None, :] * layout.col_stride
    return scales


@triton.jit
def open_quantized(
    data: tl.tensor,
    scales: tl.tensor,
    layout: Layout,
    scale_layout: Layout,
    rows: Rows,
    C: tl.constexpr,
    V: tl.constexpr,
) -> Source:
    if C.per_load == 8:
        data = data.to(tl.pointer_type(tl.int32))
    elif V.mma == "e4m3":  # a cast after the load would take the tile through registers
        data = data.to(tl.pointer_type(tl.float8e4nv))
    elements = tile_pointers(
        data, layout, rows.group, rows.index, tl.arange(0, V.tile_k // C.per_load)
    )
    return Source(elements, _open_scales(scales, scale_layout, rows, C, V), rows.live)


@triton.jit
def open_quantized_b(
    args: MainloopArgs, layouts: MainloopArgs, rows: Rows, units: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """b's `Source`, and its zero points' addresses. Each half of a pair has `units` rows."""
    B: tl.constexpr = V.b
    b = open_quantized(args.b, args.b_scales, layouts.b, layouts.b_scales, rows, B, V)
    zeros = 0
    if layouts.b_zeros is not None:
        zeros = _open_scales(args.b_zeros, layouts.b_zeros, rows, B, V)
    if args.b_up is not None:
        up_rows = Rows(rows.group, rows.index - units, rows.live)
        up = open_quantized(args.b_up, args.b_scales_up, layouts.b, layouts.b_scales, up_rows, B, V)
        is_gate = rows.index < units
        scales = tl.where(is_gate if B.scale == "fp32" else is_gate[:, None], b.scales, up.scales)
        b = Source(tl.where(is_gate[:, None], b.elements, up.elements), scales, rows.live)
        if layouts.b_zeros is not None:
            up_zeros = _open_scales(args.b_zeros_up, layouts.b_zeros, up_rows, B, V)
            zeros = tl.where(is_gate[:, None], zeros, up_zeros)
    return b, zeros


@triton.jit
def _load_from(pointers: tl.tensor, layout: Layout, first: tl.tensor, live: tl.tensor) -> tl.tensor:
    mask = live[:, None] & (first + tl.arange(0, pointers.shape[1]) < layout.cols)[None, :]
    return tl.load(pointers + tl.cast(first, tl.int64) * layout.col_stride, mask, other=0.0)


@triton.jit
def _first_block(k: tl.tensor, C: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return k // C.block_k if C.block_k > V.tile_k else k // V.tile_k * (V.tile_k // C.block_k)


@triton.jit
def _load(
    source: Source,
    layout: Layout,
    scale_layout: Layout,
    k: tl.tensor,
    C: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """The raw elements and scales of the step at `k`, with zeros outside the operand."""
    step = k // V.tile_k  # so that the compiler sees what the offsets are multiples of
    elements = _load_from(source.elements, layout, step * source.elements.shape[1], source.live)
    if C.scale == "fp32":
        offset = tl.cast(k // C.block_k, tl.int64) * scale_layout.col_stride
        scales = tl.load(source.scales + offset, source.live, other=0.0)
    else:
        scales = _load_from(source.scales, scale_layout, _first_block(k, C, V), source.live)
    return elements, scales


@triton.jit
def _as_operand(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if INTERPRETED or V.mma == "fp32":  # the interpreter has no bf16 dot
        values = round_to_tf32(widen(values), V)
    else:
        values = values.to(tl.bfloat16 if V.mma == "bf16" else tl.float16)
    return values


@triton.jit
def _decode(
    elements: tl.tensor, scales: tl.tensor, zeros: tl.tensor, C: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """A tile as the MMA takes it, times its scales unless those are fp32."""
    ELEMENT: tl.constexpr = C.element
    SCALE: tl.constexpr = C.scale
    if V.mma == "e4m3":
        values = elements
    elif C.per_load == 8 and ELEMENT == "int4":
        values = _as_operand(decode_int4_words(elements, scales, zeros, V.mma == "fp16"), V)
    elif C.per_load == 8:
        values = _as_operand(decode_words(elements, scales, SCALE), V)
    elif SCALE == "fp32":
        values = _as_operand(decode(elements, ELEMENT), V)
    else:
        BLOCKS: tl.constexpr = scales.shape[1]
        blocks = decode(elements, ELEMENT).reshape(scales.shape[0], BLOCKS, V.tile_k // BLOCKS)
        blocks = blocks.to(tl.float32)
        if ELEMENT == "int4":
            blocks -= zeros[:, :, None]
        blocks *= decode_scales(scales, SCALE)[:, :, None]
        values = _as_operand(blocks.reshape(scales.shape[0], V.tile_k), V)
    return values


@triton.jit
def _load_a(
    a: tl.tuple, args: MainloopArgs, layouts: MainloopArgs, k: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """a's tile as the MMA takes it, and its raw scales if it has any."""
    A: tl.constexpr = V.a
    if A is None:
        tile, scales = _as_operand(load_a(a, args, layouts, k, k, V), V), 1.0
    else:
        elements, scales = _load(a, layouts.a, layouts.a_scales, k, A, V)
        tile = _decode(elements, scales, 0, A, V)
    if V.reorders_a:
        tile = reorder(tile)
    return tile, scales


@triton.jit
def open_any_a(args: MainloopArgs, layouts: MainloopArgs, rows: Rows, V: tl.constexpr) -> tl.tuple:
    A: tl.constexpr = V.a
    if A is None:
        a = open_a(args, layouts, rows, V)
    else:
        a = open_quantized(args.a, args.a_scales, layouts.a, layouts.a_scales, rows, A, V)
    return a


@triton.jit
def prepare_kernel(
    args: MainloopArgs,
    out: tl.tensor,
    masked_m: tl.tensor,
    layouts: MainloopArgs,
    out_layout: Layout,
    masked_stride: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Writes a tile of a as the MMA takes it, so that the GEMM need not pass it by registers."""
    steps, tiles = out_layout.cols // V.tile_k, tl.cdiv(out_layout.rows, V.tile_m)
    k, tile = tl.program_id(0) % steps * V.tile_k, tl.program_id(0) // steps
    group, index = tile // tiles, tile % tiles * V.tile_m + tl.arange(0, V.tile_m)
    live = index < out_layout.rows
    if masked_m is not None:
        live &= index < tl.load(masked_m + group.to(tl.int64) * masked_stride)
    rows = Rows(group, index, live)
    values, _ = _load_a(open_any_a(args, layouts, rows, V), args, layouts, k, V)
    cols = k + tl.arange(0, V.tile_k)
    store_tile(out, out_layout, rows, cols, cols < out_layout.cols, values)


@triton.jit
def _block_scaled_dot(a: tl.tuple, b: tl.tuple, acc: tl.tensor, V: tl.constexpr) -> tl.tensor:
    ELEMENT: tl.constexpr = V.b.element
    a_scales, b_scales = a[1], b[1]
    if V.b.scale == "e4m3":
        a_scales = a_scales.to(tl.float8e4nv, bitcast=True)
        b_scales = b_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(a[0], a_scales, ELEMENT, b[0].T, b_scales, ELEMENT, acc)


@triton.jit
def quantized_step(
    acc: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    args: MainloopArgs,
    layouts: MainloopArgs,
    k: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """`acc`, which is (tile_n, tile_m) if the operands are swapped, plus the product at `k`."""
    A: tl.constexpr = V.a
    B: tl.constexpr = V.b
    b_raw = _load(b[0], layouts.b, layouts.b_scales, k, B, V)
    if V.mma == "scaled":
        acc = _block_scaled_dot(_load(a, layouts.a, layouts.a_scales, k, A, V), b_raw, acc, V)
    else:
        a_tile, a_scales = _load_a(a, args, layouts, k, V)
        if layouts.b_zeros is None:
            zeros = tl.full(b_raw[1].shape, DEFAULT_ZERO_POINT, tl.uint8)
        else:
            zeros = _load_from(b[1], layouts.b_zeros, _first_block(k, B, V), b[0].live)
        b_tile = _decode(b_raw[0], b_raw[1], zeros, B, V)
        left, right = (b_tile, a_tile) if V.swapped else (a_tile, b_tile)
        precision: tl.constexpr = "tf32" if V.tf32 else "ieee"
        if B.scale == "fp32":
            product = tl.dot(left, right.T, input_precision=precision)
            if A is not None and A.scale == "fp32":
                product *= a_scales[None, :] if V.swapped else a_scales[:, None]
            acc += product * (b_raw[1][:, None] if V.swapped else b_raw[1][None, :])
        else:
            acc = tl.dot(left, right.T, acc, input_precision=precision)
    return acc


@triton.jit
def apply_global_scales(
    acc: tl.tensor, args: MainloopArgs, layouts: MainloopArgs, group: tl.tensor, is_gate: tl.tensor
) -> tl.tensor:
    if layouts.a_global is not None:
        acc *= tl.load(vector_pointers(args.a_global, layouts.a_global, group, 0))
    if layouts.b_global is not None:
        scale = tl.load(vector_pointers(args.b_global, layouts.b_global, group, 0))
        if args.b_global_up is not None:
            up = tl.load(vector_pointers(args.b_global_up, layouts.b_global, group, 0))
            scale = tl.where(is_gate, scale, up)[None, :]
        acc *= scale
    return acc
