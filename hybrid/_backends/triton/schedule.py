"""The launch that precedes a grouped GEMM. `triton_kernels/schedule.py` describes its table."""

from collections.abc import Callable

import torch
import triton.language as tl

from hybrid._core.memory import empty_vector
from hybrid._core.operands import Operands
from hybrid._core.problem import Grouping, Problem, table_size
from hybrid.triton_kernels import schedule
from hybrid.triton_kernels.launch import Launcher

from .layouts import aligned_matrices, layout_of, stride_of

_ZEROING_PROGRAMS_PER_SM = 2


def plan_schedule(problem: Problem, tile_rows: int) -> Callable[[Operands], torch.Tensor]:
    """A function that gives the schedule table: routing's, or else a fresh one from one launch.

    That launch also signals the groups that have no tile, and zeroes the rows outside every group
    in the outputs that the op allocated.
    """
    x = problem.layouts
    if x.table:
        return lambda operands: operands.table
    groups = schedule.Groups(
        total=problem.groups,
        limit=problem.k if problem.grouping is Grouping.VARLEN_K else problem.m,
        height=schedule.height_of(tile_rows),
        cumulative=tl.constexpr(problem.grouping in (Grouping.VARLEN_M, Grouping.VARLEN_K)),
        extents_stride=stride_of(x.extents),
        order_stride=stride_of(x.group_order),
        signals_stride=x.signals.group_stride if x.signals else 0,
        sm_count=problem.sm_count,
        no_tiles=int(problem.n == 0),
    )
    out = layout_of(x.out) if "out" in problem.zero_padding else None
    postact = layout_of(x.postact) if "postact" in problem.zero_padding else None
    zeroing = _ZEROING_PROGRAMS_PER_SM * problem.sm_count if out or postact else 0
    launch = Launcher(
        schedule.schedule_kernel,
        (1 + zeroing,),
        groups,
        out,
        postact,
        aligned=aligned_matrices(problem),
    )
    size = table_size(problem.groups)

    def run(operands: Operands) -> torch.Tensor:
        table = empty_vector(operands.a, size, torch.int32)
        launch(
            table,
            operands.extents,
            operands.group_order,
            operands.signals,
            operands.out if out else None,
            operands.postact if postact else None,
        )
        return table

    return run
