"""`moe`: the experts of a mixture-of-experts layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybrid._autograd.layer import differentiable
from hybrid._core.call import value_shape
from hybrid._core.checks import check_tensor
from hybrid._core.operands import INDICES
from hybrid._core.problem import table_size
from hybrid._core.settings import forced_backend
from hybrid._core.subclasses import is_dtensor
from hybrid._core.torch_internals import active_fake_mode
from hybrid._plan.layers.layer import Layer, LayerInputs, LayerOptions
from hybrid._plan.layers.moe import plan_moe, plan_moe_backward
from hybrid.activation import Activation, activation_name
from hybrid.quantized import QuantizedTensor

from ._layer import Pair, run_layer
from ._layer_checks import check_first_projection, check_output_width, check_projection, results
from ._routing import check_choices

_BY_EXPERT = ("w1", "b1", "w1_up", "b1_up", "w2", "b2")


def moe(
    x: Tensor | QuantizedTensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w1: Tensor | QuantizedTensor | Pair,
    w2: Tensor | QuantizedTensor,
    *,
    activation: str | Activation | None = "swiglu",
    b1: Tensor | Pair | None = None,
    b2: Tensor | None = None,
    gate_interleave: int | None = None,
    group: "torch.distributed.ProcessGroup | torch.distributed.DeviceMesh | None" = None,
    expert_map: Tensor | None = None,
    activation_format: str | None = None,
    recipe: str | None = None,
    out: Tensor | None = None,
    fuse_wgrad_accumulation: bool = False,
    sm_count: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The sum over j of ``topk_weights[..., j]`` times the `mlp` of expert ``topk_ids[..., j]``.

    Differentiable in all but `topk_ids`, unless x is quantized or `out` is given. Only the
    preactivation and the routing are kept for backward. Without `group`, the host never waits for
    the device. Arguments that are not listed here are as in `mlp`.

    Args:
        x: (..., H).
        topk_ids: (..., k), int32 or int64. An id outside [0, E) adds nothing.
        topk_weights: (..., k), in bf16, fp16 or fp32 whatever the dtype of `x`.
        w1, b1: (E, 2I, H) and (E, 2I) for a gated activation, else (E, I, H) and (E, I).
            Or each a pair (gate, up).
        w2, b2: (E, H, I) and (E, H). Either weight may be a transposed view.
        group: a process group or 1-D device mesh over which the experts are spread. Each rank
            passes its own tokens and its equal, consecutive share of the experts. Ids are global.
        expert_map: (global experts,), int32 or int64: the index in the weights of each id, or -1.
    """
    options = LayerOptions(
        activation_name(activation),
        gate_interleave,
        forced_backend(backend),
        activation_format,
        sm_count,
        recipe,
    )
    common, more = (x, topk_weights, topk_ids, w1, b1, w2, b2), None
    if group is not None or out is not None or expert_map is not None:
        if group is not None and is_dtensor(x):
            raise TypeError("x is a DTensor; expected this rank's tokens, since group is given")
        more = {"out": out, "expert_map": expert_map}
    if group is None:
        return run_layer(_moe, options, common, fuse_wgrad_accumulation, more)
    from hybrid._autograd.expert_parallel import uncompiled  # it imports the slow compiler

    return uncompiled(_run_in_group, group, options, common, fuse_wgrad_accumulation, more)


def _run_in_group(
    group: Any, options: LayerOptions, common: tuple[Any, ...], fuse: Any, more: Any
) -> Tensor:
    own = partial(_own_experts, group, fuse)
    parameters = map(own, ("w1", "b1", "w2", "b2"), common[3:])
    op = _moe._replace(call=partial(_across, group))
    return run_layer(op, options, (*common[:3], *parameters), fuse, more)


def _across(group: Any, options: LayerOptions, inputs: LayerInputs) -> Tensor:
    if inputs.expert_map is not None:
        raise ValueError("expert_map and group are both given; expected one")
    if options.x_format:
        raise TypeError("x has type QuantizedTensor; expected a tensor, since group is given")

    def run(x: Tensor, ids: Tensor, weights: Tensor, sorted_rows: int | None = None) -> Tensor:
        local = inputs._replace(x=x, topk_ids=ids, topk_weights=weights, out=None)
        return _moe.call(options._replace(sorted_rows=sorted_rows, out_dtype=None), local)

    tokens = inputs.x, inputs.topk_ids, inputs.topk_weights
    # Fake tensors cannot be sent. `explain` shows what a rank does with those that it receives.
    if active_fake_mode():
        return run(*tokens)
    from hybrid._autograd.expert_parallel import run_across

    _check(options, inputs)
    parameters = [getattr(inputs, name) for name in _BY_EXPERT]
    result = run_across(group, run, *tokens, parameters, options.backend)
    return result if inputs.out is None else inputs.out.copy_(result)


def _own_experts(group: Any, fuse: Any, name: str, tensor: Any) -> Any:
    """This rank's shard of a DTensor, or of each of a pair."""
    if isinstance(tensor, tuple | list):
        return [_own_experts(group, fuse, f"{name}[{i}]", half) for i, half in enumerate(tensor)]
    if not is_dtensor(tensor):
        return tensor
    if fuse is True and name.startswith("w") and tensor.requires_grad:
        raise ValueError(
            f"fuse_wgrad_accumulation is given and {name} is a DTensor; expected a local tensor"
        )
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh != group or not placements[0].is_shard(0) or tensor.shape[0] % mesh.size():
        raise ValueError(
            f"{name} has {tensor.shape[0]} experts, as {placements} on {mesh}; "
            "expected an even Shard(0) on the mesh that is given as group"
        )
    return tensor.to_local()


def _check(options: LayerOptions, inputs: LayerInputs) -> None:
    width = check_first_projection("moe", options, inputs, experts=(None,))
    check_choices(inputs.topk_ids)
    hidden = value_shape(inputs.x, options.x_format, -1)[1]
    check_projection("moe", options, inputs, 2, (inputs.w1.shape[0], hidden, width))
    check_output_width(inputs, hidden)
    if inputs.expert_map is not None:
        check_tensor("expert_map", inputs.expert_map, INDICES, inputs.x.device, 1)


def _results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    rows = t.topk_ids.numel() if options.sorted_rows is None else options.sorted_rows
    (out, (_, dtype)), experts = results(options, t, t.w2.shape[1]), t.w1.shape[0]
    routing = (t.topk_ids.shape, (experts + 1,), (table_size(experts),), (rows,))
    return [out, ((rows, t.preact_width), dtype), *[(shape, torch.int32) for shape in routing]]


_moe = differentiable(Layer("moe", _check, _results, plan_moe, plan_moe_backward))
