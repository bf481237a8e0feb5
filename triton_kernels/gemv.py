"""One projection of a layer on very few tokens, as matrix-vector products that need no routing.

A layer is two launches. In the first, each (token, choice) pair is a row of the result. The second
`combines`: a row is a token, whose choices are laid end to end as one long K.

A program computes a few columns of one row. Its threads lie along K, and in each step a thread
takes one chunk: up to 16 bytes of each of the program's weight rows, with one scale for each. The
products are fp32 FMAs, since tensor cores would need taller tiles than can fill the GPU.
The rows are a tuple of tensors: as a dimension, Triton would spread them over the threads.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .dependent import let_next_start, wait_for_previous
from .gates import preact_column, split_alternate
from .gemm.variant import OperandFormat
from .layout import Layout, Strides, vector_pointers
from .quant.codec import (
    CODE_SCALE,
    DEFAULT_ZERO_POINT,
    SPREAD_SCALE,
    decode,
    decode_scales,
    encode_fp8,
    from_bits,
    spread_codes,
    spread_nibbles,
    to_bits,
    widen,
)
from .quant.scaling import divide, e8m0_scale, fp32_scale, largest_magnitude

TILE_N = tl.constexpr(8)  # weight rows for each program
MAX_CHOICES = tl.constexpr(32)  # a thread for each, in the smallest program
_VECTOR = tl.constexpr(8)  # values of x in one load
_LARGEST_E4M3 = tl.constexpr(448.0)


@dataclass(frozen=True)
class Variant:
    """What the presence and dtypes of the tensors do not already say."""

    threads: int
    chunk: int  # values
    combines: bool
    gated: bool
    interleave: int | None
    w: OperandFormat | None
    x_scale: str | None  # the encoding of x's scales, if it is rounded to e4m3
    x_block: int | None  # the values of x that share a scale, or None for a row
    pair: bool  # whether the ups are tensors of their own

    @property
    def tile_units(self) -> int:
        """The columns of the result that one program makes."""
        return TILE_N.value // (2 if self.gated else 1)

    @property
    def element(self) -> str | None:
        return self.w.element if self.w else None

    @property
    def per_item(self) -> int:
        """The values in one element of the weight's tensor."""
        return self.w.per_load if self.w else 1


class Args(NamedTuple):
    """The tensors, or else their layouts, in the order that `MainloopArgs` explains."""

    x: Any
    w: Any
    scales: Any
    extra: Any  # a global scale, or int4's zero points
    bias: Any
    ids: Any
    weights: Any  # the router's
    expert_map: Any


class Work(NamedTuple):
    """What one program multiplies."""

    token: Any
    choices: Any
    chunks: Any  # for each choice, in whole blocks of x
    experts: Any
    expert: Any  # if there is one choice


class Chunks(NamedTuple):
    """Where each thread is. `choice` counts from the program's first."""

    choice: Any
    k: Any
    expert: Any
    live: Any


@triton.jit
def _local(expert: tl.tensor, args: Args, layouts: Args) -> tl.tensor:
    """An id's index in the weights."""
    expert = expert.to(tl.int64)
    if layouts.expert_map is not None:
        known = (expert >= 0) & (expert < layouts.expert_map.cols)
        entry = args.expert_map + expert * layouts.expert_map.col_stride
        expert = tl.load(entry, known, other=-1).to(tl.int64)
    return expert


@triton.jit
def _locate(
    choice: tl.tensor, k: tl.tensor, args: Args, layouts: Args, work: Work, V: tl.constexpr
) -> Chunks:
    live, expert = (choice < work.choices) & (k < layouts.x.cols), work.expert
    if V.combines and layouts.ids is not None:
        ids = vector_pointers(args.ids, layouts.ids, work.token, choice)
        expert = _local(tl.load(ids, choice < work.choices, other=-1), args, layouts)
        live &= (expert >= 0) & (expert < work.experts)
    return Chunks(choice, k, expert, live)


