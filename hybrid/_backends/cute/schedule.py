"""The knobs that need no kernel of their own, and are chosen alike for every architecture."""

from dataclasses import replace

from hybrid._core.problem import Grouping, Problem
from hybrid.config import GemmConfig
from hybrid.cute_kernels.variant import Variant

_RESIDENT_ELEMENTS = 2**22


def _raster(problem: Problem, variant: Variant) -> tuple[str, int]:
    """Tiles advance along the output's lines, which DRAM writes best.

    A tall band keeps 2048 rows of a in L2 while b streams past. A band of four suits CTAs that run
    in step without much multicast: the fewer distinct tiles neighbouring SMs ask for at once, the
    more of their requests the hardware merges. If b stays in L2 anyway, an op that is bound by its
    outputs writes them row by row.
    """
    along_m = variant.operands.out is not None and not variant.operands.out.row_major
    small_b = problem.grouping is Grouping.BATCH and problem.n * problem.k <= _RESIDENT_ELEMENTS
    if small_b and variant.operands.out and variant.operands.postact and not along_m:
        return "n", 1
    across = variant.tile_n * variant.cluster_n if along_m else variant.tile_m * variant.cluster_m
    in_step = problem.grouping is Grouping.BATCH and variant.cluster_n == 1
    unshared = variant.cluster_size == 1 or variant.tile_n <= 128 or variant.epilogue == "dact"
    weight_gradient = problem.grouping is Grouping.VARLEN_K and not variant.operands.a_idx
    narrow = problem.symmetric or weight_gradient or (in_step and unshared)
    return "m" if along_m else "n", 4 if narrow else 2048 // across


def starts_early(problem: Problem, variant: Variant) -> bool:
    """Whether to launch while the kernel before is still running, which saves a few microseconds.

    Large products whose CTAs run in step without multicast do not. Behind a kernel of many small
    CTAs they took up to a third longer, probably because neighbours in the grid then land on
    whichever SMs come free, and their requests are no longer merged.
    """
    in_step = problem.grouping is Grouping.BATCH and variant.cluster_size == 1
    return not (
        in_step and problem.m > variant.tile_m and problem.m * problem.n * problem.k > 2**31
    )


def scheduled(
    problem: Problem, variant: Variant, config: GemmConfig, wanted: GemmConfig
) -> GemmConfig:
    """Completes a `config` that has its tile, cluster and split."""
    raster, swizzle = _raster(problem, variant)
    persistent = wanted.persistent is not False
    dynamic = persistent and problem.grouping is not Grouping.BATCH
    return replace(
        config,
        persistent=persistent,
        dynamic=dynamic if wanted.dynamic is None else wanted.dynamic,
        raster=wanted.raster or raster,  # type: ignore[arg-type]
        swizzle=wanted.swizzle or swizzle,
    )
