"""Swapped operands: the kernel computes ``out.T = b.T @ a.T``, in the same memory.

A tile's height is a multiple of 64, but its width can be any multiple of 16. Swapped, the width
runs along M, so tiles can fit a token count closely.
"""

from collections.abc import Callable
from dataclasses import replace

from hybrid._backends import FixedLaunch, Launch, for_each_size
from hybrid._backends.cute import support
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Problem
from hybrid.config import GemmConfig

_MATRICES = ("a", "b", "c", "out", "a_scales", "b_scales")


def unsupported_reason(problem: Problem) -> str | None:
    plain = problem.grouping is Grouping.BATCH and problem.epilogue is Epilogue.LINEAR
    mixed_input = problem.b_format and not problem.a_format  # its mainloop swaps them itself
    if not plain or problem.symmetric or mixed_input or problem.layouts.bias:
        return "swap_ab applies to a dense or batched gemm of 16-bit or FP8 operands, with no bias"
    return support.unsupported_reason(swapped(problem))


def _exchanged(x: Operands) -> Operands:
    return x._replace(a=x.b, b=x.a, a_scales=x.b_scales, b_scales=x.a_scales)


def swapped(problem: Problem) -> Problem:
    x = _exchanged(problem.layouts)
    transposes = {name: matrix.transposed for name in _MATRICES if (matrix := getattr(x, name))}
    return replace(
        problem,
        m=problem.n,
        n=problem.m,
        layouts=x._replace(**transposes),
        a_format=problem.b_format,
        b_format=problem.a_format,
    )


def oriented(problem: Problem, config: GemmConfig) -> Problem:
    """As the kernel sees it."""
    return swapped(problem) if config.swap_ab else problem


def plan(problem: Problem, plan_kernel: Callable[[Problem], Launch]) -> Launch:
    """The kernel's N is no run-time argument, so each M has its own launch."""

    def plan_size(sized: Problem) -> FixedLaunch:
        transposed = swapped(sized)
        launch, sizes = plan_kernel(transposed), transposed.sizes
        return lambda operands: launch(_exchanged(operands), sizes)

    return for_each_size(problem, plan_size)
