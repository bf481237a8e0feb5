"""Quantized operands on a 16-bit kernel: one bandwidth-bound pass writes their values out first.

An MX or NV element times its block's scale is exact in bf16. A global scale would not be, so it
goes into alpha. The scratch memory is a's values, and one chunk of b's at a time.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import dispatch
from ..backends import Launch
from ..backends.global_scales import folded_alpha, folded_vector
from ..formats import E4M3
from ..problem import Grouping, Matrix, Problem, Scales
from . import chunks
from .direct import Request, Route, direct


def _scratch(problem: Problem, like: Matrix, scales: Scales | None, dtype: torch.dtype) -> Matrix:
    """For the values of `like`, which has K last, in a layout that TMA can address."""
    rows, k = like.rows, like.cols * (scales.format.element.per_byte if scales else 1)
    if problem.grouping is Grouping.VARLEN_K:  # groups divide K, so it must be the strided one
        return Matrix(dtype, rows, k, 0, 1, _pitch(rows), True)
    # An expanded batch of elements may have its own scales.
    batched = like.group_stride or (scales and scales.matrix.group_stride)
    return Matrix(dtype, rows, k, rows * _pitch(k) if batched else 0, _pitch(k), 1, True)


def _pitch(extent: int) -> int:
    return max(-(-extent // 8) * 8, 8)


def _transposed(x: Matrix) -> Matrix:
    return replace(x, rows=x.cols, cols=x.rows, row_stride=x.col_stride, col_stride=x.row_stride)


def _allocate(matrix: Matrix, groups: int, device: torch.device) -> Tensor:
    shape = (groups if matrix.group_stride else 1, matrix.rows, matrix.cols)
    strides = (matrix.group_stride, matrix.row_stride, matrix.col_stride)
    return torch.empty_strided(shape, strides, dtype=matrix.dtype, device=device)


def dequantized(problem: Problem) -> Problem:
    """`problem` on its operands' values."""
    assert problem.b_scales
    a, dtype = problem.a, problem.a.dtype
    # Only NVFP4's values are sure to lie within fp16's range.
    if problem.a_scales or (dtype is torch.float16 and problem.b_scales.format.scale is not E4M3):
        dtype = torch.bfloat16
        a = _scratch(problem, a, problem.a_scales, dtype)
    b = _scratch(problem, _transposed(problem.b), problem.b_scales, dtype)
    alpha = folded_vector(problem)
    return replace(problem, a=a, b=_transposed(b), alpha=alpha, a_scales=None, b_scales=None)


def with_plain_a(problem: Problem, plain: Problem) -> Problem:
    """`plain`, with `problem`'s quantized b, for a kernel that decodes b itself."""
    assert problem.b_scales
    return replace(plain, b=problem.b, b_scales=replace(problem.b_scales, global_scale=None))


def _batch(x: Tensor, count: int) -> Tensor:
    return x[None] if x.ndim == 2 else x[:count]


def _plan_a(problem: Problem, plain: Problem) -> Callable[[Any], Any]:
    """A function that gives the operands with a's values, and the global scales in alpha."""
    from ..backends.triton_quantize import dequantize

    def values(x: Any) -> Tensor:
        if plain.a is problem.a:
            return x.a
        out = _allocate(plain.a, problem.groups, x.a.device)
        data = _batch(x.a, len(out))
        if problem.a_scales is None:
            out.copy_(data)
        else:
            masked = problem.grouping is Grouping.MASKED and len(out) == problem.groups
            scales, format = _batch(x.a_scales, len(out)), problem.a_scales.format
            dequantize(out, data, scales, None, format, row_counts=x.extents if masked else None)
        return out if len(out) > 1 else out[0]

    def operands(x: Any) -> Any:
        alpha = x.alpha if plain.alpha is problem.alpha else folded_alpha(x, problem.groups)
        return x._replace(a=values(x), alpha=alpha, a_scales=None, a_global=None, b_global=None)

    return operands


