"""The light ops, which run directly unless something must see them as operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._plan import light
from hybrid._plan.dispatch import Decision, light_decision

from .library import define_op
from .modes import first_order_only, needs_grad, refuse_backward, refuse_batched, traced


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
_combine = _light_op(light.combine, lambda y, rows, *_: y.new_empty(rows.shape[0], y.shape[1]))
_spread = _light_op(light.spread, lambda x, rows, weights, count, _: x.new_empty(count, x.shape[1]))
_row_dots = _light_op(
    light.row_dots, lambda x, y, rows, _: x.new_empty(rows.shape, dtype=torch.float32)
)
_activation = _light_op(light.activation, _empty_activation)
_dactivation = _light_op(light.dactivation, lambda grad, x, *_: x.new_empty(x.shape))


def _differentiable(
    run: Callable[..., Tensor], call: Callable[..., Tensor], save: Any, gradients: Any
) -> Callable[..., Tensor]:
    """Gives the light op `call`, which wraps `run`, its backward."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            save(ctx, inputs)
            return run(*inputs)

        backward = staticmethod(gradients)

    torch.library.register_autograd(f"hybrid::{run.__name__}", gradients, setup_context=save)

    def apply(*args: Any) -> Tensor:
        return Function.apply(*args) if needs_grad(*args) and not traced(*args) else call(*args)

    return apply


def dactivation(grad: Tensor, x: Tensor, *options: Any) -> Tensor:
    if not needs_grad(grad, x):
        return _dactivation(grad, x, *options)
    dx = _dactivation(grad.detach(), x.detach(), *options)
    return refuse_backward("ops.dactivation", dx, grad, x)


def _save_activation(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    x, *ctx.options = inputs
    ctx.save_for_backward(x)


def _activation_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    refuse_batched(grad)
    return dactivation(grad, *ctx.saved_tensors, *ctx.options), None, None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    y, rows, weights, ctx.backend = inputs
    ctx.count = y.shape[0]
    ctx.save_for_backward(y if ctx.needs_input_grad[2] else None, rows, weights)


def _combine_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first_order_only("combine", grad)
    y, rows, weights = ctx.saved_tensors
    dy = _spread(grad, rows, weights, ctx.count, ctx.backend) if ctx.needs_input_grad[0] else None
    dweights = None if y is None else _row_dots(grad, y, rows, ctx.backend).to(weights.dtype)
    return dy, None, dweights, None


activation = _differentiable(light.activation, _activation, _save_activation, _activation_gradients)
combine = _differentiable(light.combine, _combine, _save_combine, _combine_gradients)
