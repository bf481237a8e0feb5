"""`moe`: the experts of a mixture-of-experts layer.

Each (token, choice) pair is one row, and `route` sorts the rows by expert. The GEMMs gather tokens
as they load them, and `combine` sums each token's rows. Rows past the last expert's belong to
skipped choices and reach nothing, so every buffer is passed in uninitialised and never zeroed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..dispatch import recording
from ..quantized import QuantizedTensor
from . import _quantized_layers
from ._activation import activation as activate
from ._autocast import autocast
from ._checks import FLOATS, INDICES, check_shape, check_tensor
from ._gemm import gemm, gemm_act, gemm_dact
from ._layer import Options, differentiable, weight_gradient
from ._layer_inputs import (
    activated_width,
    as_rows,
    check_input,
    check_projection,
    checked_options,
    row_major,
    unflatten_like,
)
from ._modes import refuse_transforms
from ._routing import route
from ._rows import row_kernels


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
    refuse_transforms()  # before a traced size reaches `route`
    check_input(x)
    x, w1, b1, w2, b2 = autocast(x, w1, b1, w2, b2)
    *batch, width = x.shape
    check_tensor("topk_ids", topk_ids, INDICES, x.device, x.ndim)
    check_shape("topk_ids", topk_ids, (*batch, topk_ids.shape[-1]))
    check_tensor("topk_weights", topk_weights, FLOATS, x.device)
    check_shape("topk_weights", topk_weights, topk_ids.shape)
    check_projection(x, ("w1", "b1"), w1, b1, (None, None, width))
    options = checked_options(activation, gate_interleave, backend)
    num_experts, hidden = w1.shape[0], activated_width("w1", w1, options)
    if num_experts == 0:
        raise ValueError(f"w1 has shape {tuple(w1.shape)}; expected at least one expert")
    check_projection(x, ("w2", "b2"), w2, b2, (num_experts, width, hidden))
    quantized = _quantized_layers.uses_quantized(activation_format, w1=w1, w2=w2)

    def run(x: Tensor, ids: Tensor, weights: Tensor, kept: int | None = None) -> Tensor:
        cu_seqlens, a_idx, rows = route(ids, num_experts, backend=options.backend)
        if kept is not None:  # the host knows how many choices are not skipped
            a_idx = a_idx[:kept]
        if quantized:
            arguments = (x, (w1, b1, w2, b2), weights.contiguous(), (cu_seqlens, a_idx, rows))
            return _quantized_layers.experts(options, activation_format, *arguments)
        routing = (None if b2 is None else ids, cu_seqlens, a_idx, rows)
        return _experts(options, x, w1, b1, w2, b2, weights.contiguous(), *routing)

    tokens = (as_rows(x), as_rows(topk_ids), as_rows(topk_weights))
    # `explain` sends nothing, and shows what a rank does with the tokens that it receives.
    if group is None or (not is_compiling() and recording.get() is not None):
        return unflatten_like(run(*tokens), x)
    from ._expert_parallel import run_across  # it imports the compiler, which is slow

    return unflatten_like(run_across(group, run, *tokens, (w1, b1, w2, b2), options.backend), x)


def _forward(
    options: Options,
    keep: bool,
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    weights: Tensor,
    ids: Tensor | None,
    cu_seqlens: Tensor,
    a_idx: Tensor,
    rows: Tensor,
) -> tuple[Tensor, Tensor | None]:
    count, backend = a_idx.shape[0], options.backend
    preact, hidden = gemm_act(
        row_major(x),
        w1.mT,
        options.activation,
        bias=b1,
        gate_interleave=options.gate_interleave,
        store_preact=keep,
        preact_out=x.new_empty(count, w1.shape[1]) if keep else None,
        postact_out=x.new_empty(count, w2.shape[2]),
        cu_seqlens_m=cu_seqlens,
        a_idx=a_idx,
        backend=backend,
    )
    y = x.new_empty(count, x.shape[1])
    gemm(hidden, w2.mT, bias=b2, out=y, cu_seqlens_m=cu_seqlens, backend=backend)
    del hidden
    return row_kernels(x.device, backend).combine(y, rows, weights), preact


def _backward(
    options: Options, needs: Sequence[bool], grad: Tensor, preact: Tensor, *tensors: Tensor
) -> tuple[Tensor | None, ...]:
    x, w1, b1, w2, b2, weights, ids, cu_seqlens, a_idx, rows = tensors
    need_x, need_w1, need_b1, need_w2, need_b2, need_weights = needs[:6]
    dx = dw1 = db1 = dw2 = db2 = dweights = None
    count, backend = a_idx.shape[0], options.backend
    kernels = row_kernels(grad.device, backend)
    by_depth: dict[str, Any] = {"cu_seqlens_k": cu_seqlens, "a_idx": a_idx, "backend": backend}

    # A row's output is scale * (act(preact) @ w2.T + b2). With the scale moved onto the activation,
    # the GEMMs gather `grad` as it is, and the scale's gradient needs no expert's output.
    grad = row_major(grad)
    scale = kernels.sort_weights(weights, rows, count)
    factored = grad.dtype is torch.float16
    row_scale, alpha, row_alpha = _factored(scale, cu_seqlens) if factored else (scale, 1.0, 1.0)
    hidden: Any = None
    if need_x or need_w1 or need_b1 or need_weights:
        dpreact, hidden, dscale = gemm_dact(
            grad,
            w2,
            preact,
            alpha=alpha,
            row_scale=row_scale,
            dpreact_out=torch.empty_like(preact),
            postact_out=grad.new_empty(count, w2.shape[2]),
            cu_seqlens_m=cu_seqlens,
            a_idx=a_idx,
            **options._asdict(),
        )
    elif need_w2:
        hidden = activate(preact, **options._asdict()).mul_(row_scale[:, None])
    if need_w2:
        dw2 = weight_gradient(grad.T, hidden, torch.empty_like(w2), alpha=alpha, **by_depth)
    del hidden
    if need_b2:
        db2 = torch.empty_like(b2).copy_(kernels.group_sums(grad, cu_seqlens, a_idx, scale))
    if need_weights:
        assert dscale is not None
        if factored:
            dscale /= row_alpha
        if b2 is None:
            dweights = kernels.unsort(dscale, rows, weights.dtype)
        else:
            dweights = kernels.unsort(dscale, rows, torch.float32)
            dweights = dweights.add_(kernels.bias_dots(grad, b2, ids)).to(weights.dtype)
    if need_b1:
        db1 = torch.empty_like(b1).copy_(kernels.group_sums(dpreact, cu_seqlens, None, None))
    if need_x:  # before dw1 exists, since this has the larger temporary
        dx = grad.new_empty(count, grad.shape[1])
        gemm(dpreact, w1, out=dx, cu_seqlens_m=cu_seqlens, backend=backend)
        dx = kernels.combine(dx, rows, None)
    if need_w1:
        dw1 = torch.empty_like(w1)
        weight_gradient(row_major(x).T, dpreact, dw1.mT, **by_depth)
    return dx, dw1, db1, dw2, db2, dweights, None, None, None, None


def _factored(scale: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`scale` as a factor for each row and one for each expert, and the latter for each row.

    An activation times a small weight can underflow in fp16, and a loss scale does not reach it. So
    each expert's largest weight is taken out, to be applied in fp32.
    """
    rows = torch.arange(len(scale), dtype=cu_seqlens.dtype, device=scale.device)
    experts = torch.bucketize(rows, cu_seqlens[1:], right=True)  # one more holds the unused rows
    largest = scale.new_zeros(len(cu_seqlens)).scatter_reduce_(0, experts, scale.abs(), "amax")
    largest = largest.nan_to_num_(1.0).clamp_(2**-40, 1.0)
    by_row = largest[experts]
    return scale / by_row, largest[:-1], by_row


def _shapes(
    options: Options, x: Tensor, w1: Tensor, *rest: Tensor
) -> tuple[Sequence[int], Sequence[int]]:
    *_, a_idx, _rows = rest
    return x.shape, (a_idx.shape[0], w1.shape[1])


_experts = differentiable("moe", _forward, _backward, _shapes)
