"""Quantized operands as the Blackwell kernel takes them. No DSL import.

The kernel counts K in bytes, and reads block scales in M32x4 order.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from hybrid._backends import FixedLaunch, Launch, adapter, for_each_size
from hybrid._backends.cute.support import fp8_format
from hybrid._core.formats import FP32, Format, swizzled_shape
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Matrix, Problem
from hybrid.cute_kernels.formats import base
from hybrid.cute_kernels.formats.block_scaled import BlockScaled
from hybrid.cute_kernels.sm100.resources import ATOM_BYTES, MMA_K_BYTES

from .power_of_two import as_mxfp8


def unsupported_reason(problem: Problem) -> str | None:
    """Why the tensor cores cannot multiply these operands, or the epilogue quantize, or None."""
    a, b, x = problem.a_format, problem.b_format, problem.layouts
    if problem.quantize_to and problem.quantize_to.name != "mxfp8":
        return f"the epilogue does not quantize to {problem.quantize_to.name}"
    if not b:
        half = x.a.dtype in (torch.bfloat16, torch.float16)
        return None if half else f"the operands are {x.a.dtype}, not bfloat16 or float16"
    if not a:
        return "the tensor cores take quantized operands only if both are quantized"
    if a.scale is b.scale is FP32:
        return reason if isinstance(reason := fp8_format(problem), str) else None
    if (a.scale, a.block_k, a.element.per_byte) != (b.scale, b.block_k, b.element.per_byte):
        return f"no MMA multiplies {a.name} by {b.name}"
    if problem.grouping is Grouping.VARLEN_K and (x.a_idx or a.element.per_byte > 1):
        return "under cu_seqlens_k, quantized operands must be FP8 and not gathered"
    if problem.swizzled_scales:
        if not (x.a_scales.aligned and x.b_scales.aligned):
            return "the scales do not start on a 16-byte boundary"
        if problem.k % (mma_k := MMA_K_BYTES * a.element.per_byte):
            return f"K is no multiple of {mma_k}, so an MMA would read the padding of the scales"
    return None


def kernel_format(problem: Problem) -> base.Format:
    if (format := problem.b_format) is None:
        return base.UNSCALED
    if format.scale is FP32:
        return cast(base.Format, fp8_format(problem))
    return BlockScaled(format.scale.name, cast(int, format.block_k))


def _block_scaled(problem: Problem) -> Format | None:
    return problem.a_format if problem.a_format and problem.a_format.scale is not FP32 else None


def _plain_scales(problem: Problem) -> list[tuple[tuple[int, ...], tuple[int, ...], int]]:
    """For a and for b: the shape and strides of the scales to swizzle, and their ragged groups.

    Where gate and up are halves, each half of b is swizzled on its own.
    """
    a, b = problem.layouts.a_scales, problem.layouts.b_scales.transposed
    if problem.layouts.a_idx:  # they are gathered first
        a = Matrix(a.dtype, problem.m, a.cols, 0, a.cols, 1)
    if problem.layouts.b_scales_up:  # they are concatenated first
        b = Matrix(b.dtype, problem.n, b.cols, b.group_stride and problem.n * b.cols, b.cols, 1)
    halves = 2 if problem.has_halves and problem.epilogue is Epilogue.ACT else 1
    ragged = problem.groups if problem.grouping is Grouping.VARLEN_M else 1
    return [
        (
            (problem.groups if x.group_stride else 1, parts, x.rows // parts, x.cols),
            (x.group_stride, x.rows // parts * x.row_stride, x.row_stride, x.col_stride),
            groups,
        )
        for x, parts, groups in ((a, 1, ragged), (b, halves, 1))
    ]


def lowered(problem: Problem) -> Problem:
    """A supported `problem`, as the kernel sees it: scales have a row for each row of atoms."""
    problem = as_mxfp8(problem)
    if (format := _block_scaled(problem)) is None:
        return problem
    layouts = []
    for shape, strides, groups in _plain_scales(problem):
        _, parts, down, across, *_ = swizzled_shape(shape, groups)
        rows, cols = parts * down, across * ATOM_BYTES
        layouts.append(Matrix(torch.uint8, rows, cols, rows * cols if strides[0] else 0, cols, 1))
    problem = problem.with_layouts(
        a_scales=layouts[0], b_scales=layouts[1].transposed, b_scales_up=None
    )
    return replace(problem, k=problem.k // format.element.per_byte)


def with_lowering(problem: Problem, launch: Launch) -> Launch:
    """Turns a `launch` of ``lowered(problem)`` into one of `problem`.

    Every call swizzles the weight's scales too, since a kept copy could go stale unseen.
    """

    def plan_size(sized: Problem) -> FixedLaunch:
        sizes, (of_a, of_b) = lowered(sized).sizes, _plain_scales(sized)
        if sized.swizzled_scales:
            return lambda x: launch(x, sizes)

        def run(x: Operands) -> None:
            offsets = x.extents if sized.grouping is Grouping.VARLEN_M else None
            b = x.b_scales
            if x.b_scales_up is not None:
                layout, matrices = sized.layouts.b_scales.transposed, of_b[0][0]
                b = torch.cat(
                    [layout.view(half, matrices) for half in (b, x.b_scales_up)], 1
                ).contiguous()
            a = _gathered(sized, x) if sized.layouts.a_idx else x.a_scales
            a, b = _swizzle(a, *of_a, offsets), _swizzle(b, *of_b, None)
            launch(x._replace(a_scales=a, b_scales=b), sizes)

        return run

    return for_each_size(problem, plan_size) if _block_scaled(problem) else launch


def _gathered(problem: Problem, x: Operands) -> Tensor:
    """The scales of a's gathered rows. An index out of range reads zeros, so it gets no NaN."""
    scales = problem.layouts.a_scales.view(x.a_scales, 1)[0]
    index = problem.layouts.a_idx.view(x.a_idx, 1)[0, 0]
    if len(scales) == 0:
        return scales.new_zeros(len(index), scales.shape[1])
    rows = index.clamp(0, len(scales) - 1)
    return (scales.index_select(0, rows) * (rows == index)[:, None]).contiguous()


def _swizzle(
    scales: Tensor,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    groups: int,
    offsets: Tensor | None,
) -> Tensor:
    swizzled = scales.new_empty(swizzled_shape(shape, groups))
    adapter("triton").swizzle(scales.as_strided(shape, strides), swizzled, offsets, False)
    return swizzled
