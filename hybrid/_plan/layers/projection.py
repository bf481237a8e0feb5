"""The step that all layers are made of: ``activation(x @ weight.T + bias)``, and its gradients."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.call import value_shape
from hybrid._core.formats import FORMATS, Format
from hybrid._core.layouts import matrix_of
from hybrid._core.memory import empty_like, empty_matrix, empty_strided, empty_vector
from hybrid._core.operands import Operands, layer_operands, paired_operands, plain_operands
from hybrid._core.problem import TMA_ALIGNMENT
from hybrid._plan.passes import padding

from .layer import LayerInputs, Parts, Planner


class Groups(NamedTuple):
    """How a layer's rows are sorted by expert. A dense layer has none of it."""

    extents: Any = None  # cu_seqlens, which never decrease and lie within the rows, or masked_m
    table: Any = None
    a_idx: Any = None  # None once the tokens have been gathered


DENSE = Groups()
_NOTHING = (None, None, None)
WEIGHT = ("b", "b_scales", "b_zeros")  # the operands that forward reads transposed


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
    return plan_addressable(example, either_major=not planner.grouped)


def _empty_batch(like: Tensor, rows: int, cols: int, dtype: torch.dtype) -> Tensor:
    """`empty_matrix` for a masked layer, whose rows are those of the batch `like`."""
    return like.new_empty((*like.shape[:-1], cols), dtype=dtype)


@lru_cache(1024)
def _part_layouts(format: Format, shape: tuple[int, ...]) -> list[Any]:
    """Each part's shape, strides and dtype, or None."""
    layouts = [
        (size, tuple(prod(max(n, 1) for n in size[i + 1 :]) for i in range(len(size))), dtype)
        for size, dtype in format.parts(shape)
    ]
    return [*layouts, None][:3]


def empty_parts(like: Tensor, shape: tuple[int, ...], format: Format) -> Parts:
    data, scales, extra = _part_layouts(format, shape)
    extra = extra and empty_strided(like, *extra)
    return empty_strided(like, *data), empty_strided(like, *scales), extra


def plan_input(planner: Planner, example: Tensor) -> Callable[[LayerInputs], Parts]:
    """A function that gives a layer's x as its first GEMM takes it."""
    options, light, masked = planner.options, planner.light, planner.masked
    if options.x_format:
        return lambda t: (t.x, t.x_scales, t.x_global)
    if options.activation_format is None:
        addressable = plan_addressable(example, not (planner.grouped or options.w1_format))
        return lambda t: (addressable(t.x), None, None)
    format = FORMATS[options.activation_format]

    def quantize(t: LayerInputs) -> Parts:
        parts = empty_parts(t.x, t.x.shape, format)
        light.quantize(t.x, format, True, *parts, row_counts=t.extents if masked else None)
        return parts

    return quantize


def shares_scales(planner: Planner) -> bool:
    """Whether `plan_input` lets rows share a scale. Rows with no expert must then be zeroed."""
    format = not planner.options.x_format and planner.options.activation_format
    return bool(format and FORMATS[format].spans_rows)


def plan_projection(
    planner: Planner,
    dtype: torch.dtype,
    weight: Tensor,
    a_format: str | None,
    b_format: str | None,
    zero_padding: tuple[str, ...] = (),
) -> Callable[..., Tensor]:
    """``project(a, weight, bias, groups, out or None) -> out``, where a and weight are `Parts`."""
    n, empty = weight.shape[-2], _empty_batch if planner.masked else empty_matrix
    gemm = planner.gemm(
        "gemm",
        "m",
        WEIGHT,
        zero_padding,
        out_dtype=dtype,
        a_format=a_format,
        b_format=b_format,
        batch_invariant=planner.options.batch_invariant,
    )

    def project(a: Parts, b: Parts, bias: Any, groups: Groups, out: Tensor | None) -> Tensor:
        if out is None:
            out = empty(a[0], a[0].shape[0], n, dtype)
        gemm(operands(a, b, bias, groups, out))
        return out

    return project


