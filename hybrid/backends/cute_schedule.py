"""The knobs that need no kernel of their own, and are chosen alike for every architecture."""

from dataclasses import replace

from ..config import GemmConfig
from ..cute_kernels.variant import Variant
from ..problem import Grouping, Problem
from .cute_problem import split_flaw


def schedule_flaw(problem: Problem, wanted: GemmConfig) -> str | None:
    return None if wanted.split_k in (None, 1) else split_flaw(problem)


def _raster(problem: Problem, variant: Variant) -> tuple[str, int]:
    """Tiles advance along the output's lines, which DRAM writes best.

    A tall band keeps 2048 rows of a in L2 while b streams past. A band of four suits CTAs that run
    in step without much multicast: the fewer distinct tiles neighbouring SMs ask for at once, the
    more of their requests the hardware merges.
    """
    along_m = variant.out is not None and not variant.out.row_major
    across = variant.tile_n * variant.cluster_n if along_m else variant.tile_m * variant.cluster_m
    in_step = problem.grouping is Grouping.BATCH and variant.cluster_n == 1
    unshared = variant.cluster_size == 1 or variant.tile_n <= 128 or variant.epilogue == "dact"
    weight_gradient = problem.grouping is Grouping.VARLEN_K and not variant.a_idx
    narrow = problem.symmetric or weight_gradient or (in_step and unshared)
    return "m" if along_m else "n", 4 if narrow else 2048 // across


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
