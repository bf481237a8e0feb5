"""quantize_to where no kernel fuses it: the GEMM writes a temporary, and the quantizer reads it."""

from dataclasses import replace
from typing import Any

import torch

from ..backends import Launch
from ..dispatch import quantizer
from ..problem import Epilogue, Grouping, Matrix, Operands, Problem
from .direct import Route, light_step, signal_all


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


def route(problem: Problem, dtype: torch.dtype, gemm: Route, declined: dict[str, str]) -> Route:
    """`gemm`, which computes ``unfused(problem, dtype)``, and then the quantizer."""
    assert problem.quantize_to
    format, field = problem.quantize_to.format, _field(problem)
    last = light_step(f"quantize to {format.name}", gemm, declined)

    def plan() -> Launch:
        multiply, quantize = gemm.plan(), quantizer(last.backend).quantize

        def launch(operands: Operands) -> None:
            data = getattr(operands, field)
            shape = (*data.shape[:-1], data.shape[-1] * format.element.per_byte)
            values = data.new_empty(shape, dtype=dtype)
            multiply(operands._replace(signals=None, **{field: values}))
            quantize(values, format, True, data, operands.out_scales, operands.out_global)
            signal_all(problem, operands)

        return launch

    return Route((*gemm.steps, last), plan)
