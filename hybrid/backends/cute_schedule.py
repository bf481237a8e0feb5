"""The knobs that need no kernel of their own, and are chosen alike for every architecture."""

from dataclasses import replace

from ..config import GemmConfig
from ..cute_kernels.variant import Variant
from ..problem import Grouping, Problem
from .cute_problem import split_flaw


def schedule_flaw(problem: Problem, wanted: GemmConfig) -> str | None:
    return None if wanted.split_k in (None, 1) else split_flaw(problem)


def _raster(problem: Problem, variant: Variant) -> tuple[str, int]:
    """Bands cut the shorter side, so that a band's share of that operand stays in L2."""
    rows = problem.m // problem.groups if problem.grouping is Grouping.VARLEN_M else problem.m
    if rows > problem.n:
        return "m", 2048 // (variant.tile_n * variant.cluster_n)
    return "n", 2048 // (variant.tile_m * variant.cluster_m)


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
