"""Runs a layer's passes, from the cache of their plans.

A pass is planned for a bucket of token counts, and the count itself is a run-time argument. So a
call costs one look-up, and its GEMMs neither check nor look up anything.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid._core.memory import check_memory
from hybrid._core.settings import allow_tf32
from hybrid._core.torch_internals import current_gpu
from hybrid._plan import cache
from hybrid._plan.autotune import tuning
from hybrid._plan.cache import tensor_key

from . import prebuild
from .layer import (
    PER_TOKEN,
    Layer,
    LayerInputs,
    LayerOptions,
    Planner,
    argument_name,
    as_inputs,
    bucket,
    bucketed,
)

_PER_TOKEN = frozenset(map(LayerInputs._fields.index, PER_TOKEN))
_X_SCALES = LayerInputs._fields.index("x_scales")  # whose rows follow from x's and its format


def run_forward(
    layer: Layer, options: LayerOptions, tensors: tuple[Any, ...], keep: bool
) -> tuple[Tensor, ...]:
    """`tensors` are the `LayerInputs`, or the first COMMON of them."""
    inputs = as_inputs(tensors)
    try:
        entry = _entry(layer.name, keep, options, tensors, tensors[0])
    except (AttributeError, TypeError, IndexError, RuntimeError):
        layer.check(options, inputs)  # names the argument that is no dense tensor, or has no hash
        raise
    if entry.plan is None:
        layer.check(options, inputs)
        planner = _checked_planner(layer, options, inputs, inputs.x)
        prebuild.start(layer, options, inputs, keep)
        entry.plan = layer.plan_forward(planner, inputs, keep), inputs.x.get_device()
    forward, gpu = entry.plan
    if gpu < 0 or gpu == current_gpu():
        return forward(options, inputs)
    with torch.cuda.device(gpu):
        return forward(options, inputs)


def run_backward(
    layer: Layer,
    options: LayerOptions,
    tensors: tuple[Any, ...],
    grad: Tensor,
    kept: Sequence[Tensor],
    needs: tuple[bool, ...],
) -> LayerInputs:
    """`needs` says which of `tensors` need a gradient."""
    inputs, how = as_inputs(tensors), (needs, tensor_key(grad, grad.shape[1]))
    if kept:  # a saved-tensor hook may give the preactivation back with other strides
        how += tensor_key(kept[0], None)
    entry = _entry(layer.name, how, options, tensors, grad)
    if entry.plan is None:
        check_memory("the gradient", grad)
        planner = _checked_planner(layer, options, inputs, grad)
        wanted = LayerInputs._make(map(bool, as_inputs(needs)))
        entry.plan = layer.plan_backward(planner, inputs, grad, wanted), grad.get_device()
    backward, gpu = entry.plan
    if gpu < 0 or gpu == current_gpu():
        return backward(grad, inputs, kept)
    with torch.cuda.device(gpu):
        return backward(grad, inputs, kept)


def _entry(
    name: str, how: Any, options: LayerOptions, tensors: tuple[Any, ...], first: Tensor
) -> Any:
    tokens, grouping = first.shape[0], options.grouping
    if options.sorted_rows or options.expected_m:
        options = bucketed(options)
    grouped = tensors[1] is not None or grouping != "batch"
    key = [
        name,
        how,
        options,
        type(options.gate_interleave),  # True and 1.0 equal 1, but are refused
        type(options.sm_count),
        first.dtype is torch.float32 and allow_tf32(),
        tuning.active,
        first.shape if grouping == "masked_m" else bucket(tokens, grouped),
    ]
    for index, t in enumerate(tensors):
        if t is not None:
            shape = t.shape
            if index < 3:  # indexing takes less host time than slicing
                shape = shape[0] - tokens, shape[-1]
            elif index in _PER_TOKEN:
                shape = index == _X_SCALES or shape[0] - tokens, shape[1:]
            key += index, tensor_key(t, shape)
    return cache.entry(*key)


def _checked_planner(
    layer: Layer, options: LayerOptions, inputs: LayerInputs, first: Tensor
) -> Planner:
    for name, tensor in inputs._asdict().items():
        if tensor is not None:
            check_memory(argument_name(layer.name, name), tensor)
    return Planner(options, inputs, first)
