"""The step that all layers are made of: ``activation(x @ weight.T + bias)``, and its gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.formats import FORMATS, Format
from hybrid._core.layouts import matrix_of
from hybrid._core.memory import empty_like, empty_matrix
from hybrid._core.operands import Operands, plain_operands
from hybrid._core.problem import TMA_ALIGNMENT
from hybrid._plan.passes import padding

from .layer import Planner

# A matrix as a GEMM takes it: its elements and, if it is quantized, its scales and global scale.
Parts = tuple[Any, Any, Any]


class Groups(NamedTuple):
    """How an MoE layer's rows are sorted by expert. A dense layer has none of it."""

    cu_seqlens: Any = None
    table: Any = None
    a_idx: Any = None  # None once the tokens have been gathered


DENSE = Groups()


def plan_addressable(example: Tensor, either_major: bool) -> Callable[[Tensor], Tensor]:
    """A function that copies a matrix if TMA could not read it by rows, or else by columns.

    The gradient of a sum has stride 0, for example. One pass costs less than a slower GEMM.
    """
    layout = matrix_of(example)
    majors = (layout, layout.transposed) if either_major else (layout,)
    if any(each.tma_addressable(True) and each.row_stride >= each.cols for each in majors):
        return lambda x: x
    if layout.cols * example.itemsize % TMA_ALIGNMENT:  # no plain copy is aligned either
        return Tensor.contiguous
    return lambda x: x.clone(memory_format=torch.contiguous_format)


def plan_output_gradient(
    planner: Planner, example: Tensor, weight: Tensor
) -> Callable[[Tensor], Tensor]:
    """As `plan_addressable`, but rows of any width are padded here, once for both their GEMMs."""
    if padding.worth_sharing(example, planner.rows, weight.shape[-1], planner.options.backend):
        return lambda grad: padding.padded_copy(grad, planner.light.copy)
    return plan_addressable(example, either_major=True)


def _empty_parts(like: Tensor, rows: int, cols: int, format: Format) -> Parts:
    parts = [like.new_empty(shape, dtype=dtype) for shape, dtype in format.parts((rows, cols))]
    return parts[0], parts[1], parts[2] if format.two_level else None


def plan_input(planner: Planner, example: Tensor, either_major: bool) -> Callable[[Tensor], Parts]:
    """A function that gives a layer's input as its first GEMM takes it."""
    options, light = planner.options, planner.light
    if options.activation_format is None:
        addressable = plan_addressable(example, either_major and options.w1_format is None)
        return lambda x: (addressable(x), None, None)
    format = FORMATS[options.activation_format]

    def quantize(x: Tensor) -> Parts:
        parts = _empty_parts(x, x.shape[0], x.shape[1], format)
        light.quantize(x, format, True, *parts)
        return parts

    return quantize


def plan_projection(
    planner: Planner, dtype: torch.dtype, weight: Tensor, format: str | None
) -> Callable[..., Tensor]:
    """``project(a, weight, bias, groups) -> out``, where a and weight are `Parts`."""
    n, a_format = weight.shape[-2], planner.options.activation_format
    gemm = planner.gemm(
        "gemm", "m", ("b", "b_scales"), out_dtype=dtype, a_format=a_format, b_format=format
    )

    def project(a: Parts, b: Parts, bias: Tensor | None, groups: Groups) -> Tensor:
        out = empty_matrix(a[0], a[0].shape[0], n, dtype)
        gemm(_operands(a, b, bias, groups, out, None, None, None))
        return out

    return project


