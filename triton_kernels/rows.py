"""Moves values between tokens and the expert-sorted rows of a mixture of experts.

``rows`` is (T, k): the sorted row of each of a token's choices, or -1 for a skipped one. It,
`weights` and `y` are contiguous. Every output element is summed by one program in a fixed order,
so results are deterministic.
"""

import triton
import triton.language as tl

from .dependent import wait_for_previous


@triton.jit
def combine_kernel(
    y: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    wait_for_previous()
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    # Unrolling keeps several rows' loads in flight, without a kernel for each top_k.
    for first in range(0, top_k, UNROLL):
        for step in tl.static_range(UNROLL):
            choice = token * top_k + first + step
            row = tl.load(rows + choice, first + step < top_k, other=-1).to(tl.int64)
            live = row.to(tl.uint64) < tl.cast(count, tl.uint64)  # y has `count` rows
            values = tl.load(y + row * width + cols, live & (cols < width), other=0.0)
            values = values.to(tl.float32)
            if weights is not None:
                values *= tl.load(weights + choice, live, other=0.0).to(tl.float32)
            total += values
    tl.store(out + token * width + cols, total, cols < width)


@triton.jit
def zero_outside_kernel(
    x: tl.tensor,
    cu_seqlens: tl.tensor,
    groups: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    start, end = tl.load(cu_seqlens), tl.load(cu_seqlens + groups)
    for index in range(tl.program_id(0), start + (count - end), tl.num_programs(0)):
        row = tl.where(index < start, index, index - start + end).to(tl.int64)
        for first in range(0, width, BLOCK):
            cols = first + tl.arange(0, BLOCK)
            tl.store(x + row * width + cols, 0.0, cols < width)


@triton.jit
def sort_weights_kernel(
    weights: tl.tensor, rows: tl.tensor, out: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + row, tl.load(weights + choice, row >= 0), row >= 0)


@triton.jit
def unsort_kernel(
    values: tl.tensor, rows: tl.tensor, out: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + choice, tl.load(values + row, row >= 0, other=0.0), choice < choices)


@triton.jit
def bias_dots_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    # A token's choices are neighbouring programs, so its row comes from memory once.
    choice = tl.program_id(0).to(tl.int64)
    expert = tl.load(ids + choice).to(tl.int64)
    chosen = (expert >= 0) & (expert < experts)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        mask = chosen & (cols < width)
        left = tl.load(x + choice // top_k * width + cols, mask, other=0.0)
        right = tl.load(bias + expert * width + cols, mask, other=0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + choice, tl.sum(total))


@triton.jit
def group_sums_kernel(
    x: tl.tensor,
    cu_seqlens: tl.tensor,
    idx: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, COLS)
    group = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    start, end = tl.load(cu_seqlens + group), tl.load(cu_seqlens + group + 1)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(start, end, ROWS):
        row = first + tl.arange(0, ROWS)
        source = row if idx is None else tl.load(idx + row, row < end, other=0)
        mask = (row < end)[:, None] & (cols < width)[None, :]
        values = tl.load(x + source.to(tl.int64)[:, None] * width + cols[None, :], mask, other=0.0)
        values = values.to(tl.float32)
        if scale is not None:
            values *= tl.load(scale + row, row < end, other=0.0)[:, None]
        total += values
    tl.store(out + group * width + cols, tl.sum(total, 0), cols < width)
