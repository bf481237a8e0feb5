"""Moves values between tokens and the expert-sorted rows of a mixture of experts.

``rows`` is (T, k): the sorted row of each of a token's choices, or -1 for a skipped one. It,
`weights` and `y` are contiguous. Every output element is summed by one program in a fixed order,
so results are deterministic. Each public function is documented at its twin in
``hybrid.backends.torch_rows``.
"""

from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl

from .launch import VECTOR_BYTES, Launcher, multiple

_CHOICES = 512  # per program, in the kernels that move one number for each choice


@lru_cache(1024)
def _launcher(
    kernel: Any, programs: int, trailing: Any, warps: int, kinds: Any, device: int
) -> Launcher:
    names = zip(kernel.arg_names, kinds, strict=False)
    aligned = {name for name, kind in names if kind and kind[1]}
    return Launcher(kernel, (programs,), *trailing, aligned=aligned, num_warps=warps)


def _launch(kernel: Any, programs: int, tensors: Any, *trailing: int, warps: int = 4) -> None:
    kinds = tuple(
        [t if t is None else (t.dtype, t.data_ptr() % VECTOR_BYTES == 0) for t in tensors]
    )
    device = tensors[0].get_device()
    with torch.cuda.device(device):
        _launcher(kernel, programs, trailing, warps, kinds, device)(*tensors)


def _width(x: torch.Tensor) -> int:
    """The length of a row, marked if that allows whole vectors to be loaded."""
    return multiple(x.shape[1], VECTOR_BYTES // x.itemsize)


@triton.jit
def _combine(
    y: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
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


def combine(y: torch.Tensor, rows: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    (tokens, top_k), width = rows.shape, y.shape[1]
    out = y.new_empty(tokens, width)
    block, unroll = 1024, 4
    programs = tokens * -(-width // block)
    _launch(_combine, programs, (y, rows, weights, out), top_k, _width(y), block, unroll)
    return out


@triton.jit
def _sort_weights(
    weights: tl.tensor, rows: tl.tensor, out: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + row, tl.load(weights + choice, row >= 0), row >= 0)


def sort_weights(weights: torch.Tensor, rows: torch.Tensor, count: int) -> torch.Tensor:
    out = weights.new_empty(count, dtype=torch.float32)
    programs = triton.cdiv(rows.numel(), _CHOICES)
    _launch(_sort_weights, programs, (weights, rows, out), rows.numel(), _CHOICES)
    return out


@triton.jit
def _unsort(
    values: tl.tensor, rows: tl.tensor, out: tl.tensor, choices: tl.tensor, BLOCK: tl.constexpr
) -> None:
    choice = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + choice, choice < choices, other=-1)
    tl.store(out + choice, tl.load(values + row, row >= 0, other=0.0), choice < choices)


def unsort(values: torch.Tensor, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    out = values.new_empty(rows.shape, dtype=dtype)
    programs = triton.cdiv(rows.numel(), _CHOICES)
    _launch(_unsort, programs, (values, rows, out), rows.numel(), _CHOICES)
    return out


@triton.jit
def _bias_dots(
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


def bias_dots(x: torch.Tensor, bias: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(ids.shape, dtype=torch.float32)
    tensors = (x.contiguous(), bias.contiguous(), ids.contiguous(), out)
    block = 1024
    _launch(_bias_dots, ids.numel(), tensors, ids.shape[1], len(bias), _width(x), block, warps=2)
    return out


@triton.jit
def _group_sums(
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


def group_sums(
    x: torch.Tensor, cu_seqlens: torch.Tensor, idx: torch.Tensor | None, scale: torch.Tensor | None
) -> torch.Tensor:
    groups, width = len(cu_seqlens) - 1, x.shape[1]
    out = x.new_empty(groups, width, dtype=torch.float32)
    tensors = (x.contiguous(), cu_seqlens, idx, scale, out)
    rows, cols = 128, 64
    _launch(_group_sums, groups * triton.cdiv(width, cols), tensors, _width(x), rows, cols, warps=8)
    return out
