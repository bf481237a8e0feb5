"""Dense MLPs and linear layers, on `ops.mlp` and `ops.linear`."""

from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hybrid import ops
from hybrid._core.operands import FLOATS
from hybrid._core.subclasses import compile_time_constant, overrides_products

from ._settings import Settings, own_class, settings
from ._tracing import trace_mlp


@compile_time_constant
def weight_layout(kind: Any) -> str | None:
    """For a linear layer with no forward of its own, its weight's axes: "nk" or "kn"."""
    if kind is nn.Linear or (kind := own_class(kind)) is nn.Linear:  # saves host time
        return "nk"
    forward = getattr(kind, "forward", None)  # TorchScript's classes have none
    return _layouts().get(forward)


@cache
def _layouts() -> dict[Any, str]:
    from transformers.pytorch_utils import Conv1D

    return {nn.Linear.forward: "nk", Conv1D.forward: "kn"}


def _projection(module: Any) -> Settings | None:
    kind = own_class(type(module))
    layout = weight_layout(kind)
    if layout == "kn":
        return "projection", kind, module.nf, module.nx
    return ("projection", kind, module.out_features, module.in_features) if layout else None


def hook_refusal(name: str, module: Any) -> str | None:
    """Why a module and those in it must really be called."""
    forward = module._forward_hooks or module._forward_pre_hooks
    if forward or module._backward_hooks or module._backward_pre_hooks:
        return f"{name} has hooks"
    if "forward" in module.__dict__:
        return f"the forward of {name} was replaced"
    for key, child in module._modules.items():
        if child is not None and (refusal := hook_refusal(f"{name}.{key}", child)):
            return refusal
    return None


def plan_mlp(module: Any) -> dict[str, Any] | str:
    """The arguments of `ops.mlp` that come from the module and its dropout, or else why not."""
    count = 0
    for name, child in module._modules.items():
        if child is not None and weight_layout(type(child)):
            count += 1
        elif child is not None and "in_features" in vars(child):
            return f"{name} is a {type(child).__module__}.{type(child).__name__}"
    if count not in (2, 3):
        return f"it has {count} plain linear layers; expected 2 or 3"
    traced = trace_mlp(settings(module, None, _projection))
    if traced.refusal:
        return traced.refusal
    weights, biases = [], []
    for name in (*traced.first, traced.last):
        linear = plan_linear(module._modules[name])
        if isinstance(linear, str):
            return f"{name}: {linear}"
        weights.append(linear["weight"])
        biases.append(linear["bias"])
    if weights[0].dtype != weights[-1].dtype or weights[0].dtype != weights[-2].dtype:
        return "its weights differ in dtype"
    if (biases[0] is None) != (biases[-2] is None):
        return "only one of its gate and up has a bias"
    return {
        "w1": _first(weights),
        "b1": _first(biases),
        "w2": weights[-1],
        "b2": biases[-1],
        "activation": traced.activation,
        "gate_interleave": traced.gate_interleave,
        "dropout": traced.dropout,
    }


def _first(parts: list[Any]) -> Any:
    """The weight or bias of all projections but the last: one tensor, None, or (gate, up)."""
    return parts[0] if len(parts) == 2 or parts[0] is None else (parts[0], parts[1])


def run_mlp(module: Any, plan: dict[str, Any], x: Tensor) -> Tensor:
    dropout = plan.pop("dropout")
    out = ops.mlp(x, **plan)
    return F.dropout(out, dropout) if dropout else out


def plan_linear(module: Any) -> dict[str, Any] | str:
    weight = module.weight  # a parametrization computes it each time
    if overrides_products(weight) or weight.dtype not in FLOATS:
        return f"its weight is a {type(weight).__name__} of {weight.dtype}"
    transposed = weight_layout(type(module)) == "kn"
    return {"weight": weight.T if transposed else weight, "bias": module.bias}


def run_linear(module: Any, plan: dict[str, Any], x: Tensor) -> Tensor:
    return ops.linear(x, **plan)
