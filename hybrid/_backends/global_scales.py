"""Global scales, for a kernel that knows only of alpha."""

from functools import reduce

import torch
from torch import Tensor

from hybrid._core.operands import Operands
from hybrid._core.problem import Matrix, Problem

from . import Launch


def _foldable(x: Operands) -> dict[str, None]:
    """A pair's scales differ between columns, so they stay operands of the kernel."""
    names = ("a_global", "b_global") if x.b_global_up is None else ("a_global",)
    return {name: None for name in names if getattr(x, name) is not None}


def folded(problem: Problem) -> Problem:
    """`problem` with its global scales multiplied into alpha, which has one entry per group."""
    if not (gone := _foldable(problem.layouts)):
        return problem
    return problem.with_layouts(alpha=Matrix(torch.float32, 1, 1, 1, 0, 0), **gone)


def with_folding(problem: Problem, launch: Launch) -> Launch:
    """Turns a `launch` of ``folded(problem)`` into one of `problem`."""
    if folded(problem) is problem:
        return launch
    gone = _foldable(problem.layouts)
    return lambda operands, sizes: launch(_fold(operands, gone, problem.groups), sizes)


def _fold(x: Operands, gone: dict[str, None], groups: int) -> Operands:
    values = (*(getattr(x, name) for name in gone), x.alpha)
    factors = [t.reshape(-1) for t in values if isinstance(t, Tensor)]
    product = reduce(torch.mul, factors).expand(groups)
    if not isinstance(x.alpha, Tensor) and x.alpha != 1:
        product = product * x.alpha
    return x._replace(alpha=product.contiguous(), **gone)
