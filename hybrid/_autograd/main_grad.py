"""`fuse_wgrad_accumulation`: weight gradients that are added to `main_grad`, as Megatron has it.

`main_grad` is looked up when backward runs, in compiled code too. As a saved tensor it would fail
autograd's version check, since it is one buffer's view that other micro-batches write meanwhile.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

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
Held = dict[str, tuple[Tensor, tuple[int, ...]]]  # by weight
# By device and address, the parameters that forward operators have been given.
_parameters: WeakValueDictionary[tuple[torch.device, int], Tensor] = WeakValueDictionary()

# An operator, so that it runs when AOTAutograd traces. Dynamo sees the base of a view that is an
# input of the graph, and AOTAutograd then finds none.
torch.library.define("hybrid::base_or_self", "(Tensor(a) x) -> Tensor(a)")


@torch.library.impl("hybrid::base_or_self", "CompositeImplicitAutograd")
def _base_or_self(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def parameters(layer: str, inputs: LayerInputs) -> dict[str, Tensor]:
    """By field, the parameter behind each weight that needs a gradient."""
    found = {}
    for name, field in FIELDS.items():
        if needs_grad(weight := getattr(inputs, name)):
            parameter = _owner(weight)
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
            traced_view = is_compiling() and parameter is not weight
            found[field] = torch.ops.hybrid.base_or_self(weight) if traced_view else parameter
    return found


def _owner(weight: Tensor) -> Tensor:
    return weight if weight._base is None or _has_main_grad(weight) else weight._base


def _has_main_grad(parameter: Tensor) -> bool:
    """Megatron's FSDP makes it only when it is asked for."""
    return hasattr(parameter, "main_grad") or hasattr(parameter, "get_main_grad")


def remember(inputs: LayerInputs) -> None:
    """Call it in a forward operator. Compiled code may give backward only an alias of a parameter.

    It does so under a checkpoint, and for a view that is one of its inputs.
    """
    for field in FIELDS.values():
        given = getattr(inputs, field)
        if given is not None and _has_main_grad(parameter := _owner(given)):
            _parameters[parameter.device, parameter.data_ptr()] = parameter


def _recall(name: str, alias: Tensor) -> Tensor:
    if _has_main_grad(alias):
        return alias
    parameter = _parameters.get((alias.device, alias.data_ptr()))
    if parameter is None or parameter.data_ptr() != alias.data_ptr():
        raise ValueError(
            f"{name} has no main_grad in backward; expected one, since fuse_wgrad_accumulation is "
            "True. Compiled code must be given the parameter, and no hook may offload it"
        )
    return parameter


def held(inputs: LayerInputs) -> Held:
    """What a saved-tensor hook could lose: a parameter's attributes, and its weight's strides."""
    return {
        name: (parameter, getattr(inputs, name).stride())
        for name, field in FIELDS.items()
        if (parameter := getattr(inputs, field)) is not None
    }


def restored(saved: LayerInputs, held: Held) -> LayerInputs:
    fields = {}
    for name, (parameter, strides) in held.items():
        fields[FIELDS[name]], weight = parameter, getattr(saved, name)
        if weight.stride() != strides:
            fields[name] = weight.new_empty_strided(weight.shape, strides).copy_(weight)
    return saved._replace(**fields)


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
    if not _laid_out_like(weight, parameter):
        if not (parameter.is_contiguous() and grad.is_contiguous()):
            raise ValueError(
                f"{name} and its parameter have strides {grad.stride()} and {parameter.stride()}; "
                "expected both to be contiguous, since the weight is a view"
            )
        grad = grad.as_strided(weight.shape, weight.stride())
    check_distinct_elements(name, grad)
    return grad


def _laid_out_like(weight: Tensor, parameter: Tensor) -> bool:
    """Whether it is the parameter or a cast of it, which has no gaps, and not a view of either."""
    return weight.shape == parameter.shape and (
        weight.stride() == parameter.stride()
        or weight.stride() == torch.empty_like(parameter, device="meta").stride()
    )


def _placeholder(parameter: Any, like: Tensor, required: bool) -> Tensor | None:
    """Megatron's hook on a parameter runs only if that gets a gradient, which it then ignores."""
    if not hasattr(parameter, "grad_added_to_main_grad"):
        return torch.zeros_like(like) if required else None
    parameter.grad_added_to_main_grad = True
    read = getattr(parameter, "zero_out_wgrad", False) or torch.is_anomaly_enabled()
    return torch.zeros_like(like) if read else torch.empty_like(like)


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
        if (given := getattr(inputs, field)) is not None:
            argument = argument_name(layer.name, name)
            owners[field] = parameter = _recall(argument, given) if in_operator else given
            targets[field] = _main_grad(argument, parameter, getattr(inputs, name))
    for field, target in targets.items():
        if getattr(owners[field], "overwrite_main_grad", False):
            target.zero_()
    found = run.run_backward(layer, options, inputs._replace(**targets), grad, kept, needs)
    return found._replace(
        **{f: _placeholder(p, getattr(inputs, f), in_operator) for f, p in owners.items()}
    )
