"""Activations on their own, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from ..activations import ACTIVATIONS
from ..dispatch import light_backend
from ._checks import FLOATS, check_activation, check_gate_width, check_shape, check_tensor
from ._light import run_light
from ._modes import needs_grad, refuse_backward, refuse_batched, traced


def activation(
    x: Tensor,
    activation: str | None,
    *,
    gate_interleave: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The activation of x (..., N), computed in fp32 and returned in x's dtype. Differentiable.

    A gated activation halves the width; `gate_interleave` is as in `gemm_act`.
    """
    _check(x, activation, gate_interleave)
    arguments = (x, activation, gate_interleave, light_backend(x.device, backend))
    if traced(x):
        return _registered_forward(*arguments)
    return _Differentiable.apply(*arguments) if needs_grad(x) else _forward(*arguments)


def dactivation(
    grad: Tensor,
    x: Tensor,
    activation: str | None,
    *,
    gate_interleave: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The gradient of x, in x's dtype, given the gradient `grad` of ``ops.activation(x, ...)``."""
    shape = _check(x, activation, gate_interleave)
    check_tensor("grad", grad, FLOATS, x.device)
    check_shape("grad", grad, shape)
    run = _registered_backward if traced(grad, x) else _backward
    options = (activation, gate_interleave, light_backend(x.device, backend))
    if not needs_grad(grad, x):
        return run(grad, x, *options)
    return refuse_backward("ops.dactivation", run(grad.detach(), x.detach(), *options), grad, x)


def _check(x: Tensor, name: str | None, gate_interleave: int | None) -> tuple[int, ...]:
    """The shape of the activation of x."""
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected at least one dimension")
    function = check_activation(name, gate_interleave)
    return *x.shape[:-1], check_gate_width("x", x.shape[-1], function, gate_interleave)


def _forward(x: Tensor, name: str | None, gate_interleave: int | None, backend: str) -> Tensor:
    return run_light(backend, "activation", x.resolve_neg(), ACTIVATIONS[name], gate_interleave)


def _backward(
    grad: Tensor, x: Tensor, name: str | None, gate_interleave: int | None, backend: str
) -> Tensor:
    grad, x = grad.resolve_neg(), x.resolve_neg()  # kernels read memory, not values
    return run_light(backend, "dactivation", grad, x, ACTIVATIONS[name], gate_interleave)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.activation, ctx.gate_interleave, ctx.backend = inputs
    ctx.save_for_backward(x)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_batched(grad)
    (x,) = ctx.saved_tensors
    dx = dactivation(
        grad, x, ctx.activation, gate_interleave=ctx.gate_interleave, backend=ctx.backend
    )
    return dx, None, None, None


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _forward(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_gradients)  # type: ignore[assignment]


_registered_forward = torch.library.custom_op("hybrid::activation", _forward, mutates_args=())
_registered_forward.register_fake(
    lambda x, name, gate_interleave, backend: x.new_empty(_check(x, name, gate_interleave))
)
_registered_forward.register_autograd(_gradients, setup_context=_save)
_registered_backward = torch.library.custom_op("hybrid::dactivation", _backward, mutates_args=())
_registered_backward.register_fake(lambda grad, x, *options: x.new_empty(x.shape))
