"""Ties a layer's planned passes to autograd and to torch.library.

Eager calls run the passes directly. Compiled code runs each as one opaque operator, so it launches
the same kernels and keeps the same tensors.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid._core.call import value_shape
from hybrid._core.torch_internals import direct_apply
from hybrid._plan.dispatch import Decision
from hybrid._plan.layers.dry_run import DryRun
from hybrid._plan.layers.layer import (
    COMMON,
    PAIRED,
    PER_TOKEN,
    Layer,
    LayerInputs,
    LayerOptions,
    as_inputs,
)
from hybrid._plan.layers.run import run_backward, run_forward
from hybrid._plan.layers.weight_cache import in_operator

from . import main_grad
from .autocast import autocast_disabled
from .library import define_op, options_schema, tensors_schema
from .modes import first_order_only, needs_grad, plain_eager, traced

_CALL_SCHEMA = f"{options_schema(LayerOptions)}, {tensors_schema(LayerInputs._fields)}"
_INPUTS = len(LayerInputs._fields)
_NOT_SAVED = dict.fromkeys(["extents", *main_grad.FIELDS.values()])


class Differentiable(NamedTuple):
    """A layer, and the ways to call it.

    Attributes:
        apply: ``(options, *tensors)``, for a plain eager call that autograd must record.
        apply_over_rows: the same for a dense layer on x (..., H).
        call: ``(options, inputs)``, for any call.
    """

    layer: Layer
    apply: Callable[..., Tensor]
    apply_over_rows: Callable[..., Tensor]
    call: Callable[[LayerOptions, LayerInputs], Tensor]


def _to_call(arguments: Sequence[Any]) -> tuple[LayerOptions, LayerInputs]:
    return LayerOptions._make(arguments[:-_INPUTS]), LayerInputs._make(arguments[-_INPUTS:])


def _flops(options: LayerOptions, inputs: LayerInputs, tokens: int) -> list[int]:
    """Those of one product with w1, and with w2."""
    rows = options.sorted_rows
    if rows is None:
        rows = tokens * (1 if inputs.topk_weights is None else inputs.topk_weights.shape[1])
    first = inputs.preact_width * value_shape(inputs.w1, options.w1_format, -1)[-1]
    second = 0 if inputs.w2 is None else prod(value_shape(inputs.w2, options.w2_format, -1)[-2:])
    return [2 * rows * first, 2 * rows * second]


def _define_forward(layer: Layer) -> Any:
    def run(keep: bool, *call: Any) -> list[Tensor]:
        options, inputs = _to_call(call)
        main_grad.remember(inputs)
        with in_operator():
            return list(run_forward(layer, options, inputs, keep))

    def fake(keep: bool, *call: Any) -> list[Tensor]:
        options, inputs = _to_call(call)
        results = layer.results(options, inputs)[: None if keep else 1]
        return [inputs.x.new_empty(shape, dtype=dtype) for shape, dtype in results]

    def steps(keep: bool, *call: Any) -> list[Decision]:
        options, inputs = _to_call(call)
        planner = DryRun(options, inputs, inputs.x)
        layer.plan_forward(planner, inputs, keep)(options, inputs)
        return planner.steps

    def flops(keep: bool, *call: Any) -> int:
        options, inputs = _to_call(call)
        return sum(_flops(options, inputs, prod(inputs.x.shape[:-1])))

    return define_op(
        layer.name, run, fake, f"(bool keep, {_CALL_SCHEMA}) -> Tensor[]", steps, flops
    )


def _define_backward(layer: Layer) -> Any:
    """An operator returns only tensors, so its gradients are a dense list."""

    def run(needs: list[bool], grad: Tensor, kept: list[Tensor], *call: Any) -> list[Tensor]:
        options, inputs = _to_call(call)
        with autocast_disabled(grad.device), in_operator():
            grads = main_grad.run_backward(layer, options, inputs, grad, kept, tuple(needs), True)
        return [gradient for gradient in grads if gradient is not None]

    def fake(needs: list[bool], grad: Tensor, kept: list[Tensor], *call: Any) -> list[Tensor]:
        options, inputs = _to_call(call)
        x = grad.new_empty(grad.shape[0], value_shape(inputs.w1, options.w1_format, -1)[-1])
        named = zip(inputs._fields, inputs._replace(x=x), main_grad.returned(needs), strict=True)
        return [
            t.new_empty(t.shape) if name in PER_TOKEN else torch.empty_like(t)
            for name, t, returned in named
            if returned
        ]

    def steps(needs: list[bool], grad: Tensor, kept: list[Tensor], *call: Any) -> list[Decision]:
        options, inputs = _to_call(call)
        planner = DryRun(options, inputs, grad)
        layer.plan_backward(planner, inputs, grad, LayerInputs._make(needs))(grad, inputs, kept)
        return planner.steps

    def flops(wanted: list[bool], grad: Tensor, kept: list[Tensor], *call: Any) -> int:
        (options, inputs), needs = _to_call(call), LayerInputs._make(wanted)
        first, second = _flops(options, inputs, grad.shape[0])
        through_w2 = needs.x or any(n.w1 or n.b1 for n in (needs, needs.up_half)) or needs.row_scale
        halves = 1 if inputs.w1_up is None else 2
        of_w1 = first // halves * (needs.w1 + needs.w1_up)
        return first * needs.x + of_w1 + second * (through_w2 + needs.w2)

    schema = f"(bool[] needs, Tensor grad, Tensor[] kept, {_CALL_SCHEMA}) -> Tensor[]"
    return define_op(f"{layer.name}_backward", run, fake, schema, steps, flops)


def _save(ctx: Any, options: LayerOptions, tensors: tuple[Any, ...], kept: Sequence[Any]) -> None:
    x, weights, ids, w1, b1, w2, b2 = tensors[:COMMON]
    rest, held = tensors[COMMON:], None
    if len(tensors) > PAIRED:
        inputs = as_inputs(tensors)
        rest, held = inputs._replace(**_NOT_SAVED)[COMMON : len(tensors)], main_grad.held(inputs)
    ctx.call = options, len(tensors), x.dtype, held
    ctx.set_materialize_grads(False)  # or autograd fills gradients of what is kept with zeros
    if not (w1.requires_grad or (rest and rest[0] is not None and rest[0].requires_grad)):
        x = None  # only the gradients of w1 and w1_up need it
    ctx.save_for_backward(x, weights, None if b2 is None else ids, w1, b1, w2, b2, *rest, *kept)


def differentiable(layer: Layer) -> Differentiable:
    """Also defines ``hybrid::name`` and its backward."""
    forward_op, backward_op = _define_forward(layer), _define_backward(layer)

    def gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (options, count, dtype, held), wanted = ctx.call, ctx.needs_input_grad
        if grad is None:
            return (None,) * len(wanted)
        first_order_only(layer.name, grad)
        others, needs, saved = (None,) * (len(wanted) - count), wanted[-count:], ctx.saved_tensors
        tensors, kept = saved[:count], saved[count:]
        if options.out_dtype:
            grad = grad.to(dtype)
        if not held and plain_eager((grad, *saved)) is not None and not grad.is_meta:
            return others + run_backward(layer, options, tensors, grad, kept, needs)[:count]
        inputs = main_grad.restored(as_inputs(tensors), held or {})
        needs = tuple(map(bool, as_inputs(needs)))
        if traced(grad, *saved) or grad.is_meta:
            found = iter(backward_op(list(needs), grad, list(kept), *options, *inputs))
            grads = tuple(next(found) if need else None for need in main_grad.returned(needs))
        else:
            with autocast_disabled(grad.device):
                grads = main_grad.run_backward(layer, options, inputs, grad, kept, needs, False)
        return others + grads[:count]

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: LayerOptions, *tensors: Any) -> Tensor:
            out, *kept = run_forward(layer, options, tensors, True)
            _save(ctx, options, tensors, kept)
            return out

        backward = staticmethod(gradients)  # type: ignore[assignment]

    class OverRows(torch.autograd.Function):
        """Views outside a function would be two more nodes, each as slow as a launch."""

        @staticmethod
        def forward(ctx: Any, options: LayerOptions, x: Tensor, *others: Any) -> Tensor:
            rows = x.flatten(0, -2)
            out, *kept = run_forward(layer, options, (rows, *others), True)
            # As a saved view, `rows` would get a misleading error if x were changed in place.
            _save(ctx, options, (rows.detach(), *others), kept)
            return out.resize_(*x.shape[:-1], out.shape[1])  # a view could not be changed in place

        @staticmethod
        def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
            _, dx, *others = gradients(ctx, grad if grad is None else grad.flatten(0, -2))
            return None, dx if dx is None else dx.view(*grad.shape[:-1], dx.shape[1]), *others

    def setup_context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        keep, *call = inputs
        ctx.mark_non_differentiable(*output[1:])
        # A graph that was traced on inputs with no gradient may be trained later.
        _save(ctx, *_to_call(call), (output if keep else forward_op(True, *call))[1:])

    torch.library.register_autograd(
        forward_op, lambda ctx, grads: gradients(ctx, grads[0]), setup_context=setup_context
    )

    apply = direct_apply(Function)

    def call(options: LayerOptions, inputs: LayerInputs) -> Tensor:
        keep = plain_eager(inputs)
        if keep is not None and not inputs.x.is_meta:
            return (
                apply(options, *inputs) if keep else run_forward(layer, options, inputs, False)[0]
            )
        keep = needs_grad(*inputs)
        if traced(*inputs) or inputs.x.is_meta:
            layer.check(options, inputs)
            return forward_op(keep, *options, *inputs)[0]
        if keep:
            return Function.apply(options, *inputs)
        return run_forward(layer, options, inputs, False)[0]

    return Differentiable(layer, apply, direct_apply(OverRows), call)
