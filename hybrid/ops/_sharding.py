"""The layers on DTensors: the axes of each one's tensors, and which of them may be divided.

Digits are the leading dimensions of x, and "e" the experts. An axis that offsets divide into
groups stays whole, and so does one whose partial sums would pass through an activation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hybrid._autograd.dtensor import Rule, run_sharded
from hybrid._core.checks import check_activation, check_shape, check_tensor
from hybrid._core.operands import INDICES
from hybrid._plan.layers.layer import LayerOptions, argument_name

_GROUPED_MM = {  # by the dimensions of a and b: their axes, the result's, and the divisible ones
    (2, 3): ("mk", "ekn", "mn", "kn"),
    (2, 2): ("mk", "kn", "emn", "mn"),
    (3, 2): ("emk", "kn", "mn", "mk"),
    (3, 3): ("emk", "ekn", "emn", "emkn"),
}


def sharded_grouped_mm(run: Callable[..., Tensor], **given: Any) -> Tensor:
    tensors = {name: t for name, t in given.items() if t is not None}
    dims: Any = tuple([getattr(given[name], "ndim", 0) for name in ("a", "b")])
    if dims not in _GROUPED_MM or (dims != (3, 3) and "offs" not in tensors):
        raise ValueError(
            f"a and b have {dims} dimensions; expected 3 each, or 2 or 3 together with offs"
        )
    a, b, result, divisible = _GROUPED_MM[dims]
    bias = "en" if getattr(given["bias"], "ndim", 1) == 2 else "n"
    rule = Rule({"b": b, "a": a, "bias": bias, "offs": "e"}, result, divisible, "bias")
    return run_sharded(rule, tensors, lambda local, _: run(**local))


def _rule(layer: str, options: LayerOptions, x: Tensor, paired: bool) -> Rule:
    gated = check_activation(options.activation, options.gate_interleave).gated
    rows, wide = "0123456789"[: x.ndim - 1], "I" if gated and not paired else "i"
    if layer == "linear":
        axes = {"w1": wide + "k", "x": rows + "k", "b1": wide}
        divisible = rows + ("ik" if options.activation is None else "i")
        return Rule(axes, rows + "i", divisible, "b1", options.gate_interleave)

    e = "" if layer == "mlp" and options.grouping == "batch" else "e"
    n, extents, divisible, even = "n", "e", rows + "ein", ""
    if layer == "moe":
        n, divisible, even = "k", rows + "ei", "e"
    elif options.grouping == "cu_seqlens_m":
        rows, extents, divisible, even = "0", "c", "ein", "e"
    elif options.grouping == "masked_m":
        rows, divisible, even = "e0", "ein", "e"
    axes = {"w1": e + wide + "k", "w1_up": e + "ik", "w2": e + n + "i", "x": rows + "k"}
    axes |= {"b1": e + wide, "b1_up": e + "i", "b2": e + n, "row_scale": rows, "extents": extents}
    axes |= {"topk_ids": rows + "j", "topk_weights": rows + "j", "expert_map": "g"}
    return Rule(axes, rows + n, divisible, "b2", options.gate_interleave, even)


def sharded_layer(
    layer: str, options: LayerOptions, fields: dict[str, Any], run: Callable[..., Tensor]
) -> Tensor:
    """`run` takes the local `fields`, which are those of `LayerInputs`."""
    rule = _rule(layer, options, fields["x"], fields.get("w1_up") is not None)
    names = {field: argument_name(layer, field) for field in rule.axes}
    names["extents"] = options.grouping
    axes = {names[field]: value for field, value in rule.axes.items()}
    given = [field for field in rule.axes if fields.get(field) is not None or field == "w1"]
    tensors = {names[field]: fields[field] for field in given}

    def run_locally(local: dict[str, Any], parts: dict[str, slice]) -> Tensor:
        found = {field: local[name] for field, name in names.items() if name in local}
        if parts and options.grouping != "masked_m":  # whose rows are divided with the experts
            found |= _for_experts(found, parts["e"], fields["w1"].shape[0])
        return run(found)

    return run_sharded(rule._replace(axes=axes, addend=names[rule.addend]), tensors, run_locally)


def _for_experts(local: dict[str, Any], mine: slice, experts: int) -> dict[str, Tensor]:
    """The indices for a rank that has all the rows, and only some of the experts."""
    if mine.stop - mine.start == experts:
        return {}
    if "extents" in local:
        check_tensor("cu_seqlens_m", local["extents"], INDICES)
        check_shape("cu_seqlens_m", local["extents"], (experts + 1,))
        return {"extents": local["extents"].cummax(0).values[mine.start : mine.stop + 1]}
    ids = local.get("expert_map")
    ids = torch.arange(experts, device=local["x"].device) if ids is None else ids
    check_tensor("expert_map", ids, INDICES)
    return {"expert_map": ids - mine.start}
