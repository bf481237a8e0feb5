"""The passes of `linear` and `mlp`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS

from .few_tokens import plan_few_tokens
from .layer import Backward, Forward, LayerInputs, LayerOptions, Planner
from .projection import (
    DENSE,
    plan_activated_projection,
    plan_activation_gradient,
    plan_addressable,
    plan_input,
    plan_input_gradient,
    plan_output_gradient,
    plan_projection,
    plan_weight_gradient,
)


def plan_linear(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    prepare, dtype = plan_input(planner, example.x, either_major=True), example.x.dtype
    if planner.options.activation is None:
        plain = plan_projection(planner, dtype, example.w1, planner.options.w1_format)
        return lambda _, t: (plain(prepare(t.x), (t.w1, t.w1_scales, t.w1_global), t.b1, DENSE),)
    project = plan_activated_projection(planner, dtype, example.w1, keep, None)

    def forward(_: LayerOptions, t: LayerInputs) -> Any:
        preact, post = project(prepare(t.x), (t.w1, t.w1_scales, t.w1_global), t.b1, DENSE)
        return (post[0], preact) if keep else post[:1]

    return forward


def plan_mlp(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    if few_tokens := plan_few_tokens(planner, example, keep):
        return few_tokens
    options, dtype = planner.options, example.x.dtype
    prepare = plan_input(planner, example.x, either_major=True)
    up = plan_activated_projection(planner, dtype, example.w1, keep, options.activation_format)
    down = plan_projection(planner, dtype, example.w2, options.w2_format)

    def forward(_: LayerOptions, t: LayerInputs) -> Any:
        preact, hidden = up(prepare(t.x), (t.w1, t.w1_scales, t.w1_global), t.b1, DENSE)
        out = down(hidden, (t.w2, t.w2_scales, t.w2_global), t.b2, DENSE)
        return (out, preact) if keep else (out,)

    return forward


def _bias_gradient(grad: Tensor, bias: Tensor) -> Tensor:
    return grad.sum(0, dtype=torch.promote_types(grad.dtype, bias.dtype)).to(bias.dtype)


def _plan_first_gradients(
    planner: Planner, example: LayerInputs, needs: LayerInputs
) -> Callable[..., LayerInputs]:
    """``(dpreact, inputs, **others) ->`` the gradients, with those of x, w1 and b1 added."""
    dgrad, wgrad = plan_input_gradient(planner), plan_weight_gradient(planner)
    addressable = needs.w1 and plan_addressable(example.x, either_major=True)

    def run(dpreact: Tensor, t: LayerInputs, dw2: Any = None, db2: Any = None) -> LayerInputs:
        return LayerInputs(
            x=dgrad(dpreact, t.w1, DENSE) if needs.x else None,
            w1=wgrad(dpreact, addressable(t.x), t.w1, DENSE) if needs.w1 else None,
            b1=_bias_gradient(dpreact, t.b1) if needs.b1 else None,
            w2=dw2,
            b2=db2,
        )

    return run


def plan_linear_backward(
    planner: Planner, example: LayerInputs, example_grad: Tensor, needs: LayerInputs
) -> Backward:
    gradients, light = _plan_first_gradients(planner, example, needs), planner.light
    if planner.options.activation is None:
        addressable = plan_output_gradient(planner, example_grad, example.w1)
        return lambda grad, t, kept: gradients(addressable(grad), t)
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave
    return lambda grad, t, kept: gradients(light.dactivation(grad, kept[0], *gating), t)


def plan_mlp_backward(
    planner: Planner, example: LayerInputs, example_grad: Tensor, needs: LayerInputs
) -> Backward:
    addressable, light = plan_output_gradient(planner, example_grad, example.w2), planner.light
    dact, wgrad = plan_activation_gradient(planner), plan_weight_gradient(planner)
    gradients = _plan_first_gradients(planner, example, needs)
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave

    def backward(grad: Tensor, t: LayerInputs, kept: Sequence[Tensor]) -> LayerInputs:
        grad, dpreact, hidden = addressable(grad), None, None
        if needs.x or needs.w1 or needs.b1:
            dpreact, hidden, _ = dact(grad, t.w2, kept[0], DENSE, None, 1.0)
        elif needs.w2:
            hidden = light.activation(kept[0], *gating)
        dw2 = wgrad(grad, hidden, t.w2, DENSE) if needs.w2 else None
        del hidden  # before the remaining gradients are allocated
        return gradients(dpreact, t, dw2, _bias_gradient(grad, t.b2) if needs.b2 else None)

    return backward
