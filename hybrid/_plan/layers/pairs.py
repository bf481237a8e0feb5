"""``w1=(gate, up)``. A kernel reads both halves with one layout, so unlike ones are copied."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor

from hybrid._core.formats import DEFAULT_ZERO_POINT
from hybrid._core.layouts import is_aligned

from .layer import UP_FIELDS, Forward, LayerInputs, LayerOptions, PlanForward, Planner


def _layout(t: Tensor | None) -> Any:
    return None if t is None else (t.shape, t.stride(), t.dtype, is_aligned(t))


def _alike(field: str, gate: Any, up: Any) -> list[Tensor]:
    given = up if gate is None else gate
    default = DEFAULT_ZERO_POINT if given.dtype is torch.uint8 else 1  # or else a global scale
    halves = [torch.full_like(given, default) if half is None else half for half in (gate, up)]
    if field == "w1_global" and given.is_floating_point():  # one in all, or one for each expert
        halves = torch.broadcast_tensors(*(half.flatten() for half in halves))
    dtype = torch.promote_types(*(half.dtype for half in halves))
    return [half.to(dtype, memory_format=torch.contiguous_format, copy=True) for half in halves]


def with_alike_halves(plan: PlanForward) -> PlanForward:
    @wraps(plan)
    def plan_forward(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
        unlike = [
            (gate, up)
            for gate, up in UP_FIELDS.items()
            if gate != "w1_main"
            and _layout(getattr(example, gate)) != _layout(getattr(example, up))
        ]
        if example.w1_up is None or not unlike:
            return plan(planner, example, keep)

        def copied(t: LayerInputs) -> LayerInputs:
            copies = {}
            for gate, up in unlike:
                copies[gate], copies[up] = _alike(gate, getattr(t, gate), getattr(t, up))
            return t._replace(**copies)

        run = plan(planner, copied(example), keep)

        def forward(options: LayerOptions, t: LayerInputs) -> Any:
            return run(options, copied(t))

        return forward

    return plan_forward
