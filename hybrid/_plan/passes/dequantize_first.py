"""Quantized operands on a 16-bit kernel: one bandwidth-bound pass writes their values out first.

An MX or NV element times its block's scale is exact in bf16. A global scale would not be, so it
goes into alpha. The scratch memory is a's values, and one chunk of b's at a time.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._backends import FixedLaunch, Launch, for_each_size
from hybrid._backends.global_scales import folded, with_folding
from hybrid._core.formats import Format
from hybrid._core.operands import Operands
from hybrid._core.problem import Grouping, Matrix, Problem
from hybrid._plan.dispatch import Decision

from . import chunks
from .direct import Plan, Request, direct

# What b's values stand for.
_DEQUANTIZED = dict.fromkeys(("b_scales", "b_zeros", "b_up", "b_scales_up", "b_zeros_up"))


def _scratch(
    problem: Problem, like: Matrix, scales: Matrix | None, format: Format | None, dtype: torch.dtype
) -> Matrix:
    """For the values of `like`, which has K last, in a layout that TMA can address."""
    rows, k = like.rows, like.cols * (format.element.per_byte if format else 1)
    if problem.grouping is Grouping.VARLEN_K:  # groups divide K, so it must be the strided one
        return Matrix(dtype, rows, k, 0, 1, _pitch(rows))
    # An expanded batch of elements may have its own scales.
    batched = like.group_stride or (scales and scales.group_stride)
    return Matrix(dtype, rows, k, rows * _pitch(k) if batched else 0, _pitch(k), 1)


def _pitch(extent: int) -> int:
    return max(-(-extent // 8) * 8, 8)


def _allocate(matrix: Matrix, groups: int, device: torch.device) -> Tensor:
    shape = (groups if matrix.group_stride else 1, matrix.rows, matrix.cols)
    strides = (matrix.group_stride, matrix.row_stride, matrix.col_stride)
    return torch.empty_strided(shape, strides, dtype=matrix.dtype, device=device)


def _converts_a(problem: Problem) -> bool:
    """An fp16 a goes to bf16, unless b's values are sure to lie within fp16's range."""
    assert problem.b_format
    narrow = problem.layouts.a.dtype is torch.float16 and not problem.b_format.fits_fp16
    return narrow or problem.a_format is not None


def with_plain_a(problem: Problem) -> Problem:
    """`problem` on a's values, with the global scales in alpha."""
    if not _converts_a(problem):
        return folded(problem)
    x = problem.layouts
    a = _scratch(problem, x.a, x.a_scales, problem.a_format, torch.bfloat16)
    return replace(folded(problem), a_format=None).with_layouts(a=a, a_scales=None)


def dequantized(problem: Problem) -> Problem:
    """`problem` on both operands' values."""
    problem = with_plain_a(problem)
    x = problem.layouts
    per_block = x.b_zeros if x.b_zeros and x.b_zeros.group_stride else x.b_scales
    if problem.b_blocks_along_n:
        b = _scratch(problem, x.b, per_block, problem.b_format, x.a.dtype)
    else:
        whole = x.b.transposed._replace(rows=problem.n)  # a pair's values lie side by side
        b = _scratch(problem, whole, per_block, problem.b_format, x.a.dtype).transposed
    return replace(problem, b_format=None, b_blocks_along_n=False).with_layouts(b=b, **_DEQUANTIZED)


def _with_values_of_a(problem: Problem, values: Matrix, x: Operands) -> Operands:
    if not _converts_a(problem):
        return x
    out = _allocate(values, problem.groups, x.a.device)
    data = problem.layouts.a.view(x.a, len(out))
    if problem.a_format is None:
        out.copy_(data)
    else:
        masked = problem.grouping is Grouping.MASKED and len(out) == problem.groups
        scales = problem.layouts.a_scales.view(x.a_scales, len(out))
        _backends.adapter("triton").dequantize(
            out, data, scales, None, problem.a_format, row_counts=x.extents if masked else None
        )
    return x._replace(a=out, a_scales=None)


def _plan_only_a(request: Request, gemm: Decision, problem: Problem) -> FixedLaunch:
    plain = with_plain_a(problem)
    multiply = _backends.adapter(gemm.backend).plan(plain, request.device, gemm.config)
    return lambda x: multiply(_with_values_of_a(problem, plain.layouts.a, x), plain.sizes)


def _light(gemm: Decision) -> str:
    return "torch" if gemm.backend == "torch" else "triton"


