"""The launch that precedes a grouped GEMM. `triton_kernels/schedule.py` describes its table."""

from collections.abc import Callable

import torch
import triton.language as tl

from ..problem import Grouping, Operands, Problem
from ..triton_kernels import schedule
from ..triton_kernels.launch import Launcher
from .triton_layouts import aligned_matrices, layout_of, stride_of

_ZEROING_PROGRAMS_PER_SM = 2


def plan_schedule(problem: Problem, tile_rows: int) -> Callable[[Operands], torch.Tensor]:
    """A function that makes a fresh schedule table, in one launch and with no host sync.

    That launch also signals the groups that have no tile, and zeroes the rows outside every group
    in the outputs that the op allocated.
    """
    groups = schedule.Groups(
        total=problem.groups,
        limit=problem.k if problem.grouping is Grouping.VARLEN_K else problem.m,
        tile_rows=tile_rows,
        cumulative=tl.constexpr(problem.grouping in (Grouping.VARLEN_M, Grouping.VARLEN_K)),
        extents_stride=stride_of(problem.extents),
        order_stride=stride_of(problem.group_order),
        signals_stride=stride_of(problem.signals),
        sm_count=problem.sm_count,
        no_tiles=int(problem.n == 0),
    )
    has_padding = problem.grouping.ragged_rows
    out = layout_of(problem.out) if has_padding and problem.zero_out else None
    postact = layout_of(problem.postact) if has_padding and problem.zero_postact else None
    zeroing = _ZEROING_PROGRAMS_PER_SM * problem.sm_count if out or postact else 0
    launch = Launcher(
        schedule.schedule_kernel,
        (1 + zeroing,),
        groups,
        out,
        postact,
        aligned=aligned_matrices(problem),
    )
    size = schedule.HEADER.value + schedule.ARRAYS * problem.groups

    def run(operands: Operands) -> torch.Tensor:
        table = torch.empty(size, dtype=torch.int32, device=operands.a.device)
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
