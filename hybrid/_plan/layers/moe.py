"""The passes of `moe`.

Each (token, choice) pair is one row. Routing sorts the rows by expert, and writes the one schedule
table that all six GEMMs read. They gather tokens as they load them, and `combine` sums each token's
rows. Rows past the last expert's belong to skipped choices and reach nothing, so they stay as
they were allocated.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.formats import FORMATS
from hybrid._core.memory import empty_vector
from hybrid._core.problem import table_size

from .few_tokens import plan_few_tokens
from .layer import Backward, Forward, LayerInputs, LayerOptions, Planner
from .projection import (
    Groups,
    plan_activated_projection,
    plan_activation_gradient,
    plan_addressable,
    plan_input,
    plan_input_gradient,
    plan_projection,
    plan_weight_gradient,
)


def plan_moe(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    if few_tokens := plan_few_tokens(planner, example, keep):
        return few_tokens
    format, light, dtype = planner.options.activation_format, planner.light, example.x.dtype
    experts = example.w1.shape[0]
    prepare = plan_input(planner, example.x, either_major=False)
    up = plan_activated_projection(planner, dtype, example.w1, keep, format)
    down = plan_projection(planner, dtype, example.w2, planner.options.w2_format)
    shares_scales = format is not None and FORMATS[format].spans_rows

    def forward(options: LayerOptions, t: LayerInputs) -> Any:
        x, table = t.x, empty_vector(t.x, table_size(experts), torch.int32)
        cu_seqlens, a_idx, rows = light.route(t.topk_ids, experts, table)
        if options.sorted_rows is not None:
            a_idx = a_idx[: options.sorted_rows]
        if shares_scales:  # a token with no expert may hold anything, and must not reach them
            x = x.masked_fill((rows < 0).all(1, keepdim=True), 0)
        gathered = Groups(cu_seqlens, table, a_idx)
        preact, hidden = up(prepare(x), (t.w1, t.w1_scales, t.w1_global), t.b1, gathered)
        y = down(hidden, (t.w2, t.w2_scales, t.w2_global), t.b2, Groups(cu_seqlens, table))
        del hidden
        out = light.combine(y, rows, t.topk_weights.contiguous())
        return (out, preact, rows, *gathered) if keep else (out,)

    return forward


def plan_moe_backward(
    planner: Planner, example: LayerInputs, example_grad: Tensor, needs: LayerInputs
) -> Backward:
    """A row's output is ``scale * (act(preact) @ w2.T + b2)``.

    With the scale moved onto the activation, the GEMMs gather the gradient as it is, and the
    scale's own gradient needs no expert's output.
    """
    light, factored = planner.light, example_grad.dtype is torch.float16
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave
    grad_by_rows = plan_addressable(example_grad, either_major=False)
    x_by_rows = needs.w1 and plan_addressable(example.x, either_major=False)
    dact, dgrad = plan_activation_gradient(planner), plan_input_gradient(planner)
    wgrad1, wgrad2 = plan_weight_gradient(planner, transposed=True), plan_weight_gradient(planner)

    def backward(grad: Tensor, t: LayerInputs, kept: Sequence[Tensor]) -> LayerInputs:
        preact, rows, cu_seqlens, table, a_idx = kept
        grad, gathered = grad_by_rows(grad), Groups(cu_seqlens, table, a_idx)
        scale = light.sort_weights(t.topk_weights.contiguous(), rows, a_idx.shape[0])
        row_scale, alpha, row_alpha = (
            _factored(scale, cu_seqlens) if factored else (scale, 1.0, 1.0)
        )
        found: dict[str, Tensor] = {}
        hidden = None
        if needs.x or needs.w1 or needs.b1 or needs.topk_weights:
            dpreact, hidden, dscale = dact(grad, t.w2, preact, gathered, row_scale, alpha)
        elif needs.w2:
            hidden = light.activation(preact, *gating).mul_(row_scale[:, None])
        if needs.w2:
            found["w2"] = wgrad2(grad, hidden, t.w2, gathered, alpha)
        del hidden
        if needs.b2:
            sums = light.group_sums(grad, cu_seqlens, a_idx, scale)
            found["b2"] = torch.empty_like(t.b2).copy_(sums)
        if needs.topk_weights:
            dscale = dscale.div_(row_alpha) if factored else dscale
            found["topk_weights"] = _router_gradient(light, dscale, rows, grad, t)
        if needs.b1:
            sums = light.group_sums(dpreact, cu_seqlens, None, None)
            found["b1"] = torch.empty_like(t.b1).copy_(sums)
        if needs.x:  # before w1's gradient exists, since this has the larger temporary
            found["x"] = light.combine(dgrad(dpreact, t.w1, Groups(cu_seqlens, table)), rows, None)
        if needs.w1:
            found["w1"] = wgrad1(x_by_rows(t.x), dpreact, t.w1, gathered)
        return LayerInputs(**found)

    return backward


def _router_gradient(
    light: Any, dscale: Tensor, rows: Tensor, grad: Tensor, t: LayerInputs
) -> Tensor:
    dtype = t.topk_weights.dtype
    if t.b2 is None:
        return light.unsort(dscale, rows, dtype)
    through_bias = light.bias_dots(grad, t.b2, t.topk_ids)
    return light.unsort(dscale, rows, torch.float32).add_(through_bias).to(dtype)


def _factored(scale: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` as a factor for each row and one for each expert, and the latter for each row.

    An activation times a small weight can underflow in fp16, and a loss scale does not reach it. So
    each expert's largest weight is taken out, to be applied in fp32.
    """
    rows = torch.arange(len(scale), dtype=cu_seqlens.dtype, device=scale.device)
    experts = torch.bucketize(rows, cu_seqlens[1:], right=True)  # one more holds the unused rows
    largest = scale.new_zeros(len(cu_seqlens)).scatter_reduce_(0, experts, scale.abs(), "amax")
    largest = largest.nan_to_num_(1.0).clamp_(2**-40, 1.0)
    by_row = largest[experts]
    return scale / by_row, largest[:-1], by_row
