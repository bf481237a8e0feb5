"""`linear` and `mlp`: dense layers with the bias and the activation fused into their GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantized import QuantizedTensor
from . import _quantized_layers
from ._activation import activation as activate
from ._activation import dactivation
from ._autocast import autocast
from ._gemm import gemm, gemm_act, gemm_dact
from ._layer import Options, differentiable, weight_gradient
from ._layer_inputs import (
    activated_width,
    addressable,
    as_rows,
    check_input,
    check_projection,
    checked_options,
    unflatten_like,
)

Gradients = tuple[Tensor | None, ...]


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate_interleave: int | None = None,
    activation_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """``activation(x @ weight.T + bias)`` in one kernel. Differentiable.

    Args:
        x: (..., K).
        weight: (N, K), as `torch.nn.Linear` stores it. With a `QuantizedTensor` there is no
            backward.
        bias: (N,).
        activation, gate_interleave: as in `gemm_act`. A gated activation halves the width.
        activation_format: a format, such as "fp8_1x128", to which x is quantized for a quantized
            weight. By default only the weight is quantized.
    """
    check_input(x)
    x, weight, bias = autocast(x, weight, bias)
    check_projection(x, ("weight", "bias"), weight, bias, (None, x.shape[-1]))
    options = checked_options(activation, gate_interleave, backend)
    activated_width("weight", weight, options)
    if _quantized_layers.uses_quantized(activation_format, weight=weight):
        out = _quantized_layers.linear(options, activation_format, as_rows(x), weight, bias)
        return unflatten_like(out, x)
    return unflatten_like(_linear(options, as_rows(x), weight, bias), x)


def mlp(
    x: Tensor,
    w1: Tensor | QuantizedTensor,
    w2: Tensor | QuantizedTensor,
    *,
    activation: str | None = "swiglu",
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    gate_interleave: int | None = None,
    activation_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """``activation(x @ w1.T + b1) @ w2.T + b2`` in two kernels. Differentiable.

    Only the preactivation is kept for backward, which recomputes the activation inside a GEMM.

    Args:
        x: (..., H).
        w1, b1: (2I, H) and (2I,) for a gated activation, else (I, H) and (I,).
        w2, b2: (N, I) and (N,).
        activation, gate_interleave: as in `gemm_act`.
        activation_format: as in `linear`, for the input of each GEMM.
    """
    check_input(x)
    x, w1, b1, w2, b2 = autocast(x, w1, b1, w2, b2)
    check_projection(x, ("w1", "b1"), w1, b1, (None, x.shape[-1]))
    options = checked_options(activation, gate_interleave, backend)
    check_projection(x, ("w2", "b2"), w2, b2, (None, activated_width("w1", w1, options)))
    if _quantized_layers.uses_quantized(activation_format, w1=w1, w2=w2):
        out = _quantized_layers.mlp(options, activation_format, as_rows(x), (w1, b1, w2, b2))
        return unflatten_like(out, x)
    return unflatten_like(_mlp(options, as_rows(x), w1, b1, w2, b2), x)


# Each layer is a forward, a backward and its shapes; `differentiable` gives the signatures.


def _linear_forward(
    options: Options, keep: bool, x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    x = addressable(x)
    if options.activation is None:
        return gemm(x, weight.T, bias=bias, backend=options.backend), None
    preact, out = gemm_act(x, weight.T, bias=bias, store_preact=keep, **options._asdict())
    return out, preact


def _projection_gradients(
    needs: Sequence[bool], grad: Any, x: Any, weight: Tensor, bias: Tensor, backend: str | None
) -> Gradients:
    """The gradients that are needed of `x`, `weight` and `bias` in ``x @ weight.T + bias``."""
    dx = dweight = dbias = None
    if needs[0]:
        dx = gemm(grad, weight, backend=backend)
    if needs[1]:
        dweight = weight_gradient(grad.T, addressable(x), torch.empty_like(weight), backend=backend)
    if needs[2]:
        dbias = grad.sum(0, dtype=torch.promote_types(grad.dtype, bias.dtype)).to(bias.dtype)
    return dx, dweight, dbias


def _linear_backward(
    options: Options, needs: Sequence[bool], grad: Tensor, preact: Tensor, *tensors: Tensor
) -> Gradients:
    if options.activation is not None:
        grad = dactivation(grad, preact, **options._asdict())
    x, weight, bias = tensors
    return _projection_gradients(needs, addressable(grad), x, weight, bias, options.backend)


def _linear_shapes(
    options: Options, x: Tensor, weight: Tensor, *_: Tensor
) -> tuple[Sequence[int], Sequence[int]]:
    preact = (0,) if options.activation is None else (x.shape[0], weight.shape[0])
    return (x.shape[0], activated_width("weight", weight, options)), preact


def _mlp_forward(
    options: Options,
    keep: bool,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    preact, hidden = gemm_act(addressable(x), w1.T, bias=b1, store_preact=keep, **options._asdict())
    return gemm(hidden, w2.T, bias=b2, backend=options.backend), preact


def _mlp_backward(
    options: Options, needs: Sequence[bool], grad: Tensor, preact: Tensor, *tensors: Tensor
) -> Gradients:
    x, w1, b1, w2, b2 = tensors
    grad = addressable(grad)
    dpreact = hidden = None
    if any(needs[:3]):
        dpreact, hidden, _ = gemm_dact(grad, w2, preact, **options._asdict())
    elif needs[3]:
        hidden = activate(preact, **options._asdict())
    second = _projection_gradients((False, *needs[3:]), grad, hidden, w2, b2, options.backend)
    del hidden  # before the remaining gradients are allocated
    return *_projection_gradients(needs, dpreact, x, w1, b1, options.backend), *second[1:]


def _mlp_shapes(
    options: Options, x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor
) -> tuple[Sequence[int], Sequence[int]]:
    return (x.shape[0], w2.shape[0]), (x.shape[0], w1.shape[0])


_linear = differentiable("linear", _linear_forward, _linear_backward, _linear_shapes)
_mlp = differentiable("mlp", _mlp_forward, _mlp_backward, _mlp_shapes)