def plan_activated_projection(
    planner: Planner,
    n: int,
    keep: bool,
    quantize_to: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> Callable[..., tuple[Tensor | None, Parts]]:
    """``project(a, inputs, groups, out) ->`` preactivation (`n` wide) if `keep`, activation.

    The activation is `Parts`, of `out` if that is not None, and in `out_dtype` if that is given.
    """
    options, dtype = planner.options, planner.dtype
    width = n // 2 if ACTIVATIONS[options.activation].gated else n
    empty, out_dtype = _empty_batch if planner.masked else empty_matrix, out_dtype or dtype
    gemm = planner.gemm(
        "gemm_act",
        "m",
        WEIGHT,
        out_dtype=dtype,
        a_format=options.x_format or options.activation_format,
        b_format=options.w1_format,
        quantize_to=quantize_to,
        batch_invariant=options.batch_invariant,
    )

    def project(a: Parts, t: LayerInputs, groups: Groups, out: Tensor | None) -> Any:
        like = a[0]
        rows = (like if groups.a_idx is None else groups.a_idx).shape[0]
        preact = empty_matrix(like, rows, n, dtype) if keep else None
        if quantize_to:
            shape = (rows, *like.shape[1:-1], width)
            hidden = empty_parts(like, shape, FORMATS[quantize_to])
        else:
            hidden = empty(like, rows, width, out_dtype) if out is None else out, None, None
        x = operands(a, t.w1_parts, t.b1, groups, preact, hidden, None, t.row_scale)
        if t.w1_up is not None:
            x = paired_operands(x, t.w1_up, t.w1_up_scales, t.w1_up_global, t.b1_up)
        gemm(x)
        return preact, hidden

    return project


def operands(
    a: Parts,
    b: Parts,
    bias: Any,
    groups: Groups,
    out: Any,
    postact: Parts = _NOTHING,
    c: Any = None,
    row_scale: Any = None,
    drow_scale: Any = None,
    alpha: Any = 1.0,
) -> Operands:
    """Operands by position take less host time than by keyword."""
    if b[1] is bias is postact[0] is c is None and groups is DENSE:
        return plain_operands(a[0], b[0], out)  # a dense layer has no alpha
    leading = a[0], b[0], out, postact[0], c, bias, row_scale, drow_scale, alpha
    return layer_operands(leading, groups, a, b, postact)


def plan_gradient_operand(
    planner: Planner, through_weight: bool, of_weight: bool
) -> Callable[[Any, Groups], Any]:
    """``(grad, groups) ->`` the gradient as the GEMMs below take it.

    The flags say whether it is multiplied by the weight, and gives the weight's gradient.
    """
    return lambda grad, groups: grad


def _plan_through_weight(planner: Planner, op: str, weight: Tensor, format: str | None) -> Any:
    """The GEMM that multiplies a gradient by `weight`, and the width of that product."""
    gemm = planner.gemm(op, "m", b_format=format, b_blocks_along_n=format is not None)
    return gemm, value_shape(weight, format, -1)[-1]


def plan_input_gradient(planner: Planner, w1: Tensor) -> Callable[..., Tensor]:
    """``(grad, w1, groups, c) -> grad @ w1``, added to c if there is one. w1 is `Parts`."""
    gemm, width = _plan_through_weight(planner, "gemm", w1, planner.options.w1_format)

    def run(grad: Tensor, weight: Parts, groups: Groups, c: Tensor | None) -> Tensor:
        out = empty_matrix(grad, grad.shape[0], width, grad.dtype) if c is None else c
        gemm(operands((grad, None, None), weight, None, groups, out, _NOTHING, c))
        return out

    return run


def plan_input_operand(planner: Planner, example: Tensor) -> Callable[..., Any]:
    """``(x, grad, groups) ->`` a layer's x as the gradients of w1's halves take it."""
    addressable = plan_addressable(example, not planner.grouped)
    return lambda x, grad, groups: addressable(x)


def plan_weight_gradient(planner: Planner, gathers_x: bool = False) -> Callable[..., Any]:
    """``(grad, x, weight, main, groups, alpha) -> alpha * grad.T @ x``, laid out as `weight`.

    If `main` is not None, the product is added to it and None is returned. `groups` gather the
    gradient, or else x.
    """
    gemm = planner.gemm("gemm", "k", ("a", "out", "c") if gathers_x else ("a",))

    def run(
        grad: Tensor, x: Tensor, weight: Tensor, main: Any, groups: Groups, alpha: Any = 1.0
    ) -> Tensor | None:
        if planner.rows == 0:  # even under a backend that declines K = 0
            return torch.zeros_like(weight) if main is None else None
        a, b = (x, grad) if gathers_x else (grad, x)  # only a can be gathered
        out = empty_like(weight) if main is None else main
        gemm(operands((a, None, None), (b, None, None), None, groups, out, c=main, alpha=alpha))
        return out if main is None else None

    return run


def empty_activation_gradient(preact: Tensor, width: int, scale: Any) -> tuple[Tensor, Tensor, Any]:
    """Room for the gradient of `preact`, the activation, and the gradient of any `scale`."""
    (rows, n), dtype = preact.shape, preact.dtype
    dscale = None if scale is None else empty_vector(preact, rows, torch.float32)
    return empty_matrix(preact, rows, n, dtype), empty_matrix(preact, rows, width, dtype), dscale


def plan_activation_gradient(
    planner: Planner, w2: Tensor, needs: LayerInputs
) -> Callable[..., tuple[Tensor, Tensor, Any]]:
    """``(grad, w2, preact, groups, row_scale, alpha) ->`` as `gemm_dact`, where w2 is `Parts`."""
    gemm, width = _plan_through_weight(planner, "gemm_dact", w2, planner.options.w2_format)

    def run(
        grad: Tensor, weight: Parts, preact: Tensor, groups: Groups, scale: Any, alpha: Any
    ) -> tuple[Tensor, Tensor, Any]:
        dpreact, hidden, dscale = empty_activation_gradient(preact, width, scale)
        epilogue = dpreact, (hidden, None, None), preact, scale, dscale, alpha
        gemm(operands((grad, None, None), weight, None, groups, *epilogue))
        return dpreact, hidden, dscale

    return run
