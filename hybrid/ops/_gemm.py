"""The GEMM ops. Each only gathers its arguments into `GemmOptions` and `Operands`."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hybrid._autograd.autocast import autocast
from hybrid._autograd.gemm import run_gemm
from hybrid._autograd.modes import plain_eager
from hybrid._core.call import GemmOptions
from hybrid._core.checks import check_tensor
from hybrid._core.formats import FORMATS, check_format
from hybrid._core.operands import FLOATS, Operands, extra_operand
from hybrid._core.settings import forced_backend, is_batch_invariant
from hybrid._plan.call import plain_product
from hybrid.activation import Activation, activation_name
from hybrid.config import GemmConfig
from hybrid.quantized import QuantizedTensor, assemble, has_e8m0_blocks, history_of, raw_parts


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
    expected_m: int | None = None,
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
        expected_m: with masked_m or cu_seqlens_m, about how many rows a group has. It only guides
            the choice of kernels, so any value gives the same result up to rounding.
        group_order: (G,). The order in which groups are started.
        signals: (G,), zeroed, with masked_m. Entry g reaches `sm_count` once group g is written.
        backend: forces "cute_sm90", "cute_sm100", "triton" or "torch".
        sm_count: how many SMs to use; by default all.
        config: overrides the heuristic's choices.
    """
    if (
        not is_compiling()
        and c is bias is out is out_dtype is sm_count is config is expected_m is None
        and cu_seqlens_m is cu_seqlens_k is a_idx is masked_m is group_order is signals is None
        and type(alpha) is type(beta) is float
        and alpha == 1.0
        and plain_eager((a, b)) is False
        and not is_batch_invariant()
        and (product := plain_product(a, b, forced_backend(backend))) is not None  # type: ignore[arg-type]
    ):
        return product
    grouping, extents = _grouping(cu_seqlens_m, cu_seqlens_k, masked_m)
    common = (grouping, forced_backend(backend), sm_count, config, out_dtype)
    return _run(
        GemmOptions("gemm", *common, expected_m=expected_m),
        a,
        b,
        alpha,
        beta,
        c=c,
        bias=bias,
        out=out,
        extents=extents,
        a_idx=a_idx,
        group_order=group_order,
        signals=signals,
    ).out


def gemm_act(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    activation: str | Activation | None,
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
    expected_m: int | None = None,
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
        activation: a name or an `Activation`. A gated one, such as "swiglu", halves the width.
        row_scale: one factor for each output row.
        gate_interleave: where gate and up lie in preact's columns, gate first. None is two halves,
            1 is alternating, and 32 is blocks of 32.
        store_preact: whether to write and return preact.
        preact_out, postact_out: where to write the results.
        quantize_to: a format. postact is then a `QuantizedTensor`, ready to be a GEMM's `a`.
        amax: fp32, one entry for each group. Raised in place to the group's largest ``|postact|``.
    """
    if not isinstance(store_preact, bool):
        raise TypeError(f"store_preact is {store_preact!r}; expected a bool")
    grouping, extents = _grouping(cu_seqlens_m, None, masked_m)
    common = (grouping, forced_backend(backend), sm_count, config, out_dtype)
    fusion = (activation_name(activation), gate_interleave, quantize_to)
    done = _run(
        GemmOptions("gemm_act", *common, *fusion, store_preact, expected_m=expected_m),
        a,
        b,
        alpha,
        beta,
        c=c,
        bias=bias,
        row_scale=row_scale,
        out=preact_out,
        postact=postact_out,
        amax=amax,
        extents=extents,
        a_idx=a_idx,
        group_order=group_order,
        signals=signals,
    )
    return done.out if store_preact else None, done.postact


def gemm_dact(
    a: Tensor | QuantizedTensor,
    b: Tensor | QuantizedTensor,
    preact: Tensor,
    activation: str | Activation | None,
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
    expected_m: int | None = None,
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
    grouping, extents = _grouping(cu_seqlens_m, None, masked_m)
    common = (grouping, forced_backend(backend), sm_count, config, out_dtype)
    fusion = (activation_name(activation), gate_interleave, quantize_to)
    done = _run(
        GemmOptions("gemm_dact", *common, *fusion, expected_m=expected_m),
        a,
        b,
        alpha,
        beta,
        c=preact,
        row_scale=row_scale,
        out=dpreact_out,
        postact=postact_out,
        amax=amax,
        extents=extents,
        a_idx=a_idx,
        group_order=group_order,
        signals=signals,
    )
    return done.out, done.postact, None if row_scale is None else done.drow_scale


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
    if b is None:
        if not isinstance(a, QuantizedTensor):
            check_tensor("a", a, FLOATS, ndim=(2, 3))
        b = a.mT
    backend = forced_backend(backend)
    options = GemmOptions("gemm_symmetric", "batch", backend, sm_count, config, out_dtype)
    return _run(options, a, b, alpha, beta, c=c, out=out).out


def _factor(name: str, value: Any) -> Tensor | float:
    if type(value) is float or isinstance(value, Tensor):
        return value
    if isinstance(value, bool) or not isinstance(value, (Real, torch.SymFloat, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected a float or an fp32 tensor")
    return float(value)


def _grouping(*extents: Tensor | None) -> tuple[str, Tensor | None]:
    """Which of cu_seqlens_m, cu_seqlens_k and masked_m is given, and its tensor."""
    names = ("cu_seqlens_m", "cu_seqlens_k", "masked_m")
    given = [(name, t) for name, t in zip(names, extents, strict=True) if t is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0][0]} and {given[1][0]} are both given; expected one")
    return given[0] if given else ("batch", None)


def _run(options: GemmOptions, a: Any, b: Any, alpha: Any, beta: Any, **operands: Any) -> Operands:
    """Takes quantized operands apart, and puts a quantized result together."""
    a, b = autocast(a, b)
    if is_batch_invariant():
        options = options._replace(batch_invariant=True)
    histories = []
    if isinstance(a, QuantizedTensor):
        if not isinstance(b, QuantizedTensor):
            raise TypeError(
                f"b has type {type(b).__name__}; expected a QuantizedTensor, since a is one"
            )
        parts = raw_parts("a", a, k_dim=-1)
        if has_e8m0_blocks(a) and has_e8m0_blocks(b):
            options = options._replace(e8m0_scales=True)
        if a.format == "int4":  # which kernels take only as b
            a = a.dequantize()
        else:
            options, histories = options._replace(a_format=a.format), [a._history]
            a, operands["a_scales"], operands["a_global"] = parts
    if isinstance(b, QuantizedTensor):
        options, histories = options._replace(b_format=b.format), [*histories, b._history]
        b, operands["b_scales"], extra = raw_parts("b", b, k_dim=-2)
        operands |= extra_operand(extra)
    if (format := options.quantize_to) is not None:
        check_format("quantize_to", format)
    given = Operands(a, b, alpha=_factor("alpha", alpha), beta=_factor("beta", beta), **operands)
    done = run_gemm(options, given, *histories)
    if format is None:
        return done
    name, global_scale = options.quantized_result, done.out_global
    parts = (
        getattr(done, name),
        done.out_scales,
        global_scale if FORMATS[format].two_level else None,
    )
    history = history_of(f"ops.{options.op} with quantize_to", *given, *histories)
    return done._replace(**{name: assemble(*parts, format, False, history)})
