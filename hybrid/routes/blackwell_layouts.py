"""FlashInfer's M32x4 scales and FP8 results, for a kernel that takes neither."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..backends import Launch
from ..dispatch import Decision, quantizer
from ..problem import Matrix, Problem
from .direct import Route, light_step, signal_all


def _has_fp8_out(problem: Problem) -> bool:
    return problem.out is not None and problem.out.dtype.itemsize == 1


def plain(problem: Problem) -> Problem:
    """`problem` with row-major scales, and with an fp32 temporary in place of an FP8 result."""
    assert problem.a_scales and problem.b_scales
    a, b = (
        replace(scales, swizzled=False, matrix=replace(scales.matrix, aligned=True))
        for scales in (problem.a_scales, problem.b_scales)
    )
    problem = replace(problem, a_scales=a, b_scales=b)
    if not _has_fp8_out(problem):
        return problem
    m, n = problem.m, problem.n
    out = Matrix(torch.float32, m, n, m * n if problem.groups > 1 else 0, n, 1, True)
    return replace(problem, out=out, signals=None)


def _store_fp8(values: Tensor, out: Tensor, masked_m: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    codes = values.clamp_(-largest, largest).to(out.dtype).view(torch.uint8)
    live = torch.arange(out.shape[1], device=out.device) < masked_m[:, None]
    raw = out.view(torch.uint8)
    torch.where(live[..., None], codes, raw, out=raw)


def route(problem: Problem, gemm: Route, declined: dict[str, str]) -> Route:
    """`gemm`, which computes ``plain(problem)``, between the passes that make up the difference."""
    assert problem.a_scales
    blocks, casts = problem.a_scales.matrix.cols, _has_fp8_out(problem)
    first = light_step("unswizzle the scales of a and b", gemm, declined)

    def plan() -> Launch:
        multiply, swizzle = gemm.plan(), quantizer(first.backend).swizzle

        def unswizzled(swizzled: Tensor, rows: int) -> Tensor:
            scales = swizzled.new_empty(problem.groups, rows, blocks)
            swizzle(scales, swizzled.clone() if swizzled.data_ptr() % 16 else swizzled, None, True)
            return scales

        def launch(x: Any) -> None:
            a_scales, b_scales = (
                unswizzled(x.a_scales, problem.m),
                unswizzled(x.b_scales, problem.n),
            )
            operands = x._replace(a_scales=a_scales, b_scales=b_scales.mT)
            if not casts:
                return multiply(operands)
            values = x.out.new_empty(x.out.shape, dtype=torch.float32)
            multiply(operands._replace(out=values, signals=None))
            _store_fp8(values, x.out, x.extents)
            signal_all(problem, x)

        return launch

    last = [Decision("cast the result to FP8", "torch")] if casts else []
    return Route((first, *gemm.steps, *last), plan)
