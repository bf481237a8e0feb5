"""The launches that compute a `Problem`: one backend's GEMM, and any passes around it.

A plain problem goes straight to a backend, unless it is worth padding for TMA. A quantized one may
need its operands dequantized before the CuTe kernel can read them, or its result quantized after a
kernel that cannot do that itself, or only more slowly.
"""

from dataclasses import replace

from hybrid._core.problem import Grouping, Problem
from hybrid._plan.dispatch import slower
from hybrid.config import GemmConfig

from . import blackwell_layouts, dequantize_first, padding, quantize_after
from .direct import Plan, Request, declined_by, direct, empty, usable_cute_backend

__all__ = ["Plan", "Request", "find"]

# The crossovers, in rows per matrix of b. Up to them, a mixed-input GEMM beats writing b's values
# out for the 16-bit CuTe kernel.
FEW_ROWS = 256  # for Triton's GEMM. Rows count twice if a is quantized too
MIXED_INPUT_ROWS = 3072  # for Hopper's. int4, which it converts fastest, has no limit


def find(request: Request, problem: Problem) -> Plan:
    """The best plan. Needs no GPU, and compiles nothing."""
    if problem.groups == 0 or (problem.m * problem.n == 0 and not problem.layouts.signals):
        return empty(request, problem)
    cute = None if slower(problem, request.device, request.forced) else usable_cute_backend(request)
    if cute and (temporaries := padding.temporaries(problem)):
        gemm = find(request, problem.with_layouts(**temporaries))
        if any(step.backend == cute for step in gemm.steps):
            return padding.plan(problem, temporaries, gemm, cute)
    if not (problem.b_format or problem.quantize_to):
        return direct(request, problem)
    if problem.b_blocks_along_n:
        return dequantize_first.both(request, problem, {})
    declined = {} if problem.symmetric else _declined_by(cute, request, problem)
    if cute and not declined and not problem.symmetric:
        return direct(request, problem)
    if problem.symmetric or problem.grouping is Grouping.VARLEN_K:
        # Triton takes no quantized operands for these.
        plan = dequantize_first.both(request, problem, declined)
        return direct(request, problem) if plan.steps[-1].backend == "torch" else plan
    if problem.quantize_to:
        gemm = find(request, quantize_after.unfused(problem))
        return quantize_after.plan(problem, gemm, declined)
    if problem.swizzled_scales:
        # The config that comes with such scales is meant for the kernel that reads them.
        gemm = find(request._replace(wanted=GemmConfig()), blackwell_layouts.plain(problem))
        return blackwell_layouts.plan(problem, gemm, declined)
    if not cute:
        return direct(request, problem)

    if not _declined_by(cute, request, dequantize_first.with_plain_a(problem)):
        return dequantize_first.only_a(request, problem, declined)
    if request.forced is None:
        if _rows_per_matrix(problem) * (2 if problem.a_format else 1) <= FEW_ROWS:
            reason = f"{declined[cute]}, and for so few rows Triton's mixed-input GEMM is faster"
            plan = direct(request._replace(forced="triton"), problem)
            return plan._replace(steps=(replace(plan.steps[0], declined={cute: reason}),))
        if declined_by(cute, request, dequantize_first.dequantized(problem)):
            return direct(request, problem)
    return dequantize_first.both(request, problem, declined)


def _declined_by(cute: str | None, request: Request, problem: Problem) -> dict[str, str]:
    declined = declined_by(cute, request, problem)
    mixed_input = problem.b_format and not problem.a_format and problem.b_format.name != "int4"
    many = cute and not declined and mixed_input and _rows_per_matrix(problem) > MIXED_INPUT_ROWS
    if many and not declined_by(cute, request, dequantize_first.dequantized(problem)):
        return {str(cute): "for so many rows it is faster to dequantize b first"}
    if cute and not declined and quantize_after.is_faster(cute, request, problem):
        return {cute: "the GEMM's best config cannot quantize, and gains more than a pass costs"}
    return declined


def _rows_per_matrix(problem: Problem) -> float:
    """Ragged lengths are on the device, so this is a guess."""
    if problem.batch_invariant:  # the path of a single row then serves any number
        return 1
    rows: float = problem.likely.m
    if problem.grouping is Grouping.VARLEN_M:
        return rows / max(min(problem.groups, rows), 1)
    if problem.grouping is Grouping.MASKED and problem.expected_m is None:
        rows /= 2
    return rows if problem.layouts.b.group_stride else rows * problem.groups
