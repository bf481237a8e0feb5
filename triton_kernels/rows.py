"""Moves values between tokens and the expert-sorted rows of a mixture of experts.

``rows`` is (T, k): the sorted row of each of a token's choices, or -1 for a skipped one. It and
`weights` are contiguous, and `y` is a fresh allocation. Every output element is summed by one
program in a fixed order, so results are deterministic. Each public function is documented at its
twin in ``hybrid.backends.torch_rows``.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl

from .launch import VECTOR_BYTES, Launcher, multiple


@triton.jit
def _combine(y, rows, weights, out, top_k, width, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    blocks = tl.cdiv(width, BLOCK)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    # Unrolling keeps several rows' loads in flight, without a kernel for each top_k.
    for first in range(0, top_k, UNROLL):
        for step in tl.static_range(UNROLL):
            choice = token * top_k + first + step
            row = tl.load(rows + choice, first + step < top_k, other=-1).to(tl.int64)
            values = tl.load(y + row * width + cols, (row >= 0) & (cols < width), other=0.0)
            values = values.to(tl.float32)
            if weights is not None:
                values *= tl.load(weights + choice, row >= 0, other=0.0).to(tl.float32)
            total += values
    tl.store(out + token * width + cols, total, cols < width)


@lru_cache(maxsize=1024)
def _combine_launcher(
    tokens: int,
    top_k: int,
    width: int,
    dtype: torch.dtype,
    weights_dtype: torch.dtype | None,
    device: torch.device,
) -> Launcher:
    """Decoding is short of host time, so this kernel alone has its launches prepared."""
    block, unroll = 1024, 4
    grid = (tokens * triton.cdiv(width, block),)
    width = multiple(width, VECTOR_BYTES // dtype.itemsize)
    return Launcher(_combine, grid, top_k, width, block, unroll, aligned={"y", "out"}, num_warps=4)


def combine(y: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    (tokens, top_k), width = rows.shape, y.shape[1]
    out = y.new_empty(tokens, width)
    weights_dtype = None if weights is None else weights.dtype
    launch = _combine_launcher(tokens, top_k, width, y.dtype, weights_dtype, y.device)
    with torch.cuda.device_of(y):
        launch(y, rows, weights, out)
    return out


@triton.jit(do_not_specialize=["choices"])
def _sort_weights(weights, rows, out, choices, BLOCK: tl.constexpr):
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + row, tl.load(weights + choice, row >= 0), row >= 0)


def sort_weights(weights: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    out = weights.new_empty(count, dtype=torch.float32)
    block = 512
    with torch.cuda.device_of(weights):
        _sort_weights[(triton.cdiv(rows.numel(), block),)](
            weights, rows, out, rows.numel(), BLOCK=block
        )
    return out


@triton.jit(do_not_specialize=["choices"])
def _unsort(values, rows, out, choices, BLOCK: tl.constexpr):
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + choice, tl.load(values + row, row >= 0, other=0.0), choice < choices)


def unsort(values: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = values.new_empty(rows.shape, dtype=dtype)
    block = 512
    with torch.cuda.device_of(values):
        _unsort[(triton.cdiv(rows.numel(), block),)](values, rows, out, rows.numel(), BLOCK=block)
    return out


@triton.jit(do_not_specialize=["top_k", "experts"])
def _bias_dots(x, bias, ids, out, top_k, experts, width, BLOCK: tl.constexpr):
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


def bias_dots(x: torch.Tensor, bias: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(ids.shape, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _bias_dots[(ids.numel(),)](
            x.contiguous(),
            bias.contiguous(),
            ids.contiguous(),
            out,
            ids.shape[1],
            *bias.shape,
            BLOCK=1024,
            num_warps=2,
        )
    return out


@triton.jit(do_not_specialize=["count"])
def _group_sums(
    x, cu_seqlens, idx, scale, out, count, width, ROWS: tl.constexpr, COLS: tl.constexpr
):
    blocks = tl.cdiv(width, COLS)
    group = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * COLS + tl.arange(0, COLS)
    start = tl.minimum(tl.maximum(tl.load(cu_seqlens + group), 0), count)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + group + 1), 0), count)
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


def group_sums(
    x: torch.Tensor, cu_seqlens: torch.Tensor, idx: torch.Tensor | None, scale: torch.Tensor | None
) -> torch.Tensor:
    groups, width = len(cu_seqlens) - 1, x.shape[1]
    out = x.new_empty(groups, width, dtype=torch.float32)
    cols = 64
    with torch.cuda.device_of(x):
        _group_sums[(groups * triton.cdiv(width, cols),)](
            x.contiguous(),
            cu_seqlens.contiguous(),
            idx,
            scale,
            out,
            len(x if idx is None else idx),
            width,
            ROWS=128,
            COLS=cols,
            num_warps=8,
        )
    return out
