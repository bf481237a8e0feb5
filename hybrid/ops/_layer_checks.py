"""The checks that `linear`, `mlp` and `moe` share. Sizes may be symbolic."""

from typing import Any

import torch

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.call import check_batch_invariant, value_shape
from hybrid._core.checks import (
    check_activation,
    check_count,
    check_gate_width,
    check_shape,
    check_tensor,
)
from hybrid._core.formats import FORMATS, check_blocks, check_format
from hybrid._core.operands import FLOATS, INDICES
from hybrid._core.recipes import check_recipe
from hybrid._plan.layers.layer import LayerInputs, LayerOptions, argument_name, compute_dtype


def check_rows(layer: str, t: LayerInputs) -> None:
    """Checks the other tensors that have a row for each of x's."""
    leading, device = tuple(t.x.shape[:-1]), t.x.device
    if layer == "moe":
        check_tensor("topk_ids", t.topk_ids, INDICES, device, t.x.ndim)
        check_shape("topk_ids", t.topk_ids, (*leading, t.topk_ids.shape[-1]))
        check_tensor("topk_weights", t.topk_weights, FLOATS, device)
        check_shape("topk_weights", t.topk_weights, t.topk_ids.shape)
    if t.row_scale is not None:
        check_tensor("row_scale", t.row_scale, FLOATS, device)
        check_shape("row_scale", t.row_scale, leading)
    if t.out is not None:
        check_tensor("out", t.out, FLOATS, device, t.x.ndim)
        check_shape("out", t.out, (*leading, t.out.shape[-1]))


def check_output_width(inputs: LayerInputs, width: int) -> None:
    if inputs.out is not None:
        check_shape("out", inputs.out, (*inputs.x.shape[:-1], width))


def check_projection(
    layer: str, options: LayerOptions, inputs: LayerInputs, index: int, shape: tuple[Any, ...]
) -> None:
    """Checks w1 or w2, whose values have `shape`, in which None is any size, and its bias."""
    weight, bias, format = (
        (inputs.w1, inputs.b1, options.w1_format)
        if index == 1
        else (inputs.w2, inputs.b2, options.w2_format)
    )
    name, device = argument_name(layer, f"w{index}"), inputs.x.device
    if index == 1 and options.x_format and format is None:
        raise TypeError(
            f"{name} has type {type(weight).__name__}; expected a QuantizedTensor, since x is one"
        )
    dtypes = FLOATS if options.recipe else (compute_dtype(options, inputs.x),)
    check_tensor(name, weight, (torch.uint8,) if format else dtypes, device, len(shape))
    values = value_shape(weight, format, -1)
    sizes = [got if size is None else size for size, got in zip(shape, values, strict=True)]
    check_shape(name, values, sizes)
    if bias is not None:
        check_tensor(argument_name(layer, f"b{index}"), bias, FLOATS, device)
        check_shape(argument_name(layer, f"b{index}"), bias, sizes[:-1])
    if options.recipe is not None:
        _check_trainable(name, values, format, options)
    if options.activation_format is None:
        return
    check_format("activation_format", options.activation_format)
    if options.batch_invariant:
        check_batch_invariant("activation_format", options.activation_format)
    if format is None:
        raise TypeError(
            f"{name} has type {type(weight).__name__}; expected a QuantizedTensor, since "
            "activation_format is given"
        )
    check_blocks(name, values[-1], FORMATS[options.activation_format])


def _check_trainable(name: str, shape: Any, format: str | None, options: LayerOptions) -> None:
    """That a weight suits the recipe, which quantizes it along each of its sides."""
    recipe = check_recipe(options.recipe)
    if options.activation_format is not None:
        raise ValueError(
            f"activation_format is {options.activation_format!r}; expected None, "
            "since recipe is given"
        )
    if format is not None:
        raise TypeError(f"{name} is quantized; expected a plain tensor, since recipe is given")
    for size in shape[-2:]:
        check_blocks(name, size, recipe.weights)


def _check_up_half(options: LayerOptions, t: LayerInputs) -> None:
    if options.gate_interleave is not None or not ACTIVATIONS[options.activation].gated:
        raise ValueError(
            "w1 is a pair; expected one tensor, unless the activation is gated and "
            "gate_interleave is None"
        )
    check_tensor("w1[1]", t.w1_up, (t.w1.dtype,), t.x.device, t.w1.ndim)
    check_shape("w1[1]", *(value_shape(w, options.w1_format, -1) for w in (t.w1_up, t.w1)))
    if t.w1_scales is not None:
        check_shape("w1[1].scales", t.w1_up_scales, t.w1_scales.shape)
    if t.b1 is not None or t.b1_up is not None:
        check_tensor("b1", t.b1, FLOATS)
        check_tensor("b1[1]", t.b1_up, FLOATS, t.x.device)
        check_shape("b1[1]", t.b1_up, t.b1.shape)


def check_first_projection(
    layer: str, options: LayerOptions, inputs: LayerInputs, experts: tuple[None, ...] = ()
) -> int:
    """Checks all but what belongs to w2, and returns the activation's width."""
    dtypes = (torch.uint8,) if options.x_format else FLOATS
    check_tensor("x", inputs.x, dtypes, ndim=3 if options.grouping == "masked_m" else 2)
    check_rows(layer, inputs)
    if options.sm_count is not None:
        check_count("sm_count", options.sm_count, 1)
    if options.out_dtype not in (None, *FLOATS):
        raise TypeError(f"out_dtype is {options.out_dtype!r}; expected one of {FLOATS}")
    k = value_shape(inputs.x, options.x_format, -1)[-1]
    check_projection(layer, options, inputs, 1, (*experts, None, k))
    if experts and inputs.w1.shape[0] == 0:
        raise ValueError(f"w1 has shape {tuple(inputs.w1.shape)}; expected at least one expert")
    activation = check_activation(options.activation, options.gate_interleave)
    if inputs.w1_up is not None:
        _check_up_half(options, inputs)
    name = f"x @ {argument_name(layer, 'w1')}.T"
    return check_gate_width(name, inputs.preact_width, activation, options.gate_interleave)


def activated_width(options: LayerOptions, inputs: LayerInputs) -> int:
    return inputs.preact_width // (2 if ACTIVATIONS[options.activation].gated else 1)


def results(options: LayerOptions, t: LayerInputs, width: int) -> list[Any]:
    """The shapes and dtypes of the output, and of a preactivation with a row for each of x's."""
    leading, dtype = t.x.shape[:-1], compute_dtype(options, t.x)
    return [((*leading, width), options.out_dtype or dtype), ((*leading, t.preact_width), dtype)]
