"""The backward pass that `linear`, `mlp` and `moe` share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS

from .layer import LayerInputs, Planner
from .projection import (
    DENSE,
    Groups,
    plan_activation_gradient,
    plan_addressable,
    plan_input_gradient,
    plan_weight_gradient,
)


def bias_gradient(
    light: Any, grad: Tensor, bias: Tensor, groups: Groups, scale: Tensor | None = None
) -> Tensor:
    if groups is DENSE:
        return grad.sum(0, dtype=torch.promote_types(grad.dtype, bias.dtype)).to(bias.dtype)
    return torch.empty_like(bias).copy_(light.group_sums(grad, groups.extents, groups.a_idx, scale))


def plan_first_gradients(
    planner: Planner, example: LayerInputs, needs: LayerInputs
) -> Callable[..., tuple[Any, Any, Any]]:
    """``(dpreact, inputs, groups, rows) ->`` the gradients of x, w1 and b1.

    `rows` is routing's, or None if x is not gathered.
    """
    light, dgrad = planner.light, plan_input_gradient(planner, example.w1)
    wgrad = plan_weight_gradient(planner, gathers_x=planner.routed)
    addressable = needs.w1 and plan_addressable(example.x, either_major=not planner.grouped)

    def run(dpreact: Tensor, t: LayerInputs, groups: Groups, rows: Any) -> tuple[Any, Any, Any]:
        in_order = groups if rows is None else Groups(groups.extents, groups.table)
        db1, dx = bias_gradient(light, dpreact, t.b1, in_order) if needs.b1 else None, None
        if needs.x:  # before w1's gradient exists, since this may have the larger temporary
            dx = dgrad(dpreact, t.w1_parts, in_order)
            if rows is not None:
                dx = light.combine(dx, rows, None)
            elif groups is not DENSE:
                light.zero_outside(dx, groups.extents)
        dw1 = wgrad(dpreact, addressable(t.x), t.w1, t.w1_main, groups) if needs.w1 else None
        return dx, dw1, db1

    return run


def plan_mlp_gradients(
    planner: Planner, example: LayerInputs, needs: LayerInputs
) -> Callable[..., tuple[Any, ...]]:
    """The backward of ``alpha * (scale * act(preact)) @ w2.T``, and of what made preact.

    ``(grad, inputs, preact, groups, rows, scale, alpha) ->`` the gradients of x, w1, b1 and w2,
    and that of `scale` in fp32.
    """
    light, first = planner.light, plan_first_gradients(planner, example, needs)
    dact, wgrad = plan_activation_gradient(planner, example.w2), plan_weight_gradient(planner)
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave
    through_w2 = needs.x or needs.w1 or needs.b1 or needs.topk_weights or needs.row_scale

    def run(
        grad: Tensor,
        t: LayerInputs,
        preact: Tensor,
        groups: Groups,
        rows: Any,
        scale: Any,
        alpha: Any,
    ) -> tuple[Any, ...]:
        dpreact = hidden = dscale = None
        if through_w2:
            dpreact, hidden, dscale = dact(grad, t.w2_parts, preact, groups, scale, alpha)
        elif needs.w2:
            hidden = light.activation(preact, *gating)
            hidden = hidden if scale is None else hidden.mul_(scale[:, None])
        dw2 = wgrad(grad, hidden, t.w2, t.w2_main, groups, alpha) if needs.w2 else None
        del hidden  # before the remaining gradients are allocated
        return *first(dpreact, t, groups, rows), dw2, dscale

    return run
