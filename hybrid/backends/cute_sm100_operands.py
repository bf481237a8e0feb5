"""Quantized operands as the Blackwell kernel takes them. No DSL import.

The kernel counts K in bytes, reads block scales in M32x4 order, and knows of no global scale: those
are multiplied into alpha.
"""

from dataclasses import replace

import torch

from ..cute_kernels.sm100.resources import ATOM_BYTES, ATOM_ROWS, MMA_K_BYTES
from ..formats import E2M1, FP32
from ..ops._swizzle import swizzle_scales, swizzled_once
from ..problem import Epilogue, Grouping, Matrix, Operands, Problem, Scales
from . import Launch
from .global_scales import folded_alpha, folded_vector


def flaw(problem: Problem) -> str | None:
    """Why the tensor cores cannot multiply these operands, or None."""
    if not problem.b_scales:
        half = problem.a.dtype in (torch.bfloat16, torch.float16)
        return None if half else f"the operands are {problem.a.dtype}, not bfloat16 or float16"
    if not problem.a_scales:
        return "the tensor cores take quantized operands only if both are quantized"
    a, b = problem.a_scales.format, problem.b_scales.format
    if any(format.scale is FP32 and format.block_k for format in (a, b)):
        return "the tensor cores have no fp32 scales, so those cannot change along K"
    if (a.scale, a.block_k, a.element.per_byte) != (b.scale, b.block_k, b.element.per_byte):
        return f"no MMA multiplies {a.name} by {b.name}"
    if problem.grouping is Grouping.VARLEN_K or problem.a_idx:
        return "cu_seqlens_k and a_idx need 16-bit operands"
    if problem.b_scales.swizzled:
        if not (problem.a_scales.matrix.aligned and problem.b_scales.matrix.aligned):
            return "the scales do not start on a 16-byte boundary"
        if problem.k % (depth := MMA_K_BYTES * a.element.per_byte):
            return f"K is no multiple of {depth}, so an MMA would read the padding of the scales"
    return None


def _halves(problem: Problem) -> int:
    return 2 if problem.has_halves and problem.epilogue is Epilogue.ACT else 1


def _swizzled(scales: Scales, rows: int, k: int, halves: int, spare: int) -> Matrix:
    """(rows, K) scales in M32x4 order, as a matrix of bytes with one row per strip."""
    strips = halves * -(-rows // halves // ATOM_ROWS) + spare
    size = -(-scales.format.scale_shape(rows, k)[1] // 4) * ATOM_BYTES
    group_stride = strips * size if scales.matrix.group_stride else 0
    return Matrix(torch.uint8, strips, size, group_stride, size, 1, aligned=True)


def lowered(problem: Problem) -> Problem:
    """An unflawed `problem`, as the kernel sees it."""
    a, b = problem.a_scales, problem.b_scales
    if not (a and b and a.format.block_k):
        return problem
    spare = problem.groups - 1 if problem.grouping is Grouping.VARLEN_M else 0
    of_a = _swizzled(a, problem.m, problem.k, 1, spare)
    of_b = _swizzled(b, problem.n, problem.k, _halves(problem), 0)
    transposed = replace(of_b, rows=of_b.cols, cols=of_b.rows, row_stride=1, col_stride=of_b.cols)
    return replace(
        problem,
        alpha=folded_vector(problem),
        k=problem.k // (2 if a.format.element is E2M1 else 1),
        a_scales=Scales(a.format, of_a),
        b_scales=Scales(b.format, transposed),
    )


def with_lowering(problem: Problem, launch: Launch) -> Launch:
    """Turns a `launch` of ``lowered(problem)`` into one of `problem`."""
    a, b = problem.a_scales, problem.b_scales
    if not (a and b and a.format.block_k) or b.swizzled:
        return launch
    groups, halves = problem.groups, _halves(problem)
    blocks = a.format.scale_shape(1, problem.k)[1]
    ragged = problem.grouping is Grouping.VARLEN_M
    a_shape = (groups if a.matrix.group_stride else 1, problem.m, blocks)
    a_strides = (a.matrix.group_stride, a.matrix.row_stride, a.matrix.col_stride)
    half, step = problem.n // halves, b.matrix.col_stride
    b_shape = (groups if b.matrix.group_stride else 1, halves, half, blocks)
    b_strides = (b.matrix.group_stride, half * step, step, b.matrix.row_stride)

    def swizzle(operands: Operands) -> Operands:
        assert operands.a_scales is not None and operands.b_scales is not None
        of_a = operands.a_scales.as_strided(a_shape, a_strides)
        of_a = swizzle_scales(
            of_a[0] if ragged else of_a,
            cu_seqlens_m=operands.extents if ragged else None,
            backend="triton",
        )
        of_b = swizzled_once(operands.b_scales.as_strided(b_shape, b_strides), "triton")
        return operands._replace(a_scales=of_a, b_scales=of_b)

    def run(operands: Operands) -> None:
        if a.global_scale or b.global_scale:
            operands = operands._replace(alpha=folded_alpha(operands, groups))
        launch(swizzle(operands))

    return run
