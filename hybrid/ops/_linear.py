"""`linear` and `mlp`: dense layers with the bias and the activation fused into their GEMMs."""

from typing import Any

from torch import Tensor

from hybrid._autograd.layer import differentiable
from hybrid._core.settings import forced_backend
from hybrid._plan.layers import dense
from hybrid._plan.layers.layer import Layer, LayerInputs, LayerOptions
from hybrid.quantized import QuantizedTensor

from ._layer import activated_width, check_first_projection, check_projection, over_rows, to_call


def linear(
    x: Tensor,
    weight: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    gate_interleave: int | None = None,
    activation_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """``activation(x @ weight.T + bias)`` in one kernel. Differentiable.

    Args:
        x: (..., K).
        weight: (N, K), as `torch.nn.Linear` stores it. With a `QuantizedTensor` there is no
            backward.
        bias: (N,).
        activation, gate_interleave: as in `gemm_act`. A gated activation halves the width.
        activation_format: a format, such as "fp8_1x128", to which x is quantized for a quantized
            weight. By default only the weight is quantized.
    """
    options = LayerOptions(activation, gate_interleave, forced_backend(backend), activation_format)
    return _run(_linear, "linear", options, LayerInputs(x, None, None, weight, bias))


def mlp(
    x: Tensor,
    w1: Tensor | QuantizedTensor,
    w2: Tensor | QuantizedTensor,
    *,
    activation: str | None = "swiglu",
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    gate_interleave: int | None = None,
    activation_format: str | None = None,
    backend: str | None = None,
) -> Tensor:
    """``activation(x @ w1.T + b1) @ w2.T + b2`` in two kernels. Differentiable.

    Only the preactivation is kept for backward, which recomputes the activation inside a GEMM.

    Args:
        x: (..., H).
        w1, b1: (2I, H) and (2I,) for a gated activation, else (I, H) and (I,).
        w2, b2: (N, I) and (N,).
        activation, gate_interleave: as in `gemm_act`.
        activation_format: as in `linear`, for the input of each GEMM.
    """
    options = LayerOptions(activation, gate_interleave, forced_backend(backend), activation_format)
    return _run(_mlp, "mlp", options, LayerInputs(x, None, None, w1, b1, w2, b2))


def _run(layer: Any, name: str, options: LayerOptions, inputs: LayerInputs) -> Tensor:
    if isinstance(inputs.x, Tensor) and inputs.x.ndim == 2:
        return layer(*to_call(name, options, inputs))
    return over_rows(lambda x: _run(layer, name, options, inputs._replace(x=x)), inputs.x)


def _check_linear(options: LayerOptions, inputs: LayerInputs) -> None:
    check_first_projection("linear", options, inputs)


def _check_mlp(options: LayerOptions, inputs: LayerInputs) -> None:
    width = check_first_projection("mlp", options, inputs)
    check_projection("mlp", options, inputs, 2, (None, width))


def _linear_results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    widths = [activated_width(options, t), *([t.w1.shape[0]] if options.activation else [])]
    return [((t.x.shape[0], width), t.x.dtype) for width in widths]


def _mlp_results(options: LayerOptions, t: LayerInputs) -> list[Any]:
    return [((t.x.shape[0], weight.shape[0]), t.x.dtype) for weight in (t.w2, t.w1)]


_linear = differentiable(
    Layer("linear", _check_linear, _linear_results, dense.plan_linear, dense.plan_linear_backward)
)
_mlp = differentiable(
    Layer("mlp", _check_mlp, _mlp_results, dense.plan_mlp, dense.plan_mlp_backward)
)
