"""`linear` and `mlp`: layers with the bias and the activation fused into their GEMMs."""

from typing import Any

import torch
from torch import Tensor

from hybrid._autograd.layer import differentiable
from hybrid._core.checks import check_count, check_shape, check_tensor
from hybrid._core.operands import INDICES
from hybrid._core.problem import table_size
from hybrid._core.settings import forced_backend
from hybrid._plan.layers import dense
from hybrid._plan.layers.layer import Layer, LayerInputs, LayerOptions
from hybrid.activation import Activation, activation_name
from hybrid.quantized import QuantizedTensor

from ._layer import Pair, run_layer
from ._layer_checks import (
    activated_width,
    check_first_projection,
    check_output_width,
    check_projection,
    results,
)


def linear(
    x: Tensor | QuantizedTensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | Activation | None = None,
    gate_interleave: int | None = None,
    activation_format: str | None = None,
    recipe: str | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fuse_wgrad_accumulation: bool = False,
    sm_count: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """``activation(x @ weight.T + bias)`` in one kernel.

    Differentiable, unless x is quantized or `out` is given.

    Args:
        x: (..., K). It may be quantized if the weight is.
        weight: (N, K), as `torch.nn.Linear` stores it. A `QuantizedTensor` is frozen: the other
            gradients are those that its dequantized values would give.
        bias: (N,).
        activation, gate_interleave: as in `gemm_act`. A gated activation halves the width.
        activation_format: a format, such as "fp8_1x128", to which x is quantized for a quantized
            weight. By default only the weight is quantized.
        recipe: "fp8", "fp8_16bit_wgrad" or "mxfp8", to train in FP8. The weight may then be in
            bf16, fp16 or fp32 whatever the dtype of x.
        out: where to write the result.
        out_dtype: bf16, fp16 or fp32; by default that of x, or bf16 if x is quantized.
        fuse_wgrad_accumulation: adds the weight's gradient to ``weight.main_grad``, in its GEMM.
        sm_count: how many SMs the GEMMs use, in backward too; by default all.
    """
    options = LayerOptions(
        activation_name(activation),
        gate_interleave,
        forced_backend(backend),
        activation_format,
        sm_count,
        recipe,
        out_dtype,
    )
    common, more = (x, None, None, weight, bias, None, None), None if out is None else {"out": out}
    return run_layer(_linear, options, common, fuse_wgrad_accumulation, more)


def mlp(
    x: Tensor | QuantizedTensor,
    w1: Tensor | QuantizedTensor | Pair,
    w2: Tensor | QuantizedTensor,
    *,
    activation: str | Activation | None = "swiglu",
    b1: Tensor | Pair | None = None,
    b2: Tensor | None = None,
    gate_interleave: int | None = None,
    row_scale: Tensor | None = None,
    cu_seqlens_m: Tensor | None = None,
    masked_m: Tensor | None = None,
    expected_m: int | None = None,
    activation_format: str | None = None,
    recipe: str | None = None,
    out: Tensor | None = None,
    fuse_wgrad_accumulation: bool = False,
    sm_count: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """``(row_scale * activation(x @ w1.T + b1)) @ w2.T + b2`` in two kernels.

    Differentiable, unless x is quantized or `masked_m` or `out` is given. Only the preactivation
    is kept for backward, which recomputes the activation inside a GEMM. Arguments that are not
    listed here are as in `linear`.

    Args:
        x: (..., H).
        w1, b1: (2I, H) and (2I,) for a gated activation, else (I, H) and (I,). Or each a
            pair (gate, up) of (I, H) and of (I,), which is read in place.
        w2, b2: (N, I) and (N,).
        row_scale: one factor for each row of x, such as its router weight.
        cu_seqlens_m: (E+1,). Rows ``cu[e]:cu[e+1]`` of x (ΣM, H) go to expert e. Weights and biases
            then have a leading dimension E. Other rows are zero, or untouched in `out`.
        masked_m: (E,). The same for the first ``masked_m[e]`` rows of x (E, capacity, H).
        expected_m: with either, about how many rows an expert has. It guides the choice of kernels.
        activation_format: for the input of each GEMM, unless that is a quantized x.
        out: where to write the result. It may be x.
    """
    options = LayerOptions(
        activation_name(activation),
        gate_interleave,
        forced_backend(backend),
        activation_format,
        sm_count,
        recipe,
    )
    extents, more = cu_seqlens_m if masked_m is None else masked_m, None
    if extents is not None or expected_m is not None:
        options = _with_groups(options, cu_seqlens_m, masked_m, expected_m)
    if extents is not None or row_scale is not None or out is not None:
        more = {"out": out, "row_scale": row_scale, "extents": extents}
    return run_layer(_mlp, options, (x, None, None, w1, b1, w2, b2), fuse_wgrad_accumulation, more)


def _with_groups(
    options: LayerOptions, cu_seqlens_m: Any, masked_m: Any, expected_m: Any
) -> LayerOptions:
    if cu_seqlens_m is not None and masked_m is not None:
        raise ValueError("cu_seqlens_m and masked_m are both given; expected one")
    if cu_seqlens_m is None and masked_m is None:
        raise ValueError("expected_m is given alone; expected it with masked_m or cu_seqlens_m")
    if expected_m is not None:
        check_count("expected_m", expected_m, 0)
    grouping = "cu_seqlens_m" if masked_m is None else "masked_m"
    return options._replace(grouping=grouping, expected_m=expected_m)


def grouped_linear(
    options: LayerOptions, x: Tensor, weight: Tensor, bias: Any, cu: Tensor
) -> Tensor:
    """`linear` with no activation, on rows that are sorted as `mlp` takes them."""
    options, common = options._replace(grouping="cu_seqlens_m"), (x, None, None, weight, bias)
    return run_layer(_linear, options, (*common, None, None), False, {"extents": cu})


def _experts(options: LayerOptions) -> tuple[None, ...]:
    return () if options.grouping == "batch" else (None,)


def _check_linear(options: LayerOptions, inputs: LayerInputs) -> None:
    check_output_width(inputs, check_first_projection("linear", options, inputs, _experts(options)))


def _check_mlp(options: LayerOptions, inputs: LayerInputs) -> None:
    width = check_first_projection("mlp", options, inputs, _experts(options))
    experts = tuple(inputs.w1.shape[:-2])
    check_projection("mlp", options, inputs, 2, (*experts, None, width))
    check_output_width(inputs, inputs.w2.shape[-2])
    if experts:
        check_tensor(options.grouping, inputs.extents, INDICES, inputs.x.device)
        if options.grouping == "masked_m":
            check_shape("masked_m", inputs.extents, experts)
            check_shape("x", inputs.x, (*experts, *inputs.x.shape[1:]))
        else:
            check_shape("cu_seqlens_m", inputs.extents, (experts[0] + 1,))


def _linear_results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    count = 2 if options.activation else 1
    return results(options, t, activated_width(options, t))[:count] + _groups(t)


def _mlp_results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    return results(options, t, t.w2.shape[-2]) + _groups(t)


def _groups(t: LayerInputs) -> list[Any]:
    sizes = () if t.extents is None else (t.w1.shape[0] + 1, table_size(t.w1.shape[0]))
    return [((size,), torch.int32) for size in sizes]


_linear = differentiable(
    Layer("linear", _check_linear, _linear_results, dense.plan_linear, dense.plan_linear_backward)
)
_mlp = differentiable(
    Layer("mlp", _check_mlp, _mlp_results, dense.plan_mlp, dense.plan_mlp_backward)
)