def _plan(request: Request, problem: Problem, plain: Problem, gemm: dispatch.Decision) -> Launch:
    from ..backends.schedule import plan_schedule
    from ..backends.triton_quantize import dequantize

    assert problem.b_scales and gemm.config
    format, config, backend = problem.b_scales.format, gemm.config, dispatch.adapter(gemm.backend)
    plan_chunk = cache(lambda part: backend.plan(part, request.device, config))
    pieces = [(chunk, plan_chunk(chunk.problem)) for chunk in chunks.split(plain)]
    largest = pieces[0][0].problem
    scratch_b, with_values = _transposed(largest.b), _plan_a(problem, plain)
    keyword = {Grouping.MASKED: "group_sizes", Grouping.VARLEN_M: "group_offsets"}.get(
        plain.grouping
    )
    skips_empty = keyword and (plain.b.group_stride or plain.groups == 1)
    # Chunks of groups that share their outputs cannot each zero all rows but their own.
    shared = plain.grouping is Grouping.VARLEN_M and largest.groups < plain.groups
    zero_outside = None
    if shared and (plain.zero_out or plain.zero_postact):
        zero_outside = plan_schedule(replace(plain, group_order=None), 1)

    def launch(x: Any) -> None:
        whole = with_values(x)._replace(b_scales=None)
        scratch = _allocate(scratch_b, largest.groups, x.a.device)
        matrices = problem.groups if plain.b.group_stride else 1
        data, scales = _batch(x.b.mT, matrices), _batch(x.b_scales.mT, matrices)
        if zero_outside:
            zero_outside(whole._replace(group_order=None))
        sums_rows = shared and x.drow_scale is not None
        if sums_rows:
            x.drow_scale.zero_()
        for chunk, multiply in pieces:
            part = chunk.operands(whole)
            needed: Any = {str(keyword): part.extents} if skips_empty else {}
            values = scratch[: chunk.problem.groups, : chunk.problem.n]
            for views in chunk.weights(values, data, scales, format.block_rows):
                dequantize(*views, None, format, **needed)
            row_sums = torch.empty_like(x.drow_scale) if sums_rows else part.drow_scale
            multiply(part._replace(b=values.mT, drow_scale=row_sums))
            if sums_rows:
                x.drow_scale.add_(row_sums)

    return launch


def _steps_for_a(
    problem: Problem, plain: Problem, declined: dict[str, str]
) -> list[dispatch.Decision]:
    dtype = str(plain.a.dtype).removeprefix("torch.")
    if problem.a_scales:
        what = f"dequantize a from {problem.a_scales.format.name} to {dtype}"
        return [dispatch.Decision(what, "triton", None, declined)]
    return [] if plain.a is problem.a else [dispatch.Decision(f"cast a to {dtype}", "torch")]


def route_for_a(
    request: Request, problem: Problem, half_plain: Problem, declined: dict[str, str]
) -> Route:
    """a's pass alone, and the GEMM of `half_plain`."""
    gemm = direct(request, half_plain)

    def plan() -> Launch:
        with_values, multiply = _plan_a(problem, half_plain), gemm.plan()
        return lambda x: multiply(with_values(x))

    return Route((*_steps_for_a(problem, half_plain, declined), *gemm.steps), plan)


def route(request: Request, problem: Problem, plain: Problem, declined: dict[str, str]) -> Route:
    """The passes, and the GEMM of `plain`."""
    (gemm,) = direct(request, plain).steps
    dtype, count = str(plain.b.dtype).removeprefix("torch."), len(chunks.split(plain))
    assert problem.b_scales
    what = f"dequantize b from {problem.b_scales.format.name} to {dtype}"
    if count > 1:
        what += f", in {count} chunks that each have a GEMM"
    steps = (*_steps_for_a(problem, plain, {}), dispatch.Decision(what, "triton", None, declined))
    return Route((*steps, gemm), lambda: _plan(request, problem, plain, gemm))
