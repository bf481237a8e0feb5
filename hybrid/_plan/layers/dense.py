"""The passes of `linear` and `mlp`. Their rows may come sorted by expert."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.checks import check_offsets, check_range
from hybrid._core.memory import empty_vector
from hybrid._core.problem import table_size
from hybrid._core.settings import checking_indices
from hybrid._core.torch_internals import is_fake

from .few_tokens import plan_few_tokens
from .gradients import bias_gradient, plan_first_gradients, plan_mlp_gradients
from .layer import Backward, Forward, LayerInputs, LayerOptions, Planner, as_inputs
from .pairs import with_alike_halves
from .projection import (
    DENSE,
    Groups,
    plan_activated_projection,
    plan_input,
    plan_output_gradient,
    plan_projection,
    shares_scales,
)
from .recipe import with_recipe


@with_recipe
def plan_linear(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    options, prepare = planner.options, plan_input(planner, example.x)
    if options.activation is None:
        formats = options.x_format or options.activation_format, options.w1_format
        plain = plan_projection(planner, options.out_dtype or planner.dtype, example.w1, *formats)

        def run(t: LayerInputs, groups: Groups, out: Tensor | None) -> tuple[Tensor]:
            return (plain(prepare(t), t.w1_parts, t.b1, groups, out),)

        if planner.grouped:  # for `grouped_mm`
            return _plan_ragged(planner, run, keep)
        return lambda _, t: (plain(prepare(t), t.w1_parts, t.b1, DENSE, t.out),)
    project = plan_activated_projection(planner, len(example.w1), keep, None, options.out_dtype)

    def forward(_: LayerOptions, t: LayerInputs) -> Any:
        preact, post = project(prepare(t), t, DENSE, t.out)
        return (post[0], preact) if keep else post[:1]

    return forward


def plan_projections(
    planner: Planner, example: LayerInputs, keep: bool, out_dtype: torch.dtype | None
) -> Callable[..., tuple[Tensor, Any]]:
    """An MLP's two GEMMs: ``(inputs, groups, out or None) -> out, preactivation if keep``."""
    prepare, format = plan_input(planner, example.x), planner.options.activation_format
    up = plan_activated_projection(planner, example.preact_width, keep, format)
    # Each masked GEMM makes its own table, in a launch that can also zero rows.
    zero_padding = ("out",) if planner.masked and example.out is None else ()
    formats = format, planner.options.w2_format
    down = plan_projection(planner, out_dtype or planner.dtype, example.w2, *formats, zero_padding)

    def run(t: LayerInputs, groups: Groups, out: Tensor | None) -> tuple[Tensor, Any]:
        preact, hidden = up(prepare(t), t, groups, None)
        in_order = groups if groups.a_idx is None else Groups(groups.extents, groups.table)
        return down(hidden, t.w2_parts, t.b2, in_order, out), preact

    return run


def live_rows(grouping: str, extents: Tensor, count: int) -> Tensor:
    """Whether each of `count` rows, or of each expert's, lies in a group, as a column."""
    rows = torch.arange(count, device=extents.device)[:, None]
    if grouping == "masked_m":
        return rows < extents[:, None, None]
    return (rows >= extents[0]) & (rows < extents.max())


def _plan_ragged(planner: Planner, project: Callable[..., Any], keep: bool) -> Forward:
    """`project` is like `plan_projections`. What it keeps is followed by the `Groups`."""
    light, zeroes_x = planner.light, shares_scales(planner)

    def forward(options: LayerOptions, t: LayerInputs) -> Any:
        rows, table = t.x.shape[0], empty_vector(t.x, table_size(len(t.w1)), torch.int32)
        if checking_indices() and not is_fake(t.x):
            check_offsets("cu_seqlens_m", t.extents, rows)
        cu_seqlens = light.schedule_groups(t.extents, rows, table)
        if zeroes_x:
            t = t._replace(x=t.x.where(live_rows(options.grouping, cu_seqlens, rows), 0))
        out, *kept = project(t, Groups(cu_seqlens, table), t.out)
        if t.out is None:
            light.zero_outside(out, cu_seqlens)
        return (out, *kept, cu_seqlens, table) if keep else (out,)

    return forward


@with_recipe
@with_alike_halves
def plan_mlp(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
    if few_tokens := plan_few_tokens(planner, example, keep):
        return few_tokens
    project = plan_projections(planner, example, keep, planner.options.out_dtype)

    def dense(_: LayerOptions, t: LayerInputs) -> Any:
        return project(t, DENSE, t.out)[: 2 if keep else 1]

    def masked(_: LayerOptions, t: LayerInputs) -> Any:
        if checking_indices() and not is_fake(t.x):
            check_range("masked_m", t.extents, t.x.shape[1])
        return project(t, Groups(t.extents), t.out)[:1]

    if planner.masked:
        return masked
    return _plan_ragged(planner, project, keep) if planner.grouped else dense


def plan_linear_backward(
    planner: Planner, example: LayerInputs, example_grad: Tensor, needs: LayerInputs
) -> Backward:
    gradients, light = plan_first_gradients(planner, example, needs), planner.light
    gating = ACTIVATIONS[planner.options.activation], planner.options.gate_interleave
    activated = planner.options.activation is not None
    addressable: Any = activated or plan_output_gradient(planner, example_grad, example.w1)

    def backward(grad: Tensor, t: LayerInputs, kept: Sequence[Tensor]) -> LayerInputs:
        dpreact = light.dactivation(grad, kept[0], *gating) if activated else addressable(grad)
        dx, dw1, db1, _ = gradients(dpreact, t, Groups(*kept) if planner.grouped else DENSE, None)
        return as_inputs((dx, None, None, dw1, db1))

    return backward


def plan_mlp_backward(
    planner: Planner, example: LayerInputs, example_grad: Tensor, needs: LayerInputs
) -> Backward:
    addressable, light = plan_output_gradient(planner, example_grad, example.w2), planner.light
    gradients = plan_mlp_gradients(planner, example, needs)

    def backward(grad: Tensor, t: LayerInputs, kept: Sequence[Tensor]) -> LayerInputs:
        grad, groups = addressable(grad), Groups(*kept[1:]) if planner.grouped else DENSE
        dx, dw1, db1, up, dw2, dscale = gradients(grad, t, kept[0], groups, None, t.row_scale, 1.0)
        db2 = bias_gradient(light, grad, t.b2, groups) if needs.b2 else None
        found = as_inputs((dx, None, None, dw1, db1, dw2, db2, *up))
        return found._replace(row_scale=dscale.to(t.row_scale.dtype)) if needs.row_scale else found

    return backward
