"""The quantizers of FP8 training, which write a matrix by rows and transposed from one read.

A weight gradient sums over tokens, so its operands are quantized along them, and stored with the
tokens contiguous. There each group starts a new block of TOKENS, and its last is padded with zeros.
A program takes one such block. It holds the block as four quarters, of every fourth token, so that
each thread packs whole words of the transpose.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..dependent import let_next_start, wait_for_previous
from ..interpreter import INTERPRETED
from ..layout import Layout, Rows, load_tile, store_tile
from ..schedule import running_maximum
from .codec import encode_fp8, encode_fp8_words, widen
from .scaling import e8m0_scale, fma, larger, largest_magnitude
from .tiles import Blocks

TOKENS = tl.constexpr(128)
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
    """This program's block, that block's first and end row, and its tile along the columns.

    Programs go through all `count` blocks of a `band` of such tiles before the next band.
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
def _quarter(start: tl.tensor, end: tl.tensor, INDEX: tl.constexpr) -> Rows:
    index = start + INDEX + 4 * tl.arange(0, TOKENS // 4)
    return Rows(0, index, index < end)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a normal number that has a normal one. Triton's `/` takes seven instructions."""
    if not INTERPRETED and cuda_capability_geq(8):
        x = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    else:
        x = 1.0 / x
    return x


@triton.jit
def _held(x: tl.tensor) -> tl.tensor:
    """x in bf16, two to a register. Triton's own cast would take one register for each."""
    if not INTERPRETED and cuda_capability_geq(8):
        text: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;"
        x = tl.inline_asm_elementwise(text, "=r,r,r", [x], tl.bfloat16, False, 2)
    return x


@triton.jit
def _store_in_place(at: tl.tensor, x: tl.tensor, live: tl.tensor) -> None:
    """From the threads that hold x. `tl.store` would first pass it through shared memory."""
    if not INTERPRETED and cuda_capability_geq(8):
        text: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.global.b32 [$1], $2; }"
        arguments = at.to(tl.int64), x, live.to(tl.int32)
        tl.inline_asm_elementwise(text, "=r,l,r,r", arguments, tl.int32, False, 1)
    else:
        tl.store(at, x, live)


@triton.jit
def _prefetch(base: tl.tensor, pitch: tl.tensor, rows: tl.tensor, first: tl.tensor) -> None:
    """Starts bringing 256 bytes of each row into L2."""
    if not INTERPRETED and cuda_capability_geq(8):
        at = base + rows.to(tl.int64) * pitch + first
        text: tl.constexpr = "prefetch.global.L2 [$1]; prefetch.global.L2 [$1+128]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(text, "=r,l", [at], tl.int32, False, 1)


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
        inverse = _reciprocal(scale)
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
        _store_in_place(at, tl.sum(raw, 1), rows.live)
    else:
        store_tile(out.scales, Layout(0, 0, 0, count, 1), rows, col, col < count, raw)


