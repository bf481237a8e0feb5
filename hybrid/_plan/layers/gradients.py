"""The backward pass that `linear`, `mlp` and `moe` share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS

from . import projection, recipe
from .layer import LayerInputs, Planner
from .projection import DENSE, Groups


def _products(planner: Planner) -> Any:
    """The module that plans backward's GEMMs."""
    return recipe if planner.options.recipe and planner.rows else projection


def bias_gradient(
    light: Any, grad: Tensor, bias: Tensor, groups: Groups, scale: Tensor | None = None
) -> Tensor:
    if groups is DENSE:
        return grad.sum(0, dtype=torch.promote_types(grad.dtype, bias.dtype)).to(bias.dtype)
    return torch.empty_like(bias).copy_(light.group_sums(grad, groups.extents, groups.a_idx, scale))


class _FirstWeight:
    """The steps that concern w1 and b1, or one half of each."""

    def __init__(self, planner: Planner, example: LayerInputs, needs: LayerInputs) -> None:
        products, self._light, self._needs = _products(planner), planner.light, needs
        self._operand = products.plan_gradient_operand(planner, needs.x, needs.w1)
        self._dgrad = products.plan_input_gradient(planner, example.w1)
        self._wgrad = products.plan_weight_gradient(planner, gathers_x=planner.routed)

    def through(self, dpreact: Any, t: LayerInputs, groups: Groups, dx: Any) -> tuple[Any, ...]:
        """`dpreact` as the GEMMs take it, `dx` plus this weight's share, and b1's gradient."""
        db1 = bias_gradient(self._light, dpreact, t.b1, groups) if self._needs.b1 else None
        dpreact = self._operand(dpreact, groups)
        return dpreact, self._dgrad(dpreact, t.w1_parts, groups, dx) if self._needs.x else None, db1

    def gradient(self, dpreact: Any, x: Any, t: LayerInputs, groups: Groups) -> Tensor | None:
        return self._wgrad(dpreact, x, t.w1, t.w1_main, groups) if self._needs.w1 else None


def plan_first_gradients(
    planner: Planner, example: LayerInputs, needs: LayerInputs
) -> Callable[..., tuple[Any, ...]]:
    """``(dpreact, inputs, groups, rows) ->`` the gradients of x, w1 and b1, and of any up halves.

    `rows` is routing's, or None if x is not gathered.
    """
    light, first = planner.light, _FirstWeight(planner, example, needs)
    up = example.w1_up is not None and _FirstWeight(planner, example.up_half, needs.up_half)
    trained = needs.w1 or needs.w1_up
    operand = trained and _products(planner).plan_input_operand(planner, example.x)

    def run(dpreact: Any, t: LayerInputs, groups: Groups, rows: Any) -> tuple[Any, ...]:
        in_order = groups if rows is None else Groups(groups.extents, groups.table)
        if up:
            (dpreact, dup), t_up = dpreact.chunk(2, 1), t.up_half
        dpreact, dx, db1 = first.through(dpreact, t, in_order, None)
        if up:
            dup, dx, db1_up = up.through(dup, t_up, in_order, dx)
        # Before w1's gradient exists, since dx may be the larger temporary.
        if needs.x and rows is not None:
            dx = light.combine(dx, rows, None)
        elif needs.x and groups is not DENSE:
            light.zero_outside(dx, groups.extents)
        x = operand(t.x, dpreact if needs.w1 else dup, groups) if operand else None
        dw1 = first.gradient(dpreact, x, t, groups)
        return dx, dw1, db1, (up.gradient(dup, x, t_up, groups), db1_up) if up else ()

    return run


def plan_mlp_gradients(
    planner: Planner, example: LayerInputs, needs: LayerInputs
) -> Callable[..., tuple[Any, ...]]:
    """The backward of ``alpha * (scale * act(preact)) @ w2.T``, and of what made preact.

    ``(grad, inputs, preact, groups, rows, scale, alpha) ->`` what `plan_first_gradients` gives,
    w2's gradient, and that of `scale` in fp32.
    """
    light, first = planner.light, plan_first_gradients(planner, example, needs)
    through_w2 = any(needs._replace(w2=False, b2=False, w2_main=False))
    products = _products(planner)
    operand = products.plan_gradient_operand(planner, through_w2, needs.w2)
    dact = products.plan_activation_gradient(planner, example.w2, needs)
    wgrad = products.plan_weight_gradient(planner)
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave

    def run(
        grad: Any,
        t: LayerInputs,
        preact: Tensor,
        groups: Groups,
        rows: Any,
        scale: Any,
        alpha: Any,
    ) -> tuple[Any, ...]:
        grad, dpreact, hidden, dscale = operand(grad, groups), None, None, None
        if through_w2:
            dpreact, hidden, dscale = dact(grad, t.w2_parts, preact, groups, scale, alpha)
        elif needs.w2:
            hidden = light.activation(preact, *gating)
            hidden = hidden if scale is None else hidden.mul_(scale[:, None])
        dw2 = wgrad(grad, hidden, t.w2, t.w2_main, groups, alpha) if needs.w2 else None
        del grad, hidden  # before the remaining gradients are allocated
        found = first(dpreact, t, groups, rows) if through_w2 else (None, None, None, ())
        return *found, dw2, dscale

    return run
