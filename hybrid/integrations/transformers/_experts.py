"""Runs the experts of Hugging Face mixture-of-experts models on `ops.moe`."""

import inspect
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hybrid import ops
from hybrid._core.subclasses import compile_time_constant, overrides_products
from hybrid.quantized import QuantizedTensor

from ._settings import own_class, settings
from ._tracing import Traced, trace_gate

# The options of transformers' `use_experts_implementation`, which sets each on the module.
_KNOWN_OPTIONS = {
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
    "is_concatenated",
    "is_transposed",
}


def in_registry(kind: Any) -> bool:
    """Whether the class's forward is the one that asks transformers' registry for its code."""
    code = getattr(own_class(kind).forward, "__code__", None)
    return code is not None and "experts_interface" in code.co_freevars


def _unsupported(experts: Any, why: str) -> ValueError:
    return ValueError(
        f'experts_implementation="hybrid" cannot run {type(experts).__name__}: {why}. '
        'Use experts_implementation="grouped_mm" for this model.'
    )


def _no_gate(experts: Any, x: Tensor) -> Tensor:
    return experts.act_fn(x)


def _own_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def _default_gate(experts: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return experts.act_fn(gate) * up


@compile_time_constant
def _unknown_options() -> tuple[tuple[str, Any], ...]:  # Dynamo would trace through a cache
    return _find_unknown_options()


@cache
def _find_unknown_options() -> tuple[tuple[str, Any], ...]:
    """Those of a later transformers, with their defaults."""
    from transformers.integrations.moe import use_experts_implementation

    options = inspect.signature(use_experts_implementation).parameters
    known = {"experts_class", "experts_interface", *_KNOWN_OPTIONS}
    return tuple((name, option.default) for name, option in options.items() if name not in known)


def trace_experts(experts: Any) -> Traced:
    for name, default in _unknown_options():
        if vars(experts).get(name, default) != default:
            return Traced(f"it sets {name}, which hybrid does not know")
    has_gate = vars(experts).get("has_gate", True)
    gate = _own_gate if hasattr(experts, "_apply_gate") else _default_gate
    function = gate if has_gate else _no_gate
    traced = trace_gate(function, settings(experts, function), has_gate)
    halves = has_gate and traced.activation and traced.gate_interleave is None
    if halves and not vars(experts).get("is_concatenated", True):
        return Traced("its gate takes halves, though is_concatenated is False")
    return traced


def _gating(experts: Any) -> tuple[str | None, int | None]:
    """The `activation` and `gate_interleave` of a module. What cannot be fused is refused."""
    traced = trace_experts(experts)
    if traced.refusal:
        raise _unsupported(experts, traced.refusal)
    if vars(experts).get("has_post_expert_norm"):
        raise _unsupported(experts, "it normalizes each expert's output")
    return traced.activation, traced.gate_interleave


def _weight(experts: Any, name: str) -> Any:
    """A projection as `ops.moe` takes it, in the module's own memory, or else why there is none."""
    weight = getattr(experts, name)
    if overrides_products(weight):  # checked here, since a transpose may strip the class
        return f"hybrid would bypass the products of {name}, a {type(weight).__name__}"
    if weight.element_size() > 1:
        return weight.mT if vars(experts).get("is_transposed") else weight
    scheme = (weight.dtype, tuple(experts.block_size or ()), experts.activation_scheme)
    if scheme != (torch.float8_e4m3fn, (128, 128), "dynamic"):
        return f"its dtype, block size and activation scheme are {scheme}"
    # They are frozen, though transformers leaves requires_grad set on them.
    scales = getattr(experts, f"{name}_scale_inv").detach().float()
    return QuantizedTensor(weight.detach(), scales, "fp8_128x128")


def plan_experts(experts: Any) -> dict[str, Any] | str:
    """The arguments of `ops.moe` that come from the module, or else why it cannot run."""
    traced, flags = trace_experts(experts), vars(experts)
    up = "gate_up_proj" if flags.get("has_gate", True) else "up_proj"
    w1, w2 = _weight(experts, up), _weight(experts, "down_proj")
    for refusal in (traced.refusal, w1, w2):
        if isinstance(refusal, str):
            return refusal
    plan = {"w1": w1, "w2": w2}
    plan |= {"activation": traced.activation, "gate_interleave": traced.gate_interleave}
    if flags.get("has_bias"):
        plan |= {"b1": getattr(experts, f"{up}_bias"), "b2": experts.down_proj_bias}
    if isinstance(w1, QuantizedTensor):
        plan["activation_format"] = "fp8_1x128"
    return plan


def run_experts(
    experts: Any, plan: dict[str, Any], x: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    if vars(experts).get("has_post_expert_norm"):
        return _run_normalized(experts, plan, x, top_k_index, top_k_weights)
    # Under transformers' expert parallelism, other ranks' choices have the id E, which moe skips.
    return ops.moe(x, top_k_index, top_k_weights, **plan).to(x.dtype)  # they differ under autocast


def _run_normalized(
    experts: Any, plan: dict[str, Any], x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    """The norm comes before the weighted sum, so each choice becomes a token with one choice."""
    count, choices = plan["w2"].shape[0], ids.reshape(-1, 1)
    rows = x.unsqueeze(-2).expand(*ids.shape, -1).flatten(0, -2)
    out = ops.moe(rows, choices, torch.ones_like(choices, dtype=weights.dtype), **plan)
    out = experts._apply_post_expert_norm(out, choices[:, 0].clamp(0, count - 1))
    weights = weights.where((ids >= 0) & (ids < count), 0)
    return (out.unflatten(0, ids.shape) * weights.unsqueeze(-1)).sum(-2).to(x.dtype)


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    plan = plan_experts(experts)
    if isinstance(plan, str):
        raise _unsupported(experts, plan)
    return run_experts(experts, plan, hidden_states, top_k_index, top_k_weights)