@triton.jit
def _store_columns(
    out: Parts,
    quarters: tl.tuple,
    columns: Rows,
    block: tl.tensor,
    count: tl.tensor,
    blocks: Blocks,
    TIES: tl.constexpr,
) -> None:
    """Quantizes a tile along its tokens, into `block` of the `count` in each row of `out`."""
    WIDTH: tl.constexpr = quarters[0].shape[1]
    SCALES: tl.constexpr = TOKENS // blocks.k
    x = [tl.reshape(widen(each), (SCALES, blocks.k // 4, WIDTH)) for each in quarters]
    size = larger(larger(tl.abs(x[0]), tl.abs(x[1])), larger(tl.abs(x[2]), tl.abs(x[3])))
    raw, inverse = _scale(largest_magnitude(size, 1), blocks)
    words = encode_fp8_words([_scaled(each, raw, inverse, TIES) for each in x], blocks.element)
    words, raw = tl.reshape(words, (TOKENS // 4, WIDTH)).T, tl.reshape(raw, (SCALES, WIDTH)).T
    word = block * (TOKENS // 4) + tl.arange(0, TOKENS // 4)
    data, layout = (
        out.data.to(tl.pointer_type(tl.uint32)),
        Layout(0, 0, 0, count * (TOKENS // 4), 1),
    )
    store_tile(data, layout, columns, word, tl.full(word.shape, True, tl.int1), words)
    scale, layout = block * SCALES + tl.arange(0, SCALES), Layout(0, 0, 0, count * SCALES, 1)
    store_tile(out.scales, layout, columns, scale, tl.full(scale.shape, True, tl.int1), raw)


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
    col, quarters = first + tl.arange(0, WIDTH), ()
    for i in tl.static_range(4):
        source = _quarter(start, end, i)
        if index is not None:
            source = Rows(0, tl.load(index + source.index, source.live, other=0), source.live)
        quarters += (load_tile(x, layout, source, col, col < layout.cols),)
    if by_rows is not None:
        for i in tl.static_range(4):
            _store_rows(
                by_rows, quarters[i], _quarter(start, end, i), first, layout.cols, blocks, True
            )
    _store_columns(
        by_columns, quarters, Rows(0, col, col < layout.cols), block, count, blocks, True
    )


@triton.jit
def dactivation_kernel(
    grad: tl.tensor,
    preact: tl.tensor,
    row_scale: tl.tensor,
    spans: tl.tensor,
    by_rows: Parts,
    by_columns: Parts,
    hidden_by_columns: Parts,
    row_sums: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    blocks: Blocks,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    AHEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The epilogue of `gemm_dact` on the product `grad`, with all its results quantized.

    The matrices are contiguous, and `width` is a multiple of WIDTH. `preact` has 1 or 2 HALVES that
    wide, which make its `pitch`. Each tile writes a share of the gradient of `row_scale`.
    """
    block, start, end, tile = _locate(spans, rows, count, width // WIDTH)
    first = tile * WIDTH
    if start >= end:
        return
    col, live = first + tl.arange(0, WIDTH), tl.full((WIDTH,), True, tl.int1)
    narrow, wide = Layout(0, 0, 0, width, 1), Layout(0, 0, 0, pitch, 1)
    loaded, hidden, dpreact = (), (), ()
    for i in tl.static_range(4):
        # A row past the end reads the last one, and is scaled to zero.
        own = _quarter(start, end, i)
        source = Rows(0, tl.minimum(own.index, end - 1), tl.full(own.live.shape, True, tl.int1))
        scale = own.live.to(tl.float32)
        if row_scale is not None:
            scale = tl.load(row_scale + own.index, own.live, other=0.0).to(tl.float32)
        inputs = (load_tile(preact, wide, source, col, live),)
        if HALVES == 2:
            inputs += (load_tile(preact, wide, source, col + width, live),)
        loaded += ((load_tile(grad, narrow, source, col, live), scale, inputs),)
    if AHEAD:
        later = start + tl.cdiv(AHEAD, width // WIDTH) * TOKENS + tl.arange(0, TOKENS)
        later = tl.minimum(later, rows - 1)
        _prefetch(grad, width, later, first)
        for half in tl.static_range(HALVES):
            _prefetch(preact, pitch, later, first + half * width)
    for i in tl.static_range(4):
        own = _quarter(start, end, i)
        g, scale, inputs = loaded[i]
        terms = ACTIVATION(*inputs)
        if row_scale is not None:
            at = row_sums + tile.to(tl.int64) * rows + own.index
            _store_in_place(at, tl.sum(g * terms[0], 1), own.live)
        hidden += (_held(terms[0] * scale[:, None]),)
        for half in tl.static_range(HALVES):
            values = g * scale[:, None] * terms[1 + half]
            _store_rows(by_rows, values, own, first + half * width, pitch, blocks, False)
            dpreact += (_held(values),)
    _store_columns(hidden_by_columns, hidden, Rows(0, col, live), block, count, blocks, False)
    for half in tl.static_range(HALVES):
        quarters, columns = dpreact[half::HALVES], Rows(0, col + half * width, live)
        _store_columns(by_columns, quarters, columns, block, count, blocks, False)
