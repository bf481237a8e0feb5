"""What `linear`, `mlp` and `moe` share: from their arguments to a layer's call, and its checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._autograd.autocast import autocast
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.call import value_shape
from hybrid._core.checks import check_activation, check_gate_width, check_shape, check_tensor
from hybrid._core.formats import FORMATS, check_blocks, check_format, check_pair
from hybrid._core.operands import FLOATS
from hybrid._core.torch_internals import any_autocast_enabled
from hybrid._plan.layers.layer import LayerInputs, LayerOptions, argument_name
from hybrid.quantized import QuantizedTensor, raw_parts


def to_call(layer: str, options: LayerOptions, inputs: LayerInputs) -> tuple[Any, ...]:
    """(options, inputs, *histories), after autocast, with quantized weights taken apart."""
    if any_autocast_enabled():
        names = ("x", "w1", "b1", "w2", "b2")
        cast = autocast(*[getattr(inputs, name) for name in names])
        inputs = inputs._replace(**dict(zip(names, cast, strict=True)))
    if not (isinstance(inputs.w1, QuantizedTensor) or isinstance(inputs.w2, QuantizedTensor)):
        return options, inputs
    formats: dict[str, Any] = {}
    parts: dict[str, Any] = {}
    histories = []
    for name, weight in (("w1", inputs.w1), ("w2", inputs.w2)):
        if isinstance(weight, QuantizedTensor):
            raw = raw_parts(argument_name(layer, name), weight, k_dim=-1)
            parts[name], parts[f"{name}_scales"], parts[f"{name}_global"] = raw
            formats[f"{name}_format"] = weight.format
            histories.append(weight._history)
    return options._replace(**formats), inputs._replace(**parts), *histories


def over_rows(run: Callable[..., Tensor], x: Any, *others: Tensor) -> Tensor:
    """`run` on x (..., H) and the others, each with its leading dimensions joined into one."""
    check_tensor("x", x, FLOATS)
    if x.ndim == 0:
        raise ValueError("x has shape (); expected at least one dimension")
    out = run(*[t[None] if t.ndim == 1 else t.flatten(0, -2) for t in (x, *others)])
    return out.view(*x.shape[:-1], out.shape[1])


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
    check_tensor(name, weight, (torch.uint8 if format else inputs.x.dtype,), device, len(shape))
    values = value_shape(weight, format, -1)
    sizes = [got if size is None else size for size, got in zip(shape, values, strict=True)]
    check_shape(name, values, sizes)
    if bias is not None:
        check_tensor(argument_name(layer, f"b{index}"), bias, FLOATS, device)
        check_shape(argument_name(layer, f"b{index}"), bias, sizes[:-1])
    if options.activation_format is None:
        return
    check_format("activation_format", options.activation_format)
    if format is None:
        raise TypeError(
            f"{name} has type {type(weight).__name__}; expected a QuantizedTensor, since "
            "activation_format is given"
        )
    check_pair("activation_format", options.activation_format, name, format)
    check_blocks(name, values[-1], FORMATS[options.activation_format])


def check_first_projection(
    layer: str, options: LayerOptions, inputs: LayerInputs, experts: tuple[None, ...] = ()
) -> int:
    """Checks x, w1, b1 and the activation, and returns the activation's width."""
    check_tensor("x", inputs.x, FLOATS)
    check_projection(layer, options, inputs, 1, (*experts, None, inputs.x.shape[-1]))
    activation = check_activation(options.activation, options.gate_interleave)
    name = f"x @ {argument_name(layer, 'w1')}.T"
    return check_gate_width(name, inputs.w1.shape[-2], activation, options.gate_interleave)


def activated_width(options: LayerOptions, inputs: LayerInputs) -> int:
    return inputs.w1.shape[-2] // (2 if ACTIVATIONS[options.activation].gated else 1)
