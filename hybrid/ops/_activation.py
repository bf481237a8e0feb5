"""Activations on their own, forward and backward."""

from torch import Tensor

from hybrid._autograd import light
from hybrid._core.checks import check_activation, check_gate_width, check_shape, check_tensor
from hybrid._core.operands import FLOATS
from hybrid._plan.dispatch import light_backend
from hybrid.activation import Activation, activation_name


def activation(
    x: Tensor,
    activation: str | Activation | None,
    *,
    gate_interleave: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The activation of x (..., N), computed in fp32 and returned in x's dtype. Differentiable.

    A gated activation halves the width; `gate_interleave` is as in `gemm_act`.
    """
    name = activation_name(activation)
    _check(x, name, gate_interleave)
    return light.activation(x, name, gate_interleave, light_backend(x.device, backend))


def dactivation(
    grad: Tensor,
    x: Tensor,
    activation: str | Activation | None,
    *,
    gate_interleave: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The gradient of x, in x's dtype, given the gradient `grad` of ``ops.activation(x, ...)``."""
    name = activation_name(activation)
    shape = _check(x, name, gate_interleave)
    check_tensor("grad", grad, FLOATS, x.device)
    check_shape("grad", grad, shape)
    return light.dactivation(grad, x, name, gate_interleave, light_backend(x.device, backend))


def _check(x: Tensor, name: str | None, gate_interleave: int | None) -> tuple[int, ...]:
    """The shape of the activation of x."""
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected at least one dimension")
    function = check_activation(name, gate_interleave)
    return *x.shape[:-1], check_gate_width("x", x.shape[-1], function, gate_interleave)
