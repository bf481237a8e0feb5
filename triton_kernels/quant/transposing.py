"""The quantizers of FP8 training, which write a matrix by rows and transposed from one read.

A weight gradient sums over tokens, so its operands are quantized along them, and stored with the
tokens contiguous. There each group starts a new block of TOKENS, and its last is padded with zeros.
A program holds a block as RUN slices, of every RUN-th token. So each thread has RUN consecutive
tokens of its columns, and writes them as one vector of the transpose, with no shared memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..approximate import reciprocal
from ..dependent import let_next_start, wait_for_previous
from ..interpreter import INTERPRETED
from ..layout import Layout, Rows, load_tile, store_tile
from ..schedule import running_maximum
from .codec import encode_fp8, encode_fp8_words
from .scaling import e8m0_scale, fma, larger, largest_magnitude
from .tiles import Blocks

TOKENS = tl.constexpr(128)
RUN = tl.constexpr(16)
SPANS = tl.constexpr(32)  # that a program of `token_blocks_kernel` finds
_GROUPS = tl.constexpr(128)  # per step of its scan


class Parts(NamedTuple):
    """A quantized matrix that a kernel writes. Both parts are contiguous."""

    data: Any
    scales: Any


@triton.jit
def token_blocks_kernel(
    cu_seqlens: tl.tensor,
    offsets: tl.tensor,
    spans: tl.tensor,
    groups: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
) -> None:
    """Writes the groups' padded `offsets`, and the first and end row of each of `count` blocks."""
    block = tl.program_id(0) * SPANS + tl.arange(0, SPANS)
    first_rows, end_rows = tl.zeros_like(block), tl.zeros_like(block)
    floor, before = 0, 0
    for first in range(0, groups + 1, _GROUPS):
        group = first + tl.arange(0, _GROUPS)
        at = cu_seqlens + group.to(tl.int64) * stride
        start = tl.minimum(tl.maximum(tl.load(at, group < groups, other=0), floor), rows)
        start = running_maximum(start.to(tl.int32))
        end = tl.minimum(tl.maximum(tl.load(at + stride, group < groups, other=0), start), rows)
        blocks = tl.cdiv(end.to(tl.int32) - start, TOKENS)
        earlier = before + tl.cumsum(blocks, 0) - blocks
        tl.store(offsets + group, earlier * TOKENS, (group <= groups) & (tl.program_id(0) == 0))
        within = block[:, None] - earlier[None, :]
        inside = (within >= 0) & (within < blocks[None, :])
        first_rows += tl.sum(tl.where(inside, start[None, :] + within * TOKENS, 0), 1)
        end_rows += tl.sum(tl.where(inside, end.to(tl.int32)[None, :], 0), 1)
        floor, before = tl.max(start), before + tl.sum(blocks)
    tl.store(spans + 2 * block, first_rows, block < count)
    tl.store(spans + 2 * block + 1, end_rows, block < count)


@triton.jit
def _locate(spans: tl.tensor, rows: tl.tensor, count: tl.tensor, band: tl.tensor) -> tl.tuple:
    """This program's block, that block's first and end row, and its place along the columns.

    Programs go through all `count` blocks for a `band` of such places before the next band.
    """
    strip, program = tl.program_id(0) // band, tl.program_id(0)
    block = strip % count
    let_next_start()
    wait_for_previous()
    if spans is None:
        start, end = block * TOKENS, rows
    else:
        start, end = tl.load(spans + 2 * block), tl.load(spans + 2 * block + 1)
    return block, start, end, strip // count * band + program % band


