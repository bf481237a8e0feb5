"""The launches that compute a `Problem`: one backend's GEMM, and any passes around it.

A plain problem goes straight to a backend. A quantized one may need its operands dequantized before
the tuned kernel can read them, or its result quantized after a kernel that cannot do that itself.
"""

from dataclasses import replace

import torch

from ..backends.cute_problem import decodes
from ..config import GemmConfig
from ..problem import Grouping, Problem
from . import blackwell_layouts, dequantize_first, quantize_after
from .direct import Request, Route, declined_by, direct, usable_tuned_backend

__all__ = ["Request", "Route", "find"]

# The crossovers, in rows per matrix of b. Up to them, decoding b inside a GEMM beats writing its
# values out for the tuned 16-bit kernel.
FEW_ROWS = 256  # for Triton's GEMM. Rows count twice if a has to be decoded too
FP4_ROWS = 1024  # for Hopper's


def find(request: Request, problem: Problem, dtype: torch.dtype) -> Route:
    """The best route. `dtype` is that of a result before it is quantized. Needs no GPU."""
    if not (problem.b_scales or problem.quantize_to):
        return direct(request, problem)
    if problem.symmetric or problem.grouping is Grouping.VARLEN_K:
        # No GPU kernel decodes the operands of these.
        route = dequantize_first.route(request, problem, dequantize_first.dequantized(problem), {})
        return direct(request, problem) if route.steps[-1].backend == "torch" else route
    tuned = usable_tuned_backend(request)
    declined = _declined_by(tuned, request, problem)
    if tuned and not declined:
        return direct(request, problem)
    if problem.quantize_to:
        gemm = find(request, quantize_after.unfused(problem, dtype), dtype)
        return quantize_after.route(problem, dtype, gemm, declined)
    if problem.b_scales and problem.b_scales.swizzled:
        # The config that comes with such scales is meant for the kernel that reads them.
        gemm = find(request._replace(wanted=GemmConfig()), blackwell_layouts.plain(problem), dtype)
        return blackwell_layouts.route(problem, gemm, declined)
    if not tuned:
        return direct(request, problem)

    plain = dequantize_first.dequantized(problem)
    half_plain = dequantize_first.with_plain_a(problem, plain)
    if problem.a_scales and not _declined_by(tuned, request, half_plain):
        return dequantize_first.route_for_a(request, problem, half_plain, declined)
    if request.forced is None:
        if _rows_per_matrix(problem) * (2 if problem.a_scales else 1) <= FEW_ROWS:
            reason = f"{declined[tuned]}, and for so few rows it is faster to decode in the GEMM"
            route = direct(request._replace(forced="triton"), problem)
            return route._replace(steps=(replace(route.steps[0], declined={tuned: reason}),))
        if declined_by(tuned, request, plain):
            return direct(request, problem)
    return dequantize_first.route(request, problem, plain, declined)


def _declined_by(tuned: str | None, request: Request, problem: Problem) -> dict[str, str]:
    declined = declined_by(tuned, request, problem)
    many = tuned and not declined and decodes(problem) and _rows_per_matrix(problem) > FP4_ROWS
    if many and not declined_by(tuned, request, dequantize_first.dequantized(problem)):
        return {str(tuned): "for so many rows it is faster to dequantize b first"}
    return declined


def _rows_per_matrix(problem: Problem) -> float:
    """Ragged lengths are on the device, so this is a guess."""
    if problem.grouping is Grouping.VARLEN_M:
        return problem.m / max(min(problem.groups, problem.m), 1)
    rows = problem.m / 2 if problem.grouping is Grouping.MASKED else problem.m
    return rows if problem.b.group_stride else rows * problem.groups
