"""128-wide FP8 blocks whose scales are stored as e8m0: MXFP8, with each scale repeated.

The block-scaled MMA then applies them exactly, on wider tiles than promotion has registers for.
"""

from dataclasses import replace

import torch
from torch import Tensor

from hybrid._backends import Launch
from hybrid._core.formats import FORMATS
from hybrid._core.operands import Operands
from hybrid._core.problem import Grouping, Matrix, Problem, Sizes

_MXFP8 = FORMATS["mxfp8"]
_REPEATS = 4  # along K
_FEW_ROWS = 256  # for each matrix of b. Up to here, writing its scales out would cost too much


def _scales(problem: Problem) -> dict[str, tuple[Matrix, int, int]]:
    """Each operand's scales with K last, the rows that share one, and the operand's rows."""
    x, found = problem.layouts, {}
    for name in ("a_scales", "b_scales", "b_scales_up"):
        if layout := getattr(x, name):
            of_a = name == "a_scales"
            format = problem.a_format if of_a else problem.b_format
            assert format and format.block_rows
            rows = x.a.rows if of_a else x.b.cols
            found[name] = (layout if of_a else layout.transposed, format.block_rows, rows)
    return found


def as_mxfp8(problem: Problem) -> Problem:
    """`problem` itself, unless it is worth running so."""
    rows = problem.likely.m // (problem.groups if problem.grouping is Grouping.VARLEN_M else 1)
    if not problem.e8m0_scales or problem.batch_invariant or rows <= _FEW_ROWS:
        return problem
    layouts = {}
    for name, (x, block, rows) in _scales(problem).items():
        pitch, cols = x.cols * _REPEATS, -(-problem.k // (128 // _REPEATS))
        size = x.group_stride and x.rows * block * pitch
        repeated = Matrix(torch.uint8, rows, cols, size, pitch, 1)
        layouts[name] = repeated if name == "a_scales" else repeated.transposed
    problem = replace(problem, a_format=_MXFP8, b_format=_MXFP8, e8m0_scales=False)
    return problem.with_layouts(**layouts)


def _repeated(scales: Tensor, layout: Matrix, block: int, groups: int) -> Tensor:
    """They come widened to fp32, whose exponent field is e8m0."""
    codes = layout.view(scales, groups if layout.group_stride else 1).view(torch.int32) >> 23
    repeated = codes.new_empty(*codes.shape[:2], block, layout.cols, _REPEATS, dtype=torch.uint8)
    return repeated.copy_(codes[:, :, None, :, None])


def with_repeating(problem: Problem, launch: Launch) -> Launch:
    """Turns a `launch` of ``as_mxfp8(problem)`` into one of `problem`, at its own size only."""
    if as_mxfp8(problem) is problem:
        return launch
    scales = _scales(problem)

    def run(x: Operands, sizes: Sizes) -> None:
        assert sizes == problem.sizes
        repeated = {
            name: _repeated(getattr(x, name), layout, block, problem.groups)
            for name, (layout, block, _) in scales.items()
        }
        launch(x._replace(**repeated), sizes)

    return run
