"""Global scales, for a kernel that knows only of alpha."""

from functools import reduce

import torch
from torch import Tensor

from hybrid._core.operands import Operands
from hybrid._core.problem import Matrix, Problem

from . import Launch


def folded(problem: Problem) -> Problem:
    """`problem` with its global scales multiplied into alpha, which has one entry per group."""
    if not (problem.layouts.a_global or problem.layouts.b_global):
        return problem
    alpha = Matrix(torch.float32, 1, 1, 1, 0, 0)
    return problem.with_layouts(alpha=alpha, a_global=None, b_global=None)


def with_folding(problem: Problem, launch: Launch) -> Launch:
    """Turns a `launch` of ``folded(problem)`` into one of `problem`."""
    if folded(problem) is problem:
        return launch
    return lambda operands, sizes: launch(_fold(operands, problem.groups), sizes)


def _fold(x: Operands, groups: int) -> Operands:
    factors = [t.reshape(-1) for t in (x.a_global, x.b_global, x.alpha) if isinstance(t, Tensor)]
    product = reduce(torch.mul, factors).expand(groups)
    if not isinstance(x.alpha, Tensor) and x.alpha != 1:
        product = product * x.alpha
    return x._replace(alpha=product.contiguous(), a_global=None, b_global=None)
