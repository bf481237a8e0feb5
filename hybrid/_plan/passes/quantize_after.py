"""quantize_to as a pass of its own: the GEMM writes a temporary, and the quantizer reads it."""

from dataclasses import replace

from hybrid import _backends
from hybrid._backends import Launch
from hybrid._core.operands import Operands
from hybrid._core.problem import Grouping, Matrix, Problem, Sizes

from .direct import Plan, Request, declined_by, light_step, signal_all

# The quantizer's time on an H100, in nanoseconds.
_LAUNCH = 2500.0
_PER_VALUE = 0.001


def unfused(problem: Problem) -> Problem:
    """`problem` with a contiguous temporary in place of its quantized result."""
    format, name = problem.quantize_to, problem.quantized_result
    assert format
    packed = getattr(problem.layouts, name)
    rows, cols = packed.rows, packed.cols * format.element.per_byte
    shared = problem.groups == 1 or problem.grouping is Grouping.VARLEN_M
    values = Matrix(problem.result_dtype, rows, cols, 0 if shared else rows * cols, cols, 1)
    if format.spans_rows and problem.grouping is Grouping.VARLEN_M:
        # Padding must not reach a scale. The launch that zeroes it writes a table of its own.
        problem = replace(problem, zero_padding=(*problem.zero_padding, name))
        problem = problem.with_layouts(table=None)
    # A group is complete only once it is quantized, so the GEMM must not signal it.
    problem = problem.with_layouts(**{name: values}, out_scales=None, out_global=None, signals=None)
    return replace(problem, quantize_to=None)


def is_faster(cute: str, request: Request, problem: Problem) -> bool:
    """Whether two launches beat the `cute` kernel's fused one, which has fewer tiles and stages.

    Signals stay with the fused kernel, which raises each as soon as its group is complete. Batch
    invariance takes two launches at every size, since they round twice and the fused kernel once.
    """
    if problem.quantize_to is None or problem.layouts.signals:
        return False
    plain, backend = unfused(problem), _backends.adapter(cute)
    if declined_by(cute, request, plain):
        return False
    if problem.batch_invariant:
        return True
    fused, gemm = (
        backend.nanoseconds(each, next(backend.candidates(each, request.device, request.wanted)))
        for each in (problem, plain)
    )
    values = getattr(plain.layouts, problem.quantized_result)
    count = values.rows * values.cols * (problem.groups if values.group_stride else 1)
    return gemm + _LAUNCH + _PER_VALUE * count < fused


def plan(problem: Problem, gemm: Plan, declined: dict[str, str]) -> Plan:
    """`gemm`, which computes ``unfused(problem)``, and then the quantizer."""
    format, name = problem.quantize_to, problem.quantized_result
    assert format
    last = light_step(f"quantize to {format.name}", gemm, declined)

    # Unless they are to be zero, the rows past the groups are skipped, where they are many.
    skips = name not in problem.zero_padding and (
        problem.grouping is Grouping.MASKED
        or (problem.grouping is Grouping.VARLEN_M and problem.likely.m < problem.m)
    )

    def build() -> Launch:
        multiply, quantize = gemm.build(), _backends.adapter(last.backend).quantize

        def launch(operands: Operands, sizes: Sizes) -> None:
            data = getattr(operands, name)
            shape = (*data.shape[:-1], data.shape[-1] * format.element.per_byte)
            values = data.new_empty(shape, dtype=problem.result_dtype)
            multiply(operands._replace(signals=None, **{name: values}), sizes)
            parts = data, operands.out_scales, operands.out_global
            counts = operands.extents if skips else None
            if counts is not None and problem.grouping is Grouping.VARLEN_M:
                counts = counts[-1:]
            quantize(values, format, True, *parts, counts)
            signal_all(problem, operands)

        return launch

    return Plan((*gemm.steps, last), build)
