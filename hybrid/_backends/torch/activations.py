"""Activations in plain PyTorch."""

import torch
from torch import Tensor

from hybrid._core.activations import Activation
from hybrid._core.settings import is_batch_invariant


def _split(x: Tensor, gate_interleave: int | None) -> tuple[Tensor, Tensor]:
    """The gate and up columns of x."""
    if gate_interleave is None:
        half = x.shape[-1] // 2
        return x[..., :half], x[..., half:]
    blocks = x.unflatten(-1, (x.shape[-1] // (2 * gate_interleave), 2, gate_interleave))
    return blocks[..., 0, :].flatten(-2), blocks[..., 1, :].flatten(-2)


def _join(gate: Tensor, up: Tensor, gate_interleave: int | None) -> Tensor:
    if gate_interleave is None:
        return torch.cat((gate, up), -1)
    blocks = (gate.shape[-1] // gate_interleave, gate_interleave)
    return torch.stack((gate.unflatten(-1, blocks), up.unflatten(-1, blocks)), -2).flatten(-3)


def forward(x: Tensor, activation: Activation, gate_interleave: int | None) -> Tensor:
    """The activation of an fp32 x."""
    return activation.function(*(_split(x, gate_interleave) if activation.gated else (x,)))[0]


def backward(
    grad: Tensor, x: Tensor, activation: Activation, gate_interleave: int | None
) -> tuple[Tensor, Tensor]:
    """The gradient of an fp32 x, and its activation."""
    if not activation.gated:
        y, slope = activation.function(x)
        return grad * slope, y
    y, dgate, dup = activation.function(*_split(x, gate_interleave))
    return _join(grad * dgate, grad * dup, gate_interleave), y


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


def activation(x: Tensor, activation: Activation, gate_interleave: int | None) -> Tensor:
    values = x.float()
    if x.ndim == 1 or x.numel() == 0 or not is_batch_invariant():
        return _rounded(forward(values, activation, gate_interleave), x.dtype)
    # A vectorised loop rounds its remainder differently, so each row gets a loop of its own.
    rows = [forward(row.contiguous(), activation, gate_interleave) for row in values.flatten(0, -2)]
    return torch.stack(rows).unflatten(0, x.shape[:-1]).to(x.dtype)


def dactivation(
    grad: Tensor, x: Tensor, activation: Activation, gate_interleave: int | None
) -> Tensor:
    return _rounded(backward(grad.float(), x.float(), activation, gate_interleave)[0], x.dtype)
