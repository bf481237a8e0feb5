"""`linear`, `mlp` and `moe` on quantized weights, for inference."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..formats import FORMATS, check_blocks, check_format
from ..quantized import QuantizedTensor
from ._gemm import gemm, gemm_act
from ._gemm_quantized import check_pair
from ._layer import Options, is_opaque
from ._modes import refuse_backward
from ._quantize import quantize
from ._rows import row_kernels


def uses_quantized(activation_format: Any, **weights: Any) -> bool:
    """Whether any weight is quantized. All must be, and to match, if the activations are to be."""
    if activation_format is None:
        return any(isinstance(weight, QuantizedTensor) for weight in weights.values())
    format = check_format("activation_format", activation_format)
    for name, weight in weights.items():
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(
                f"{name} has type {type(weight).__name__}; expected a QuantizedTensor, since "
                "activation_format is given"
            )
        check_pair("activation_format", format, name, FORMATS[weight.format])
        check_blocks(name, weight.shape[-1], format)
    return True


def _input(x: Tensor, format: str | None, options: Options) -> Tensor | QuantizedTensor:
    return x.contiguous() if format is None else quantize(x, format, backend=options.backend)


def linear(options: Options, format: str | None, x: Tensor, weight: Any, bias: Any) -> Tensor:
    a, terms = _input(x, format, options), {"bias": bias, "out_dtype": x.dtype}
    if options.activation is None:
        return gemm(a, weight.mT, **terms, backend=options.backend)
    return gemm_act(a, weight.mT, **terms, store_preact=False, **options._asdict())[1]


def mlp(
    options: Options,
    format: str | None,
    x: Tensor,
    parameters: tuple[Any, ...],
    cu_seqlens: Tensor | None = None,
    a_idx: Tensor | None = None,
) -> Tensor:
    """With `cu_seqlens`, that of each expert on its rows of ``x[a_idx]``."""
    w1, b1, w2, b2 = parameters
    both: dict[str, Any] = {"out_dtype": x.dtype, "cu_seqlens_m": cu_seqlens}
    _, hidden = gemm_act(
        _input(x, format, options),
        w1.mT,
        bias=b1,
        store_preact=False,
        quantize_to=format,
        a_idx=a_idx,
        **both,
        **options._asdict(),
    )
    return gemm(hidden, w2.mT, bias=b2, **both, backend=options.backend)


def experts(
    options: Options,
    format: str | None,
    x: Tensor,
    parameters: tuple[Any, ...],
    weights: Tensor,
    routing: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    cu_seqlens, a_idx, rows = routing
    with torch.no_grad():
        y = mlp(options, format, x, parameters, cu_seqlens, a_idx)
        combine = _registered_combine if is_opaque(y, weights) else _combine
        out = combine(y, rows, weights, options.backend)
    sources = tree_leaves(parameters)
    return refuse_backward("ops.moe with quantized weights", out, x, weights, *sources)


def _combine(y: Tensor, rows: Tensor, weights: Tensor, backend: str | None) -> Tensor:
    return row_kernels(y.device, backend).combine(y, rows, weights)


_registered_combine = torch.library.custom_op("hybrid::combine", _combine, mutates_args=())
_registered_combine.register_fake(
    lambda y, rows, weights, backend: y.new_empty(rows.shape[0], y.shape[1])
)
