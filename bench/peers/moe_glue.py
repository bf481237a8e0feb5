"""The kernels that a server puts around a library of expert GEMMs: routing, and the combine.

As in vLLM, routing takes one launch for a few tokens and two for more.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_FEW = 128  # choices that every program can afford to count for itself
_CHUNK = 4096
_COLUMNS = 512


@triton.jit
def _count(ids: tl.tensor, counts: tl.tensor, CHOICES: tl.constexpr, CHUNK: tl.constexpr) -> None:
    expert = tl.program_id(0)
    found = tl.zeros([CHUNK], tl.int32)
    for start in range(0, CHOICES, CHUNK):
        choice = start + tl.arange(0, CHUNK)
        found += (tl.load(ids + choice, choice < CHOICES, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))


@triton.jit
def _place(
    ids: tl.tensor,
    counts: tl.tensor,
    sorted_ids: tl.tensor,
    expert_ids: tl.tensor,
    total: tl.tensor,
    block: tl.tensor,
    CHOICES: tl.constexpr,
    CHUNK: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    expert, experts = tl.program_id(0), tl.arange(0, EXPERTS)
    lanes = tl.arange(0, CHUNK)
    if counts is None:
        chosen = tl.load(ids + lanes, lanes < CHOICES, -1)
        lengths = tl.sum((chosen[:, None] == experts[None, :]).to(tl.int32), 0)
    else:
        lengths = tl.load(counts + experts, experts < tl.num_programs(0), 0)
    blocks = (lengths + block - 1) // block
    first = tl.sum(tl.where(experts < expert, blocks, 0))
    last = tl.sum(tl.where(experts <= expert, blocks, 0))
    row = first * block
    for start in range(0, CHOICES, CHUNK):
        choice = start + lanes
        mine = tl.load(ids + choice, choice < CHOICES, -1) == expert
        tl.store(sorted_ids + row + tl.cumsum(mine.to(tl.int32), 0) - 1, choice, mine)
        row += tl.sum(mine.to(tl.int32))
        tl.store(expert_ids + first + choice, expert, first + choice < last)
    padding = row + tl.arange(0, 256)
    tl.store(sorted_ids + padding, CHOICES, padding < last * block)
    if expert == 0:
        tl.store(total, tl.sum(blocks) * block)


def sort_into_blocks(topk_ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts int32 choices by expert, and pads each expert's to whole blocks of at most 256.

    Returns (the choices' flat indices, with their count as padding; each block's expert; the
    padded length). Entries past that length are uninitialised.
    """
    choices = topk_ids.numel()
    blocks = choices // block + min(experts, choices)
    outputs = topk_ids.new_empty(blocks * block), topk_ids.new_empty(blocks), topk_ids.new_empty(1)
    chunk = min(_CHUNK, triton.next_power_of_2(choices))
    counts = None
    if choices > _FEW:
        counts = topk_ids.new_empty(experts)
        _count[(experts,)](topk_ids, counts, choices, chunk, num_warps=8)
    padded = triton.next_power_of_2(experts)
    _place[(experts,)](topk_ids, counts, *outputs, block, choices, chunk, padded, num_warps=8)
    return outputs


@triton.jit
def _combine(
    y: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP):
        row = token * TOP + choice
        total += tl.load(weights + row) * tl.load(y + row * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, inside)


def combine(y: Tensor, topk_weights: Tensor) -> Tensor:
    """Each token's weighted sum of its k consecutive rows of `y`."""
    (tokens, top), width = topk_weights.shape, y.shape[1]
    out = torch.empty(tokens, width, dtype=y.dtype, device=y.device)
    grid = (tokens, triton.cdiv(width, _COLUMNS))
    _combine[grid](y, topk_weights, out, top, width, _COLUMNS, num_warps=2)
    return out
