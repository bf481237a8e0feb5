"""quantize_to where no kernel fuses it: the GEMM writes a temporary, and the quantizer reads it."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from ..backends import Launch
from ..dispatch import Decision
from ..problem import Epilogue, Grouping, Matrix, Operands, Problem
from .direct import Request, Route


def _field(problem: Problem) -> str:
    return "out" if problem.epilogue is Epilogue.DACT else "postact"


def unfused(problem: Problem, dtype: torch.dtype) -> Problem:
    """`problem` with a contiguous temporary of `dtype` in place of its quantized result."""
    assert problem.quantize_to
    packed = getattr(problem, _field(problem))
    rows, cols = packed.rows, packed.cols * problem.quantize_to.format.element.per_byte
    shared = problem.groups == 1 or problem.grouping is Grouping.VARLEN_M
    values: Any = {
        _field(problem): Matrix(dtype, rows, cols, 0 if shared else rows * cols, cols, 1, True)
    }
    # A group is complete only once it is quantized, so the GEMM must not signal it.
    return replace(problem, quantize_to=None, signals=None, **values)


def route(
    request: Request, problem: Problem, plain: Problem, gemm: Route, flaw: str | None
) -> Route:
    """`gemm`, which computes `plain`, and then the quantizer. `flaw` is why they are not fused."""
    assert problem.quantize_to
    format, field = problem.quantize_to.format, _field(problem)
    values = getattr(plain, field)
    backend = "torch" if gemm.steps[-1].backend == "torch" else "triton"

    def plan() -> Launch:
        multiply = gemm.plan()
        quantize = import_module(f"..backends.{backend}_quantize", __package__).quantize

        def launch(operands: Operands) -> None:
            data = getattr(operands, field)
            temporary = data.new_empty((*data.shape[:-1], values.cols), dtype=values.dtype)
            multiply(operands._replace(signals=None, **{field: temporary}))
            quantize(temporary, format, True, data, operands.out_scales, operands.out_global)
            if operands.signals is not None:
                operands.signals.view(torch.int32).add_(problem.sm_count)

        return launch

    declined = {request.tuned: flaw} if flaw else {}
    step = Decision(f"quantize to {format.name}", backend, None, declined)
    return Route((*gemm.steps, step), plan)
