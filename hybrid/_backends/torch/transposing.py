"""The quantizers of FP8 training, in plain PyTorch.

A weight gradient takes its operands transposed and quantized along the tokens. There each group
starts a new block of `TOKEN_BLOCK`, and its last block is padded with zeros.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid._core.formats import TOKEN_BLOCK, Format

from .gemm import group_boundaries
from .quantization import quantize
from .routing import gather


def token_blocks(cu_seqlens: Tensor, rows: int, count: int) -> tuple[Tensor, Tensor]:
    """The groups' padded boundaries, and each of `count` blocks' first row and its group's end.

    Both are 0 for a block past the last group.
    """
    bounds = group_boundaries(cu_seqlens, rows)
    offsets = pad((-(-bounds.diff() // TOKEN_BLOCK)).cumsum(0), (1, 0)) * TOKEN_BLOCK
    starts = torch.arange(count, device=bounds.device) * TOKEN_BLOCK
    group = torch.searchsorted(offsets[1:], starts, right=True)
    spans = torch.stack(
        [bounds[group] + starts - offsets[group], pad(bounds, (0, 1))[group + 1]], 1
    )
    return offsets.int(), spans.where(starts[:, None] < offsets[-1], 0).int()


def quantize_transposed(
    x: Tensor, format: Format, index: Tensor | None, spans: Tensor | None, by_rows: Any, out: Any
) -> None:
    """Fills the parts `out` with the transpose of ``x[index]``, and any `by_rows` with that itself.

    Without `spans`, from `token_blocks`, all rows are one group. Other backends leave unwritten
    whatever lies outside every group.
    """
    x = x if index is None else gather(x, index)
    if by_rows:
        quantize(x, format, True, *by_rows[:2])
    if spans is None:
        padded = pad(x, (0, 0, 0, out[0].shape[1] - len(x)))
    else:
        rows = spans[:, :1] + torch.arange(TOKEN_BLOCK, device=x.device)
        padded = gather(x, rows.where(rows < spans[:, 1:], -1).flatten())
    quantize(padded.T, format, True, *out[:2])
