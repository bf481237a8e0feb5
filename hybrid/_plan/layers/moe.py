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

from hybrid._backends.torch.routing import local_ids
from hybrid._core.memory import empty_matrix, empty_vector
from hybrid._core.problem import table_size

from .dense import plan_projections
from .few_tokens import plan_few_tokens
from .gradients import bias_gradient, plan_mlp_gradients
from .layer import Backward, Forward, LayerInputs, LayerOptions, Planner, as_inputs
from .pairs import with_alike_halves
from .projection import Groups, plan_addressable, shares_scales
from .recipe import with_recipe


@with_recipe
@with_alike_halves
def plan_moe(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    if few_tokens := plan_few_tokens(planner, example, keep):
        return few_tokens
    light, experts, zeroes_x = planner.light, example.w1.shape[0], shares_scales(planner)
    project, size = plan_projections(planner, example, keep, None), table_size(experts)

    def forward(options: LayerOptions, t: LayerInputs) -> Any:
        table, out = empty_vector(t.x, size, torch.int32), t.out
        cu_seqlens, a_idx, rows = light.route(t.topk_ids, experts, table, t.expert_map)
        if options.sorted_rows is not None:
            a_idx = a_idx[: options.sorted_rows]
        if zeroes_x:
            t = t._replace(x=t.x.masked_fill((rows < 0).all(1, keepdim=True), 0))
        gathered = Groups(cu_seqlens, table, a_idx)
        y, preact = project(t, gathered, None)
        if out is None and options.out_dtype:
            out = empty_matrix(y, rows.shape[0], y.shape[1], options.out_dtype)
        out = light.combine(y, rows, t.topk_weights.contiguous(), out)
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
    by_rows = plan_addressable(example_grad, either_major=False)
    gradients = plan_mlp_gradients(planner, example, needs)

    def backward(grad: Tensor, t: LayerInputs, kept: Sequence[Tensor]) -> LayerInputs:
        preact, rows, cu_seqlens, table, a_idx = kept
        grad, gathered = by_rows(grad), Groups(cu_seqlens, table, a_idx)
        scale = light.sort_weights(t.topk_weights.contiguous(), rows, a_idx.shape[0])
        row_scale, alpha, row_alpha = (
            _factored(scale, cu_seqlens) if factored else (scale, 1.0, 1.0)
        )
        dx, dw1, db1, up, dw2, dscale = gradients(grad, t, preact, gathered, rows, row_scale, alpha)
        db2 = bias_gradient(light, grad, t.b2, gathered, scale) if needs.b2 else None
        dweights = None
        if needs.topk_weights:
            dscale = dscale.div_(row_alpha) if factored else dscale
            dweights = _router_gradient(light, dscale, rows, grad, t)
        return as_inputs((dx, dweights, None, dw1, db1, dw2, db2, *up))

    return backward


def _router_gradient(
    light: Any, dscale: Tensor, rows: Tensor, grad: Tensor, t: LayerInputs
) -> Tensor:
    dtype = t.topk_weights.dtype
    if t.b2 is None:
        return light.unsort(dscale, rows, dtype)
    through_bias = light.bias_dots(grad, t.b2, local_ids(t.topk_ids, t.expert_map))
    return light.unsort(dscale, rows, torch.float32).add_(through_bias).to(dtype)


def _factored(scale: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` as a factor for each row and one for each expert, and the latter for each row.

    An activation times a small weight can underflow in fp16, and a loss scale does not reach it. So
    each expert's largest weight is taken out, to be applied in fp32. As a power of two, it changes
    no rounding.
    """
    rows = torch.arange(len(scale), dtype=cu_seqlens.dtype, device=scale.device)
    experts = torch.bucketize(rows, cu_seqlens[1:], right=True)  # one more holds the unused rows
    largest = scale.new_zeros(len(cu_seqlens)).scatter_reduce_(0, experts, scale.abs(), "amax")
    largest = largest.nan_to_num_(1.0).clamp_(2**-40, 1.0).log2_().ceil_().exp2_()
    by_row = largest[experts]
    return scale / by_row, largest[:-1], by_row
