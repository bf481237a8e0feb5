"""`fuse_wgrad_accumulation`: weight gradients that are added to `main_grad`, as Megatron has it.

`main_grad` is looked up when backward runs, in compiled code too. As a saved tensor it would fail
autograd's version check, since it is one buffer's view that other micro-batches write meanwhile.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hybrid._core.checks import check_shape, check_tensor
from hybrid._core.operands import FLOATS
from hybrid._plan.layers import run
from hybrid._plan.layers.layer import WEIGHTS, Layer, LayerInputs, LayerOptions, argument_name
from hybrid._plan.overlap import check_distinct_elements

from .modes import needs_grad

FIELDS = {name: f"{name}_main" for name in WEIGHTS}


def parameters(layer: str, inputs: LayerInputs) -> dict[str, Tensor]:
    """By field, the parameter behind each weight that needs a gradient."""
    found = {}
    for name, field in FIELDS.items():
        if needs_grad(weight := getattr(inputs, name)):
            own = weight._base is None or _has_main_grad(weight)
            found[field] = parameter = weight if own else weight._base
            if not (is_compiling() or _has_main_grad(parameter)):
                raise ValueError(
                    f"{argument_name(layer, name)} has no main_grad; expected one on it, or on the "
                    "parameter that it is a view of, since fuse_wgrad_accumulation is True"
                )
            if weight.numel() != parameter.numel():
                raise ValueError(
                    f"{argument_name(layer, name)} is part of a parameter; expected all of it, "
                    "since fuse_wgrad_accumulation is True"
                )
    return found


def _has_main_grad(parameter: Tensor) -> bool:
    """Megatron's FSDP makes it only when it is asked for."""
    return hasattr(parameter, "main_grad") or hasattr(parameter, "get_main_grad")


def held(inputs: LayerInputs) -> dict[str, Tensor]:
    """What backward needs as it is. A saved-tensor hook may drop attributes and change strides."""
    pairs = (pair for pair in FIELDS.items() if getattr(inputs, pair[1]) is not None)
    return {name: getattr(inputs, name) for pair in pairs for name in pair}


def returned(needs: Sequence[bool]) -> LayerInputs:
    """Which inputs get a tensor from the backward operator: a parameter in place of its weight."""
    wanted = LayerInputs._make(needs)
    return wanted._replace(**{n: False for n, field in FIELDS.items() if getattr(wanted, field)})


def _main_grad(name: str, parameter: Any, weight: Tensor) -> Tensor:
    name = f"{name}.main_grad"
    lazy = hasattr(parameter, "get_main_grad")
    grad: Any = parameter.get_main_grad() if lazy else getattr(parameter, "main_grad", None)
    check_tensor(name, grad, FLOATS, weight.device)
    check_shape(name, grad, parameter.shape)
    if (weight.shape, weight.stride()) != (parameter.shape, parameter.stride()):
        if not (parameter.is_contiguous() and grad.is_contiguous()):
            raise ValueError(
                f"{name} and its parameter have strides {grad.stride()} and {parameter.stride()}; "
                "expected both to be contiguous, since the weight is a view"
            )
        grad = grad.as_strided(weight.shape, weight.stride())
    check_distinct_elements(name, grad)
    return grad


def _placeholder(parameter: Any, required: bool) -> Tensor | None:
    """Megatron's hook on a parameter runs only if that gets a gradient, which it then ignores."""
    if not hasattr(parameter, "grad_added_to_main_grad"):
        return torch.zeros_like(parameter) if required else None
    parameter.grad_added_to_main_grad = True
    read = getattr(parameter, "zero_out_wgrad", False) or torch.is_anomaly_enabled()
    return torch.zeros_like(parameter) if read else torch.empty_like(parameter)


def run_backward(
    layer: Layer,
    options: LayerOptions,
    inputs: LayerInputs,
    grad: Tensor,
    kept: Sequence[Tensor],
    needs: tuple[bool, ...],
    in_operator: bool,
) -> LayerInputs:
    """A layer's backward pass, on inputs that may hold parameters."""
    owners, targets = {}, {}
    for name, field in FIELDS.items():
        if (parameter := getattr(inputs, field)) is not None:
            owners[field], weight = parameter, getattr(inputs, name)
            targets[field] = _main_grad(argument_name(layer.name, name), parameter, weight)
    for field, target in targets.items():
        if getattr(owners[field], "overwrite_main_grad", False):
            target.zero_()
    found = run.run_backward(layer, options, inputs._replace(**targets), grad, kept, needs)
    return found._replace(**{field: _placeholder(p, in_operator) for field, p in owners.items()})
