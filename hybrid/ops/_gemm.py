"""The GEMM ops. Each only gathers its arguments into a `Call`.

They pass its fields by position, since keywords would add to the host time of every call.
"""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._settings import forced_backend
from ..config import GemmConfig
from ..quantized import QuantizedTensor
from ._call import Call
from ._checks import FLOATS, check_tensor
from ._execute import plain_product
from ._gemm_routes import run

_Call: Any = Call  # given operands that may be quantized, which `run` takes apart


def _factor(name: str, value: Any) -> tuple[Tensor | None, float]:
    """alpha or beta as `Call` holds it: a tensor or None, and a float."""
    if type(value) is float:
        return None, value
    if isinstance(value, Tensor):
        return value, 1.0
    if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected a float or an fp32 tensor")
    return None, float(value)


def gemm(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    *,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    cu_seqlens_m: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    a_idx: Tensor | None = None,
    masked_m: Tensor | None = None,
    group_order: Tensor | None = None,
    signals: Tensor | None = None,
    backend: str | None = None,
    sm_count: int | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """``alpha * (a @ b) + beta * c + bias``, accumulated in fp32.

    Differentiable in a, b, c and bias, unless b is quantized or cu_seqlens_k, masked_m or out is
    given.

    Args:
        a, b: (M, K) and (K, N), of one dtype and any strides. Either may have a batch dimension.
            Both, or b alone, may be a `QuantizedTensor` whose blocks run along K.
        c: shaped like the result. It is not read if beta is 0.
        bias: (N,), or (G, N) for each batch or group.
        alpha, beta: floats, or fp32 tensors with one element or one for each batch or group.
        out: where to write the result. It may be `c`.
        out_dtype: bf16, fp16 or fp32; by default that of `a`, or bf16 if `a` is quantized.
        cu_seqlens_m: (G+1,). Rows ``cu[g]:cu[g+1]`` of a (ΣM, K) are multiplied by ``b[g]``.
        cu_seqlens_k: (G+1,). Group g sums over ``cu[g]:cu[g+1]`` of K, giving (G, M, N).
        a_idx: gathers the rows of `a` under cu_seqlens_m, or its columns under cu_seqlens_k.
        masked_m: (G,). Only the first ``masked_m[g]`` rows of batch g are computed.
        group_order: (G,). The order in which groups are started.
        signals: (G,), zeroed, with masked_m. Entry g reaches `sm_count` once group g is written.
        backend: forces "cute_sm90", "cute_sm100", "triton" or "torch".
        sm_count: how many SMs to use; by default all.
        config: overrides the heuristic's choices.
    """
    if (
        not is_compiling()
        and c is bias is out is out_dtype is sm_count is config is None
        and cu_seqlens_m is cu_seqlens_k is a_idx is masked_m is group_order is signals is None
        and type(alpha) is type(beta) is float
        and alpha == 1.0
        and (product := plain_product(a, b, backend)) is not None
    ):
        return product
    alpha_tensor, alpha = _factor("alpha", alpha)
    beta_tensor, beta = _factor("beta", beta)
    call = _Call(
        a, b, c, bias, alpha_tensor, beta_tensor, None,
        cu_seqlens_m, cu_seqlens_k, masked_m, a_idx, group_order, None, None, None, None,
        out, None, None, signals, alpha, beta,
        "gemm", None, None, True, out_dtype, None, None, None,
        forced_backend(backend), sm_count, config,
    )  # fmt: skip
    return run(call)[0]


def gemm_act(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    activation: str | None,
    *,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    row_scale: Tensor | None = None,
    gate_interleave: int | None = None,
    store_preact: bool = True,
    preact_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quantize_to: str | None = None,
    amax: Tensor | None = None,
    cu_seqlens_m: Tensor | None = None,
    a_idx: Tensor | None = None,
    masked_m: Tensor | None = None,
    group_order: Tensor | None = None,
    signals: Tensor | None = None,
    backend: str | None = None,
    sm_count: int | None = None,
    config: GemmConfig | None = None,
) -> tuple[Tensor | None, Any]:
    """A GEMM and its activation in one kernel. Returns ``(preact or None, postact)``.

    preact is as `gemm` computes it, and ``postact = row_scale[:, None] * act(preact)``, from the
    unrounded fp32 preact. Arguments that are not listed here are as in `gemm`.

    Args:
        activation: a name. A gated one, such as "swiglu", halves the width.
        row_scale: one factor for each output row.
        gate_interleave: where gate and up lie in preact's columns, gate first. None is two halves,
            1 is alternating, and 32 is blocks of 32.
        store_preact: whether to write and return preact.
        preact_out, postact_out: where to write the results.
        quantize_to: a format. postact is then a `QuantizedTensor`, ready to be a GEMM's `a`.
        amax: fp32, one entry for each group. Raised in place to the group's largest ``|postact|``.
    """
    alpha_tensor, alpha = _factor("alpha", alpha)
    beta_tensor, beta = _factor("beta", beta)
    if not isinstance(store_preact, bool):
        raise TypeError(f"store_preact is {store_preact!r}; expected a bool")
    call = _Call(
        a, b, c, bias, alpha_tensor, beta_tensor, row_scale,
        cu_seqlens_m, None, masked_m, a_idx, group_order, None, None, None, None,
        preact_out, postact_out, amax, signals, alpha, beta,
        "gemm_act", activation, gate_interleave, store_preact,
        out_dtype, None, None, quantize_to, forced_backend(backend), sm_count, config,
    )  # fmt: skip
    return run(call)[:2]


def gemm_dact(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    preact: Tensor,
    activation: str | None,
    *,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    row_scale: Tensor | None = None,
    gate_interleave: int | None = None,
    dpreact_out: Tensor | None = None,
    postact_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    quantize_to: str | None = None,
    amax: Tensor | None = None,
    cu_seqlens_m: Tensor | None = None,
    a_idx: Tensor | None = None,
    masked_m: Tensor | None = None,
    group_order: Tensor | None = None,
    signals: Tensor | None = None,
    backend: str | None = None,
    sm_count: int | None = None,
    config: GemmConfig | None = None,
) -> tuple[Any, Tensor, Tensor | None]:
    """A GEMM fused with an activation's backward: ``(dpreact, postact, drow_scale or None)``.

    ``g = alpha * (a @ b)`` is the gradient of ``postact = row_scale[:, None] * act(z)``, where
    ``z = beta * preact``. dpreact is the gradient of z, postact is recomputed, and drow_scale is
    ``(g * act(z)).sum(-1)`` in fp32. Arguments that are not listed here are as in `gemm_act`.

    Args:
        preact: shaped like ``a @ b``, or twice as wide for a gated activation.
        dpreact_out: where to write dpreact. It may be `preact`.
        quantize_to: a format, in which dpreact is then returned.
        amax: raised in place to each group's largest ``|dpreact|``.
    """
    alpha_tensor, alpha = _factor("alpha", alpha)
    beta_tensor, beta = _factor("beta", beta)
    call = _Call(
        a, b, preact, None, alpha_tensor, beta_tensor, row_scale,
        cu_seqlens_m, None, masked_m, a_idx, group_order, None, None, None, None,
        dpreact_out, postact_out, amax, signals, alpha, beta,
        "gemm_dact", activation, gate_interleave, True,
        out_dtype, None, None, quantize_to, forced_backend(backend), sm_count, config,
    )  # fmt: skip
    return run(call)[:3]


def gemm_symmetric(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor | None = None,
    *,
    c: Tensor | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 1.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    sm_count: int | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """``alpha * (a @ b) + beta * c``, where the caller promises that ``a @ b`` and c are symmetric.

    One triangle is computed and mirrored, so the result equals its transpose bit for bit. `b`
    defaults to ``a.mT``. The arguments are as in `gemm`.
    """
    alpha_tensor, alpha = _factor("alpha", alpha)
    beta_tensor, beta = _factor("beta", beta)
    if b is None:
        if not isinstance(a, QuantizedTensor):
            check_tensor("a", a, FLOATS, ndim=(2, 3))
        b = a.mT
    call = _Call(
        a, b, c, None, alpha_tensor, beta_tensor, None,
        None, None, None, None, None, None, None, None, None,
        out, None, None, None, alpha, beta,
        "gemm_symmetric", None, None, True, out_dtype, None, None, None,
        forced_backend(backend), sm_count, config,
    )  # fmt: skip
    return run(call)[0]