@triton.jit
def _weight_rows(first_unit: tl.tensor, units: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """Each of the tile's rows, as the first of its kind (gate or up) and the distance from that."""
    INTERLEAVE: tl.constexpr = V.interleave
    rows: tl.tuple = ()
    for i in tl.static_range(TILE_N):
        if V.gated and INTERLEAVE != 1:
            rows += (
                (preact_column(first_unit, 0 if V.pair else i % 2, units, INTERLEAVE), i // 2),
            )
        else:
            rows += ((first_unit * (2 if V.gated else 1), i),)
    return rows


@triton.jit
def _at(base: tl.tensor, layout: Layout, at: Chunks, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    base += at.expert * layout.group_stride + col.to(tl.int64) * layout.col_stride
    return base + tl.cast(row, tl.int64) * layout.row_stride


@triton.jit
def _load_entry(
    base: tl.tensor, strides: Strides, group: tl.tensor, index: tl.tensor, at: Chunks
) -> tl.tensor:
    pointers = vector_pointers(base, strides, group, index).broadcast_to(at.live.shape)
    return tl.load(pointers, at.live, other=0.0).to(tl.float32)


@triton.jit
def _router_weights(args: Args, layouts: Args, work: Work, at: Chunks) -> tl.tensor:
    weights = 1.0
    if layouts.weights is not None:
        weights = _load_entry(args.weights, layouts.weights, work.token, at.choice, at)
    return weights


@triton.jit
def _load_weights(
    args: Args, layouts: Args, at: Chunks, row: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """One row's raw (threads, items) elements, their raw scales, global scale and zero points."""
    ITEMS: tl.constexpr = V.chunk // V.per_item
    starts = _at(args.w, layouts.w, at, row[0], at.k // V.chunk * ITEMS)
    starts += tl.cast(row[1], tl.int64) * layouts.w.row_stride
    pointers = starts[:, None] + tl.arange(0, ITEMS)[None, :]
    elements = tl.load(pointers, at.live[:, None], other=0.0, cache_modifier=".cg")
    scales, global_scale, zeros = 1.0, 1.0, DEFAULT_ZERO_POINT
    if layouts.scales is not None:
        # Rows of one kind lie in one block, and the compiler merges their loads.
        block = row[0] + row[1] if V.w.block_rows == 1 else row[0] // V.w.block_rows
        pointers = _at(args.scales, layouts.scales, at, block, at.k // V.w.block_k)
        scales = tl.load(pointers, at.live, other=0.0)
    if V.element == "int4" and layouts.extra is not None:
        pointers = _at(args.extra, layouts.extra, at, block, at.k // V.w.block_k)
        zeros = tl.load(pointers, at.live, other=0)
    elif layouts.extra is not None:  # the compiler merges these loads too
        global_scale = _load_entry(args.extra, layouts.extra, at.expert, 0, at)
    return elements, scales, global_scale, zeros


@triton.jit
def _load_rows(
    args: Args, up_args: Args, layouts: Args, at: Chunks, rows: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(TILE_N):
        if V.pair and i % 2 == 1:
            loaded += (_load_weights(up_args, layouts, at, rows[i], V),)
        else:
            loaded += (_load_weights(args, layouts, at, rows[i], V),)
    return loaded


@triton.jit
def _load_chunks(starts: tl.tensor, live: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """(threads, CHUNK) values as fp32. `tl.join` keeps a chunk's vectors in one thread."""
    if CHUNK == _VECTOR:
        pointers = starts[:, None] + tl.arange(0, CHUNK)[None, :]
        values = widen(tl.load(pointers, live[:, None], other=0.0))
    else:
        first = _load_chunks(starts, live, CHUNK // 2)
        second = _load_chunks(starts + CHUNK // 2, live, CHUNK // 2)
        values = tl.join(first, second).permute(0, 2, 1).reshape(starts.shape[0], CHUNK)
    return values


@triton.jit
def _load_x(args: Args, layouts: Args, work: Work, at: Chunks, V: tl.constexpr) -> tl.tensor:
    starts = args.x + (work.token * work.choices + at.choice).to(tl.int64) * layouts.x.row_stride
    return _load_chunks(starts + at.k, at.live, V.chunk)


@triton.jit
def _row_amax(args: Args, layouts: Args, work: Work, V: tl.constexpr) -> tl.tensor:
    """The largest magnitude in each choice's row of x."""
    thread, choices = tl.arange(0, V.threads), tl.arange(0, MAX_CHOICES)
    amax = tl.zeros(choices.shape, tl.int32)
    for choice in range(work.choices):
        bits = tl.zeros_like(thread)[:, None]  # as which NaN orders above Inf
        for first in range(0, work.chunks, V.threads):
            at = _locate(choice, (first + thread) * V.chunk, args, layouts, work, V)
            x = _load_x(args, layouts, work, at, V)
            bits = tl.maximum(bits, to_bits(largest_magnitude(x, 1)))
        amax = tl.where(choices == choice, tl.max(bits), amax)
    return from_bits(amax)


@triton.jit
def _quantize(x: tl.tensor, row_amax: tl.tensor, at: Chunks, V: tl.constexpr) -> tl.tuple:
    """The e4m3 values that `quantize_kernel` would give, as fp32, and each chunk's scale."""
    THREADS: tl.constexpr = x.shape[0]
    if V.x_block is None:
        choice = tl.minimum(at.choice, MAX_CHOICES - 1).broadcast_to(THREADS)
        amax = tl.gather(row_amax, choice, 0)
    else:
        CHUNKS: tl.constexpr = V.x_block // V.chunk
        amax = largest_magnitude(x, 1).reshape(THREADS // CHUNKS, CHUNKS)
        amax = largest_magnitude(amax, 1).broadcast_to(amax.shape).reshape(THREADS)
    if V.x_scale == "e8m0":
        raw, inverse = e8m0_scale(amax, _LARGEST_E4M3, True)
        x, scale = x * inverse[:, None], decode_scales(raw, "e8m0")
    else:
        scale = fp32_scale(amax, _LARGEST_E4M3)
        x = divide(x, scale[:, None])
    return decode(encode_fp8(x, "e4m3"), "e4m3").to(tl.float32), scale


@triton.jit
def _dot(w: tl.tuple, x: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each thread's chunk of one weight row, times its chunk of x."""
    W: tl.constexpr = V.w
    ELEMENT: tl.constexpr = V.element
    values, scales, _, zeros = w
    if W is not None:
        SCALE: tl.constexpr = W.scale
        scales = decode_scales(scales, SCALE)
    if ELEMENT == "int4":  # all rows share the sum of x
        total = tl.sum(widen(spread_codes(values)) * x, 1) * CODE_SCALE - tl.sum(x, 1) * zeros
    else:
        if W is not None:
            values = spread_nibbles(values) if ELEMENT == "e2m1" else decode(values, ELEMENT)
        total = tl.sum(widen(values) * x, 1)
    return total * scales


@triton.jit
def _stack(vectors: tl.tuple) -> tl.tensor:
    """The matrix whose columns are `vectors`."""
    if len(vectors) == 1:
        matrix = vectors[0][:, None]
    else:
        matrix = tl.interleave(_stack(vectors[::2]), _stack(vectors[1::2]))
    return matrix


@triton.jit
def gemv_kernel(
    args: Args,
    up_args: Args,
    out: tl.tensor,
    layouts: Args,
    experts: tl.tensor,
    top_k: tl.tensor,
    units: tl.tensor,
    V: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """`out` is contiguous, and `units` wide. `up_args` has the up halves of a pair, or is None."""
    if not V.combines:
        # In this order, the second launch may read all but this one's result before it waits.
        wait_for_previous()
        let_next_start()
    # Columns come last in the grid, so that an expert's second reader finds its rows in L2.
    choice, token, first_unit = tl.program_id(0), tl.program_id(1), tl.program_id(2) * V.tile_units
    expert = tl.zeros((), tl.int64)
    if not V.combines and layouts.ids is not None:
        chosen = tl.load(vector_pointers(args.ids, layouts.ids, token, choice))
        expert += _local(chosen, args, layouts)
        if (expert < 0) | (expert >= experts):
            return  # the second launch does not read a skipped choice's row
    rows = _weight_rows(first_unit, units, V)
    BLOCK: tl.constexpr = V.x_block or V.chunk
    chunks = tl.cdiv(layouts.x.cols, BLOCK) * (BLOCK // V.chunk)
    work = Work(token, top_k if V.combines else 1, chunks, experts, expert)

    thread = tl.arange(0, V.threads)
    acc = _stack([tl.zeros(thread.shape, tl.float32) for _ in rows])
    if layouts.bias is not None:  # a thread starts from each choice's
        each = _locate(thread, tl.zeros_like(thread), args, layouts, work, V)
        biases: tl.tuple = ()
        for i in tl.static_range(TILE_N):
            bias = up_args.bias if V.pair and i % 2 == 1 else args.bias
            biases += (_load_entry(bias, layouts.bias, each.expert, rows[i][0] + rows[i][1], each),)
        acc = _stack(biases)
        acc *= _router_weights(args, layouts, work, each).broadcast_to(thread.shape)[:, None]
    if V.combines:
        wait_for_previous()

    row_amax = 0.0
    if V.x_scale is not None and V.x_block is None:
        row_amax = _row_amax(args, layouts, work, V)
    for first in range(0, work.choices * chunks, V.threads):
        nth = (first + thread) // chunks if V.combines else 0
        at = _locate(nth, (first + thread - nth * chunks) * V.chunk, args, layouts, work, V)
        x, factor = _load_x(args, layouts, work, at, V), _router_weights(args, layouts, work, at)
        w = _load_rows(args, up_args, layouts, at, rows, V)
        if V.x_scale is not None:
            x, scale = _quantize(x, row_amax, at, V)
            factor *= scale
        if V.element == "e2m1":
            factor *= SPREAD_SCALE
        # Always true. Without a branch here, ptxas saves registers by loading the rows one by one.
        if first < work.choices * layouts.x.cols:
            acc += _stack([_dot(one, x, V) * (factor * one[2]) for one in w])

    y = tl.sum(acc, 0)[None, :]
    if V.gated:
        gate, up = split_alternate(y)
        y = ACTIVATION(gate, up)[0]
    else:
        y = ACTIVATION(y)[0]
    unit = first_unit + tl.arange(0, V.tile_units)[None, :]
    tl.store(out + (token * tl.num_programs(0) + choice).to(tl.int64) * units + unit, y)
