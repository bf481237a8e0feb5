"""`moe`: the experts of a mixture-of-experts layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hybrid._autograd.layer import differentiable
from hybrid._core.checks import check_shape, check_tensor
from hybrid._core.operands import FLOATS, INDICES
from hybrid._core.problem import table_size
from hybrid._core.settings import forced_backend
from hybrid._core.torch_internals import active_fake_mode
from hybrid._plan.layers.layer import Layer, LayerInputs, LayerOptions
from hybrid._plan.layers.moe import plan_moe, plan_moe_backward
from hybrid.quantized import QuantizedTensor

from ._layer import check_first_projection, check_projection, over_rows, to_call
from ._routing import check_choices


def moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    w1: Tensor | QuantizedTensor,
    w2: Tensor | QuantizedTensor,
    *,
    activation: str | None = "swiglu",
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    gate_interleave: int | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    activation_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """The sum over j of ``topk_weights[..., j]`` times the `mlp` of expert ``topk_ids[..., j]``.

    Differentiable in all but `topk_ids`. Only the preactivation and the routing are kept for
    backward. Without `group`, the host never waits for the device.

    Args:
        x: (..., H).
        topk_ids: (..., k), int32 or int64. An id outside [0, E) adds nothing.
        topk_weights: (..., k), in bf16, fp16 or fp32 whatever the dtype of `x`.
        w1, b1: (E, 2I, H) and (E, 2I) for a gated activation, else (E, I, H) and (E, I).
        w2, b2: (E, H, I) and (E, H). Either weight may be a transposed view.
        activation, gate_interleave: as in `gemm_act`.
        group: a process group over which the experts are spread. Each rank passes its own tokens
            and its equal, consecutive share of the experts, and ids are global.
        activation_format: as in `mlp`, for weights that are quantized and so have no backward.
    """
    options = LayerOptions(activation, gate_interleave, forced_backend(backend), activation_format)
    call = to_call("moe", options, LayerInputs(x, topk_weights, topk_ids, w1, b1, w2, b2))
    if group is None and isinstance(x, Tensor) and x.ndim == 2:
        return _moe(*call)
    _check_tokens(call[1])
    return over_rows(partial(_run, call, group), call[1].x, topk_ids, topk_weights)


def _run(call: tuple[Any, ...], group: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    options, inputs, *histories = call

    def run(x: Tensor, ids: Tensor, weights: Tensor, sorted_rows: int | None = None) -> Tensor:
        local = inputs._replace(x=x, topk_ids=ids, topk_weights=weights)
        return _moe(options._replace(sorted_rows=sorted_rows), local, *histories)

    # Fake tensors cannot be sent. `explain` shows what a rank does with those that it receives.
    if group is None or (not is_compiling() and active_fake_mode()):
        return run(x, ids, weights)
    from hybrid._autograd.expert_parallel import run_across  # it imports the slow compiler

    _check(options, inputs._replace(x=x, topk_ids=ids, topk_weights=weights))
    parameters = (inputs.w1, inputs.b1, inputs.w2, inputs.b2)
    return run_across(group, run, x, ids, weights, parameters, options.backend)


def _check_tokens(t: LayerInputs) -> None:
    check_tensor("x", t.x, FLOATS)
    if t.x.ndim:  # else `over_rows` refuses it
        check_tensor("topk_ids", t.topk_ids, INDICES, t.x.device, t.x.ndim)
        check_shape("topk_ids", t.topk_ids, (*t.x.shape[:-1], t.topk_ids.shape[-1]))
        check_tensor("topk_weights", t.topk_weights, FLOATS, t.x.device)
        check_shape("topk_weights", t.topk_weights, t.topk_ids.shape)


def _check(options: LayerOptions, inputs: LayerInputs) -> None:
    _check_tokens(inputs)
    check_choices(inputs.topk_ids)
    width = check_first_projection("moe", options, inputs, experts=(None,))
    if (experts := inputs.w1.shape[0]) == 0:
        raise ValueError(f"w1 has shape {tuple(inputs.w1.shape)}; expected at least one expert")
    check_projection("moe", options, inputs, 2, (experts, inputs.x.shape[1], width))


def _results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    rows = t.topk_ids.numel() if options.sorted_rows is None else options.sorted_rows
    experts, n, _ = t.w1.shape
    routing = (t.topk_ids.shape, (experts + 1,), (table_size(experts),), (rows,))
    values = (t.x.shape, (rows, n))
    return [(shape, t.x.dtype) for shape in values] + [(shape, torch.int32) for shape in routing]


_moe = differentiable(Layer("moe", _check, _results, plan_moe, plan_moe_backward))