def plan_activated_projection(
    planner: Planner, dtype: torch.dtype, weight: Tensor, keep: bool, quantize_to: str | None
) -> Callable[..., tuple[Tensor | None, Parts]]:
    """As `plan_projection`, for w1. It returns the preactivation if `keep`, and the activation."""
    options, n = planner.options, weight.shape[-2]
    width = n // 2 if ACTIVATIONS[options.activation].gated else n
    gemm = planner.gemm(
        "gemm_act",
        "m",
        ("b", "b_scales"),
        out_dtype=dtype,
        a_format=options.activation_format,
        b_format=options.w1_format,
        quantize_to=quantize_to,
    )

    def project(a: Parts, b: Parts, bias: Tensor | None, groups: Groups) -> Any:
        like = a[0]
        rows = (like if groups.a_idx is None else groups.a_idx).shape[0]
        preact = empty_matrix(like, rows, n, dtype) if keep else None
        if quantize_to:
            hidden = _empty_parts(like, rows, width, FORMATS[quantize_to])
        else:
            hidden = empty_matrix(like, rows, width, dtype), None, None
        gemm(_operands(a, b, bias, groups, preact, *hidden))
        return preact, hidden

    return project


def _operands(
    a: Parts,
    b: Parts,
    bias: Any,
    groups: Groups,
    out: Any,
    postact: Any,
    out_scales: Any,
    out_global: Any,
) -> Operands:
    if b[1] is bias is postact is None and groups is DENSE:
        return plain_operands(a[0], b[0], out)
    if b[1] is None and groups is DENSE:  # fewer keywords take less host time
        return Operands(a[0], b[0], out, postact, bias=bias)
    return Operands(
        a[0],
        b[0],
        out,
        postact,
        bias=bias,
        extents=groups.cu_seqlens,
        table=groups.table,
        a_idx=groups.a_idx,
        a_scales=a[1],
        a_global=a[2],
        b_scales=b[1],
        b_global=b[2],
        out_scales=out_scales,
        out_global=out_global,
    )


def plan_input_gradient(planner: Planner) -> Callable[..., Tensor]:
    """``(grad, weight, groups) -> grad @ weight``"""
    gemm = planner.gemm("gemm", "m")

    def run(grad: Tensor, weight: Tensor, groups: Groups) -> Tensor:
        out = empty_matrix(grad, grad.shape[0], weight.shape[-1], grad.dtype)
        gemm(Operands(grad, weight, out, extents=groups.cu_seqlens, table=groups.table))
        return out

    return run


def plan_weight_gradient(planner: Planner, transposed: bool = False) -> Callable[..., Tensor]:
    """``(a, b, weight, groups, alpha) -> alpha * a.T @ b``, or its transpose, laid out as `weight`.

    Only a can be gathered.
    """
    gemm = planner.gemm("gemm", "k", ("a", "out") if transposed else ("a",))

    def run(a: Tensor, b: Tensor, weight: Tensor, groups: Groups, alpha: Any = 1.0) -> Tensor:
        if planner.rows == 0:  # even under a backend that declines K = 0
            return torch.zeros_like(weight)
        out, (extents, table, a_idx) = empty_like(weight), groups
        gemm(Operands(a, b, out, alpha=alpha, extents=extents, table=table, a_idx=a_idx))
        return out

    return run


def plan_activation_gradient(planner: Planner) -> Callable[..., tuple[Tensor, Tensor, Any]]:
    """``(grad, w2, preact, groups, row_scale, alpha) ->`` what `gemm_dact` returns."""
    gemm = planner.gemm("gemm_dact", "m")

    def run(
        grad: Tensor, w2: Tensor, preact: Tensor, groups: Groups, scale: Any, alpha: Any
    ) -> tuple[Tensor, Tensor, Any]:
        (rows, n), (extents, table, a_idx) = preact.shape, groups
        dpreact = empty_matrix(grad, rows, n, grad.dtype)
        hidden = empty_matrix(grad, rows, w2.shape[-1], grad.dtype)
        dscale = None if scale is None else empty_like(scale)
        gemm(
            Operands(
                *(grad, w2, dpreact, hidden),
                c=preact,
                row_scale=scale,
                drow_scale=dscale,
                alpha=alpha,
                extents=extents,
                table=table,
                a_idx=a_idx,
            )
        )
        return dpreact, hidden, dscale

    return run