def _plan_both(request: Request, gemm: Decision, problem: Problem) -> FixedLaunch:
    from hybrid._backends.triton.schedule import plan_schedule

    format, plain = problem.b_format, dequantized(problem)
    assert format
    backend, along_n = _backends.adapter(gemm.backend), problem.b_blocks_along_n
    light, block = _backends.adapter(_light(gemm)), format.block_k if along_n else format.block_rows
    plan_chunk = cache(lambda part: backend.plan(part, request.device, gemm.config))
    pieces = [(chunk, plan_chunk(chunk.problem)) for chunk in chunks.split(plain)]
    largest = pieces[0][0].problem
    matrices = problem.groups if plain.layouts.b.group_stride else 1
    keywords = {Grouping.MASKED: "group_sizes", Grouping.VARLEN_M: "group_offsets"}
    skip_empty = keywords.get(plain.grouping) if matrices == plain.groups else None
    skip_empty = None if gemm.backend == "torch" else skip_empty
    # Chunks of groups that share their outputs cannot each zero all rows but their own.
    shared = plain.grouping is Grouping.VARLEN_M and largest.groups < plain.groups
    zero_outside = None
    if shared and plain.zero_padding:
        zero_outside = plan_schedule(plain.with_layouts(group_order=None), 8)

    def launch(x: Operands) -> None:
        whole = _with_values_of_a(problem, plain.layouts.a, x)._replace(**_DEQUANTIZED)
        scratch = _allocate(largest.layouts.b.transposed, largest.groups, x.a.device)
        layouts = problem.layouts.b, problem.layouts.b_scales, problem.layouts.b_zeros
        sources: list[Any] = [
            [of and of.transposed.view(t, matrices) for of, t in zip(layouts, half, strict=True)]
            for half in ((x.b, x.b_scales, x.b_zeros), (x.b_up, x.b_scales_up, x.b_zeros_up))
            if half[0] is not None
        ]
        if zero_outside:
            zero_outside(whole._replace(group_order=None))
        sums_rows = shared and x.drow_scale is not None
        if sums_rows:
            x.drow_scale.zero_()
        for chunk, multiply in pieces:
            part = chunk.operands(whole)
            needed = {skip_empty: part.extents} if skip_empty else {}
            values = scratch[: chunk.problem.groups, : chunk.problem.n]
            for target, source in zip(values.chunk(len(sources), 1), sources, strict=True):
                for views in chunk.weights(target, source, block):
                    blocks_last = [v.mT if along_n and v is not None else v for v in views]
                    light.dequantize(*blocks_last, format, **needed)
            row_sums = torch.empty_like(x.drow_scale) if sums_rows else part.drow_scale
            multiply(part._replace(b=values, drow_scale=row_sums), chunk.problem.sizes)
            if sums_rows:
                x.drow_scale.add_(row_sums)

    return launch


def _steps_for_a(problem: Problem, declined: dict[str, str]) -> list[Decision]:
    if problem.a_format:
        what = f"dequantize a from {problem.a_format.name} to bfloat16"
        return [Decision(what, "triton", None, declined)]
    return [Decision("cast a to bfloat16", "torch")] if _converts_a(problem) else []


def _launch(problem: Problem, plan: "partial[FixedLaunch]") -> Launch:
    return with_folding(problem, for_each_size(folded(problem), plan))


def only_a(request: Request, problem: Problem, declined: dict[str, str]) -> Plan:
    """a's pass alone, and then a mixed-input GEMM."""
    (gemm,) = direct(request, with_plain_a(problem)).steps
    build = partial(_launch, problem, partial(_plan_only_a, request, gemm))
    return Plan((*_steps_for_a(problem, declined), gemm), build)


def both(request: Request, problem: Problem, declined: dict[str, str]) -> Plan:
    """The passes of a and b, and then a plain GEMM."""
    plain = dequantized(problem)
    (gemm,) = direct(request, plain).steps
    dtype, count = str(plain.layouts.b.dtype).removeprefix("torch."), len(chunks.split(plain))
    assert problem.b_format
    what = f"dequantize b from {problem.b_format.name} to {dtype}"
    if count > 1:
        what += f", in {count} chunks that each have a GEMM"
    steps = (*_steps_for_a(problem, {}), Decision(what, _light(gemm), None, declined), gemm)
    return Plan(steps, partial(_launch, problem, partial(_plan_both, request, gemm)))
