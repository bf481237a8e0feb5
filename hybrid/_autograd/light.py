"""The light ops, which run directly unless something must see them as operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._plan import light
from hybrid._plan.dispatch import Decision, light_decision

from .library import define_op
from .modes import needs_grad, refuse_backward, refuse_batched, traced


def _light_op(run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """The first argument of `run` is a tensor, and the last is its backend."""

    def steps(first: Tensor, *rest: Any) -> list[Decision]:
        return [light_decision(run.__name__, rest[-1], first.device)]

    operator = define_op(run.__name__, run, fake, steps=steps)
    return lambda *args: (operator if traced(*args) else run)(*args)


def _empty_activation(x: Tensor, name: str | None, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if ACTIVATIONS[name].gated else 1))


def _empty_routing(topk_ids: Tensor, num_experts: int, backend: str) -> tuple[Tensor, ...]:
    shapes = ((num_experts + 1,), (topk_ids.numel(),), topk_ids.shape)
    return tuple(topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)


cu_seqlens = _light_op(
    light.cu_seqlens, lambda x, _: x.new_empty(x.shape[0] + 1, dtype=torch.int32)
)
route = _light_op(light.route, _empty_routing)
quantize = _light_op(light.quantize, light.empty_parts)
dequantize = _light_op(light.dequantize, light.empty_values)
swizzle_scales = _light_op(light.swizzle_scales, light.empty_swizzled)
unswizzle_scales = _light_op(
    light.unswizzle_scales, lambda x, rows, cols, *_: x.new_empty((*x.shape[:-5], rows, cols))
)
_activation = _light_op(light.activation, _empty_activation)
_dactivation = _light_op(light.dactivation, lambda grad, x, *_: x.new_empty(x.shape))


def activation(x: Tensor, *options: Any) -> Tensor:
    eager = needs_grad(x) and not traced(x)
    return _Activation.apply(x, *options) if eager else _activation(x, *options)


def dactivation(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not needs_grad(grad, x):
        return _dactivation(grad, x, *options)
    dx = _dactivation(grad.detach(), x.detach(), *options)
    return refuse_backward("ops.dactivation", dx, grad, x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    x, *ctx.options = inputs
    ctx.save_for_backward(x)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_batched(grad)
    return dactivation(grad, *ctx.saved_tensors, *ctx.options), None, None, None


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        return light.activation(*inputs)

    backward = staticmethod(_gradients)  # type: ignore[assignment]


torch.library.register_autograd("hybrid::activation", _gradients, setup_context=_save)