@triton.jit
def _slice(start: tl.tensor, end: tl.tensor, INDEX: tl.constexpr) -> Rows:
    index = start + INDEX + RUN * tl.arange(0, TOKENS // RUN)
    return Rows(0, index, index < end)


@triton.constexpr_function
def _store_text(count: int, bits: int) -> str:
    kind = "v4.b32" if count == 4 else f"b{bits}"
    values = ", ".join(f"${3 + i}" for i in range(count))
    return f"{{ .reg .pred p; setp.ne.b32 p, $2, 0; @p st.global.{kind} [$1], {{{values}}}; }}"


@triton.jit
def _store_in_place(at: tl.tensor, values: tl.tuple, live: tl.tensor) -> None:
    """One value, or four adjacent words. `tl.store` would pass them through shared memory."""
    if not INTERPRETED and cuda_capability_geq(8):
        BITS: tl.constexpr = values[0].dtype.primitive_bitwidth
        words = (values[0].to(tl.int32),) if BITS == 8 else values
        arguments = (at.to(tl.int64), live.to(tl.int32)) + words  # noqa: RUF005
        kinds: tl.constexpr = "=r,l,r,r,r,r,r" if len(values) == 4 else "=r,l,r,r"
        tl.inline_asm_elementwise(
            _store_text(len(values), BITS), kinds, arguments, tl.int32, False, 1
        )
    else:
        for i in tl.static_range(len(values)):
            tl.store(at + i, values[i], live)


@triton.jit
def _quotient(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """A product with the reciprocal, corrected by its remainder so that ties stay ties."""
    quotient = x * inverse
    return fma(fma(quotient, divisor * -1.0, x), inverse, quotient)


@triton.jit
def _scale(amax: tl.tensor, blocks: Blocks) -> tl.tuple:
    """The scale that `ops.quantize` chooses, and its reciprocal.

    A thread has few values for each scale, so the divisions of `fp32_scale` would take too long.
    """
    if blocks.scale == "e8m0":
        scale, inverse = e8m0_scale(amax, blocks.largest_element, True)
    else:
        largest = tl.full(amax.shape, blocks.largest_element, tl.float32)
        scale = _quotient(
            amax, largest, tl.full(amax.shape, 1 / blocks.largest_element, tl.float32)
        )
        scale = larger(scale, tl.full(amax.shape, 2.0**-126, tl.float32))
        inverse = reciprocal(scale)
    return scale, inverse


@triton.jit
def _scaled(x: tl.tensor, scale: tl.tensor, inverse: tl.tensor, TIES: tl.constexpr) -> tl.tensor:
    """Only values that were rounded to 16 bits have TIES to speak of."""
    if TIES and scale.dtype == tl.float32:
        x = _quotient(x, scale, inverse)
    else:
        x *= inverse
    return x


@triton.jit
def _store_rows(
    out: Parts,
    x: tl.tensor,
    rows: Rows,
    first: tl.tensor,
    cols: tl.tensor,
    blocks: Blocks,
    TIES: tl.constexpr,
) -> None:
    """Quantizes a tile that starts at column `first` of `cols`, along its rows."""
    WIDTH: tl.constexpr = x.shape[1]
    x = tl.reshape(x, (x.shape[0], WIDTH // blocks.k, blocks.k))
    raw, inverse = _scale(largest_magnitude(x, 2), blocks)
    codes = encode_fp8(
        tl.reshape(_scaled(x, raw, inverse, TIES), (x.shape[0], WIDTH)), blocks.element
    )
    col, count = first + tl.arange(0, WIDTH), tl.cdiv(cols, blocks.k)
    store_tile(out.data, Layout(0, 0, 0, cols, 1), rows, col, col < cols, codes)
    col, raw = first // blocks.k + tl.arange(0, x.shape[1]), tl.reshape(raw, x.shape[:2])
    if x.shape[1] == 1:  # a reduction drops the axis, where a reshape keeps a copy for each column
        at = out.scales + rows.index.to(tl.int64) * count + first // blocks.k
        _store_in_place(at, (tl.sum(raw, 1),), rows.live)
    else:
        store_tile(out.scales, Layout(0, 0, 0, count, 1), rows, col, col < count, raw)


@triton.jit
def _store_columns(
    out: Parts,
    slices: tl.tuple,
    columns: Rows,
    block: tl.tensor,
    count: tl.tensor,
    blocks: Blocks,
    TIES: tl.constexpr,
) -> None:
    """Quantizes a tile along its tokens, into `block` of the `count` in each row of `out`."""
    SCALES: tl.constexpr = TOKENS // blocks.k
    RUNS: tl.constexpr = blocks.k // RUN  # that share a scale
    x = [tl.reshape(each, (SCALES, RUNS, each.shape[1])) for each in slices]
    size = tl.abs(x[0])
    for i in tl.static_range(1, RUN):
        size = larger(size, tl.abs(x[i]))
    raw, inverse = _scale(largest_magnitude(size, 1), blocks)
    words: tl.tuple = ()
    for i in tl.static_range(0, RUN, 4):
        four = [_scaled(each, raw, inverse, TIES) for each in x[i : i + 4]]
        words += (encode_fp8_words(four, blocks.element),)
    line = (columns.index.to(tl.int64) * count + block)[None, None, :] * SCALES
    scale, run = line + tl.arange(0, SCALES)[:, None, None], tl.arange(0, RUNS)[None, :, None]
    data, live = out.data.to(tl.pointer_type(tl.uint32)), columns.live[None, None, :]
    _store_in_place(data + (scale * RUNS + run) * (RUN // 4), words, live)
    _store_in_place(out.scales + scale + 0 * run, (raw,), live & (run == 0))


@triton.jit
def transposing_kernel(
    x: tl.tensor,
    index: tl.tensor,
    spans: tl.tensor,
    by_rows: Parts,
    by_columns: Parts,
    rows: tl.tensor,
    count: tl.tensor,
    band: tl.tensor,
    layout: Layout,
    blocks: Blocks,
    WIDTH: tl.constexpr,
) -> None:
    """Quantizes `rows` rows: x's own, or those that `index` lists. `by_rows` may be None."""
    block, start, end, tile = _locate(spans, rows, count, band)
    first = tile * WIDTH
    if (start >= end) | (first >= layout.cols):
        return
    col = first + tl.arange(0, WIDTH)
    columns = Rows(0, col, col < layout.cols)
    slices: tl.tuple = ()
    for i in tl.static_range(RUN):
        source = _slice(start, end, i)
        if index is not None:
            source = Rows(0, tl.load(index + source.index, source.live, other=0), source.live)
        slices += (load_tile(x, layout, source, col, columns.live),)
    if by_rows is not None:
        for i in tl.static_range(RUN):
            _store_rows(by_rows, slices[i], _slice(start, end, i), first, layout.cols, blocks, True)
    _store_columns(by_columns, slices, columns, block, count, blocks, True)


class Backward(NamedTuple):
    """The inputs of an activation's backward. They are contiguous, and `row_scale` may be None."""

    grad: Any
    preact: Any
    row_scale: Any


@triton.jit
def _load_backward(
    x: Backward,
    row: tl.tensor,
    col: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    HALVES: tl.constexpr,
) -> tl.tuple:
    """From a block of so many `rows`. A later row reads the last one, and has a scale of zero."""
    scale = (row < rows).to(tl.float32)
    if x.row_scale is not None:
        scale = tl.load(x.row_scale + row, row < rows, other=0.0).to(tl.float32)
    start = tl.minimum(row, rows - 1)[:, None] * width
    preact: tl.tuple = ()
    for half in tl.static_range(HALVES):
        at = x.preact + half * width + (start * HALVES + col[None, :])
        preact += (tl.load(at).to(tl.float32),)
    return tl.load(x.grad + (start + col[None, :])).to(tl.float32), scale[:, None], preact


@triton.jit
def dactivation_kernel(
    x: Backward,
    spans: tl.tensor,
    by_rows: Parts,
    by_columns: Parts,
    hidden_by_columns: Parts,
    row_sums: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    blocks: Blocks,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """The epilogue of `gemm_dact` on the product `x.grad`, with all its results quantized.

    `x.preact` has 1 or 2 HALVES, whose `width` is a multiple of TOKENS. A square tile would fill an
    SM's registers and leave it waiting for memory. So PARTS programs each take some of its rows,
    and as many its columns. They run side by side, and the second read comes from L2.

    Each tile writes a share of the gradient of `x.row_scale`.
    """
    SIDE: tl.constexpr = TOKENS // PARTS
    block, start, end, place = _locate(spans, rows, count, width // TOKENS * 2 * PARTS)
    tile, part = place // (2 * PARTS), place % (2 * PARTS)
    if start >= end:
        return
    skipped = start.to(tl.int64) * width  # within the block, offsets have 32 bits
    row_scale = None if x.row_scale is None else x.row_scale + start
    x = Backward(x.grad + skipped, x.preact + HALVES * skipped, row_scale)
    if part < PARTS:
        row, across = part * SIDE + tl.arange(0, SIDE), tile * TOKENS + tl.arange(0, TOKENS)
        own = Rows(0, start + row, start + row < end)
        grad, scale, preact = _load_backward(x, row, across, end - start, width, HALVES)
        terms = ACTIVATION(*preact)
        if x.row_scale is not None:
            at = row_sums + tile.to(tl.int64) * rows + own.index
            _store_in_place(at, (tl.sum(grad * terms[0], 1),), own.live)
        for half in tl.static_range(HALVES):
            values, first = grad * scale * terms[1 + half], tile * TOKENS + half * width
            _store_rows(by_rows, values, own, first, HALVES * width, blocks, False)
        return

    col = tile * TOKENS + (part - PARTS) * SIDE + tl.arange(0, SIDE)
    live = tl.full(col.shape, True, tl.int1)
    hidden: tl.tuple = ()
    dpreact: tl.tuple = ()
    for i in tl.static_range(RUN):
        loaded = _load_backward(x, _slice(0, 0, i).index, col, end - start, width, HALVES)
        results = ACTIVATION(*loaded[2])
        hidden += (results[0] * loaded[1],)
        for half in tl.static_range(HALVES):
            dpreact += (loaded[0] * loaded[1] * results[1 + half],)
    _store_columns(hidden_by_columns, hidden, Rows(0, col, live), block, count, blocks, False)
    for half in tl.static_range(HALVES):
        columns = Rows(0, col + half * width, live)
        _store_columns(by_columns, dpreact[half::HALVES], columns, block, count, blocks, False)
