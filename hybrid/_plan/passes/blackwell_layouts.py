"""FlashInfer's M32x4 scales and FP8 results, for a kernel that takes neither."""

from dataclasses import replace

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._backends import Launch
from hybrid._core.operands import Operands
from hybrid._core.problem import Matrix, Problem, Sizes
from hybrid._plan.dispatch import Decision

from .direct import Plan, light_step, signal_all


def _has_fp8_out(problem: Problem) -> bool:
    return problem.layouts.out is not None and problem.layouts.out.dtype.itemsize == 1


def plain(problem: Problem) -> Problem:
    """`problem` with row-major scales, and with an fp32 temporary in place of an FP8 result."""
    a, b = (x._replace(aligned=True) for x in (problem.layouts.a_scales, problem.layouts.b_scales))
    problem = replace(problem, swizzled_scales=False).with_layouts(a_scales=a, b_scales=b)
    if not _has_fp8_out(problem):
        return problem
    m, n = problem.m, problem.n
    out = Matrix(torch.float32, m, n, m * n if problem.groups > 1 else 0, n, 1)
    return problem.with_layouts(out=out, signals=None)


def _store_fp8(values: Tensor, out: Tensor, masked_m: Tensor) -> None:
    largest = torch.finfo(out.dtype).max
    codes = values.clamp_(-largest, largest).to(out.dtype).view(torch.uint8)
    live = torch.arange(out.shape[1], device=out.device) < masked_m[:, None]
    raw = out.view(torch.uint8)
    torch.where(live[..., None], codes, raw, out=raw)


def plan(problem: Problem, gemm: Plan, declined: dict[str, str]) -> Plan:
    """`gemm`, which computes ``plain(problem)``, between the passes that make up the difference."""
    blocks, casts = problem.layouts.a_scales.cols, _has_fp8_out(problem)
    first = light_step("unswizzle the scales of a and b", gemm, declined)

    def build() -> Launch:
        multiply, swizzle = gemm.build(), _backends.adapter(first.backend).swizzle

        def unswizzled(swizzled: Tensor, rows: int) -> Tensor:
            scales = swizzled.new_empty(problem.groups, rows, blocks)
            swizzle(scales, swizzled.clone() if swizzled.data_ptr() % 16 else swizzled, None, True)
            return scales

        def launch(x: Operands, sizes: Sizes) -> None:
            a_scales, b_scales = (
                unswizzled(x.a_scales, problem.m),
                unswizzled(x.b_scales, problem.n),
            )
            operands = x._replace(a_scales=a_scales, b_scales=b_scales)
            if not casts:
                return multiply(operands, sizes)
            values = x.out.new_empty(x.out.shape, dtype=torch.float32)
            multiply(operands._replace(out=values, signals=None), sizes)
            _store_fp8(values, x.out, x.extents)
            signal_all(problem, x)

        return launch

    last = [Decision("cast the result to FP8", "torch")] if casts else []
    return Plan((first, *gemm.steps, *last), build)
