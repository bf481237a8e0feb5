"""Random arguments for each kind of case. Results have unit variance, as in a real model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybrid import ops

from .case import DEVICE, DTYPE, GPU, Inputs
from .models import Model


def _size(size: int) -> int:
    """With no GPU only the plumbing is being tried, so every size shrinks."""
    return size if GPU else min(size, 128)


def _randn(*shape: int, scale: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=DEVICE).normal_(std=scale)


def _weight(*shape: int) -> Tensor:
    return _randn(*shape, scale=shape[-1] ** -0.5)


def dense(m: int, n: int, k: int) -> Inputs:
    m, n, k = map(_size, (m, n, k))
    return {"a": _randn(m, k), "b": _weight(n, k).T}


def input_gradient(m: int, n: int, k: int) -> Inputs:
    """A (K, N) weight is read as it is stored."""
    m, n, k = map(_size, (m, n, k))
    return {"a": _randn(m, k), "b": _randn(k, n, scale=k**-0.5)}


def weight_gradient(m: int, n: int, k: int) -> Inputs:
    """K counts the tokens, so neither operand is contiguous along it."""
    m, n, k = map(_size, (m, n, k))
    return {"a": _randn(k, m, scale=k**-0.5).T, "b": _randn(k, n)}


def act(activation: str, m: int, n: int, k: int) -> Inputs:
    return dense(m, n, k) | {"activation": activation}


def dact(m: int, n: int, k: int) -> Inputs:
    """The backward of a down projection, whose (K, N) weight is read as it is stored."""
    m, n, k = map(_size, (m, n, k))
    weight = _randn(k, n, scale=k**-0.5)
    return {"a": _randn(m, k), "b": weight, "preact": _randn(m, 2 * n), "activation": "swiglu"}


def symmetric(m: int, k: int) -> Inputs:
    return {"a": _weight(_size(m), _size(k))}


def masked(rows: int, n: int, k: int, groups: int = 32, capacity: int = 512) -> Inputs:
    """Groups within 30% of `rows`. The output is reused, as in serving, so nothing is zeroed."""
    if not GPU:
        rows, n, k, groups, capacity = *map(_size, (rows, n, k)), min(groups, 3), 256
    lengths = rows * torch.empty(groups, device=DEVICE).uniform_(0.7, 1.3)
    return {
        "a": _randn(groups, capacity, k),
        "b": _weight(groups, n, k).mT,
        "masked_m": lengths.round().int(),
        "expected_m": int(lengths.round().mean().ceil()),
        "out": torch.zeros(groups, capacity, n, dtype=DTYPE, device=DEVICE),
    }


def quantized(make: Callable[[], Inputs], a_format: str | None, b_format: str) -> Inputs:
    """Another case's inputs, with b quantized, and a too if it has a format."""
    x = make()
    a = x["a"] if a_format is None else ops.quantize(x["a"], a_format)
    return x | {"a": a, "b": ops.quantize(x["b"], b_format, dim=-2)}


def _routed(model: Model) -> tuple[Model, Tensor, Tensor]:
    """(the model at this machine's scale, topk_ids, topk_weights), from a mildly skewed router."""
    if not GPU:
        model = Model(*map(_size, model))._replace(experts=8, top=2)
    logits = torch.randn(model.tokens, model.experts, device=DEVICE)
    top = (logits + 0.3 * torch.randn(model.experts, device=DEVICE)).topk(model.top)
    return model, top.indices, top.values.softmax(-1).to(DTYPE)


def _sorted(model: Model) -> tuple[Model, Tensor, Tensor]:
    """(the model at this machine's scale, cu_seqlens, a_idx)."""
    model, ids, _ = _routed(model)
    counts = ids.flatten().bincount(minlength=model.experts)
    cu_seqlens = pad(counts.cumsum(0), (1, 0))
    return model, cu_seqlens.int(), (ids.flatten().argsort(stable=True) // model.top).int()


def grouped(model: Model, projection: str) -> Inputs:
    (_, experts, _, hidden, inner), cu_seqlens, a_idx = _sorted(model)
    n, k = (2 * inner, hidden) if projection == "up" else (hidden, inner)
    return {"a": _randn(len(a_idx), k), "b": _weight(experts, n, k).mT, "cu_seqlens_m": cu_seqlens}


def gather(model: Model) -> Inputs:
    (tokens, experts, _, hidden, inner), cu_seqlens, a_idx = _sorted(model)
    return {
        "a": _randn(tokens, hidden),
        "b": _weight(experts, 2 * inner, hidden).mT,
        "activation": "swiglu",
        "cu_seqlens_m": cu_seqlens,
        "a_idx": a_idx,
    }


def wgrad(model: Model) -> Inputs:
    (_, experts, _, hidden, inner), cu_seqlens, a_idx = _sorted(model)
    dpreact = _randn(len(a_idx), 2 * inner, scale=(len(a_idx) / experts) ** -0.5)
    return {"a": dpreact.T, "b": _randn(len(a_idx), hidden), "cu_seqlens_k": cu_seqlens}


def fp8_wgrad(model: Model) -> Inputs:
    """The operands as a recipe makes them: each group is padded with zeros to blocks of 128."""
    x = wgrad(model)
    lengths = x["cu_seqlens_k"].diff().tolist()

    def operand(rows: Tensor) -> Any:
        padded = [pad(group, (0, 0, 0, -len(group) % 128)) for group in rows.split(lengths)]
        return ops.quantize(torch.cat(padded), "fp8_1x128", dim=-2)

    a, b = operand(x["a"].T).T, operand(x["b"])
    ends = torch.tensor([0, *(n + -n % 128 for n in lengths)], device=DEVICE).cumsum(0)
    total = torch.randn(len(lengths), a.shape[0], b.shape[1], device=DEVICE)
    return {"a": a, "b": b, "cu_seqlens_k": ends.int(), "c": total}


def moe(model: Model) -> Inputs:
    (tokens, experts, _, hidden, inner), ids, weights = _routed(model)
    return {
        "x": _randn(tokens, hidden),
        "topk_ids": ids,
        "topk_weights": weights,
        "w1": _weight(experts, 2 * inner, hidden),
        "w2": _weight(experts, hidden, inner),
    }


def linear(size: int) -> Inputs:
    return {"x": _randn(size, size), "weight": _weight(size, size)}


def mlp(tokens: int, hidden: int, inner: int) -> Inputs:
    tokens, hidden, inner = map(_size, (tokens, hidden, inner))
    return {
        "x": _randn(tokens, hidden),
        "w1": _weight(2 * inner, hidden),
        "w2": _weight(hidden, inner),
    }


def quantized_layer(make: Callable[[], Inputs], format: str, **options: Any) -> Inputs:
    """An `mlp`'s or a `moe`'s inputs, with both weights quantized."""
    x = make()
    return x | {name: ops.quantize(x[name], format) for name in ("w1", "w2")} | options


def light(**arguments: str) -> Inputs:
    return {"x": _randn(_size(16384), _size(8192)), **arguments}


def light_backward(activation: str, narrowing: int) -> Inputs:
    return light(activation=activation) | {"grad": _randn(_size(16384), _size(8192) // narrowing)}
