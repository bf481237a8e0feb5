"""Matrices that TMA cannot address, such as logits for a vocabulary of 50,257.

The CuTe kernel works on temporaries with a padded pitch. Inputs are copied to theirs before it, and
results from theirs after it.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from hybrid import _backends
from hybrid._backends import FixedLaunch, Launch, for_each_size
from hybrid._backends.cute.support import TMA_OPERANDS, matrix_reason
from hybrid._core import device as devices
from hybrid._core.layouts import matrix_of
from hybrid._core.operands import INPUTS, OPERANDS, Operands
from hybrid._core.problem import Grouping, Matrix, Problem
from hybrid._plan.dispatch import Decision
from hybrid.config import GemmConfig

from .direct import Plan, Request, light_step, usable_cute_backend

# Measured on an H100: the multiply-adds that pay for a copy's launch, and for each of its elements.
# Triton is several times slower on an unaligned a or b, and only a little on any other matrix.
_MAINLOOP_WORK = (2**27, 24)
_EPILOGUE_WORK = (2**31, 224)
_PITCH_BYTES = 128  # a line of the L2 cache


def _pays(multiply_adds: int, elements: dict[str, int]) -> bool:
    work = {
        name: _MAINLOOP_WORK if "k" in OPERANDS[name].axes else _EPILOGUE_WORK for name in elements
    }
    launch = min(each[0] for each in work.values())
    return multiply_adds >= launch + sum(work[name][1] * elements[name] for name in elements)


def _by_rows(like: Matrix) -> Matrix:
    dtype, rows, cols, group_stride, *_ = like
    pitch = cols + -cols % (_PITCH_BYTES // dtype.itemsize)
    return Matrix(dtype, rows, cols, group_stride and rows * pitch, pitch, 1, padded=True)


def _count(problem: Problem, matrix: Matrix) -> int:
    return problem.groups if matrix.group_stride else 1


def _allocate(like: Tensor, matrix: Matrix, count: int) -> Tensor:
    """With the padding of the last line, which TMA may write."""
    size = max(matrix.rows * matrix.row_stride, matrix.cols * matrix.col_stride)
    return matrix.view(like.new_empty(count * size), count)


def _may_copy(problem: Problem, name: str) -> bool:
    if name == "a" and problem.batch_invariant:  # a single row is addressable at any pitch
        return True
    if name in INPUTS:
        return not {"a": problem.a_format, "b": problem.b_format}.get(name.removesuffix("_up"))
    if problem.layouts.signals or (problem.quantize_to and name == problem.quantized_result):
        return False
    # A copy writes every row, also those outside every group, which a caller may want to keep.
    return not problem.grouping.ragged_rows or name in problem.zero_padding


def temporaries(problem: Problem) -> dict[str, Matrix]:
    """The layouts to put in place of those that TMA cannot address, if that is worth the copies."""
    found: dict[str, Matrix] = {}
    for name in TMA_OPERANDS:
        matrix = getattr(problem.layouts, name)
        if not (matrix and _may_copy(problem, name) and matrix_reason(problem, name)):
            continue
        orders = [_by_rows(matrix), _by_rows(matrix.transposed).transposed]
        for order in orders[:: -1 if matrix.row_stride == 1 != matrix.col_stride else 1]:
            if not matrix_reason(problem.with_layouts(**{name: order}), name):
                found.setdefault(name, order)
    batch = problem.groups if problem.grouping in (Grouping.BATCH, Grouping.MASKED) else 1
    elements = {name: _count(problem, x) * x.rows * x.cols for name, x in found.items()}
    pays = found and _pays(batch * problem.likely.m * problem.n * problem.k, elements)
    return found if pays or problem.batch_invariant else {}


def _plan_size(padded: Problem, names: list[str], gemm: Launch, problem: Problem) -> FixedLaunch:
    copy, sizes = _backends.adapter("triton").copy, problem.sizes
    layouts = padded.resized(sizes).layouts

    def launch(x: Operands) -> None:
        given, scratch = {}, {}
        for name in names:
            matrix, tensor = getattr(problem.layouts, name), getattr(x, name)
            given[name] = matrix.view(tensor, _count(problem, matrix))
            scratch[name] = _allocate(tensor, getattr(layouts, name), _count(problem, matrix))
            if name in INPUTS:
                copy(scratch[name], given[name])
        gemm(x._replace(**scratch), sizes)
        for name in names:
            if name not in INPUTS:
                copy(given[name], scratch[name])

    return launch


def plan(problem: Problem, layouts: dict[str, Matrix], gemm: Plan, cute: str) -> Plan:
    """`gemm`, which computes `problem` on the temporaries that have `layouts`, and the copies."""

    def steps(names: list[str], what: str) -> list[Decision]:
        reasons = ((name, str(matrix_reason(problem, name))) for name in names)
        return [light_step(what.format(name), gemm, {cute: reason}) for name, reason in reasons]

    def build() -> Launch:
        padded = problem.with_layouts(**layouts)
        return for_each_size(problem, partial(_plan_size, padded, list(layouts), gemm.build()))

    before = steps([name for name in layouts if name in INPUTS], "copy {} to a padded pitch")
    after = steps([name for name in layouts if name not in INPUTS], "copy {} from a padded pitch")
    return Plan((*before, *gemm.steps, *after), build)


def worth_sharing(x: Tensor, rows: int, other_extent: int, backend: str | None) -> bool:
    """Whether each GEMM that reads the matrix x, if it had `rows`, would copy it for itself."""
    elements = rows * x.shape[1]
    if x.itemsize != 2 or not _pays(elements * other_extent, {"a": elements}):
        return False
    request, matrix = (
        Request("gemm", devices.describe(x.device), GemmConfig(), backend),
        matrix_of(x),
    )
    addressable = matrix.tma_addressable(True) or matrix.tma_addressable(False)
    return not addressable and usable_cute_backend(request) is not None


def padded_copy(x: Tensor, copy: Callable[[Tensor, Tensor], None]) -> Tensor:
    """The matrix x, with rows that TMA can address."""
    out = _allocate(x, _by_rows(matrix_of(x)), 1)[0]
    copy(out, x)
    return out
