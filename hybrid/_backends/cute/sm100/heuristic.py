"""Ranks the Blackwell configs. Its model counts work and traffic, and is fitted to no timing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from hybrid._backends.cute.schedule import scheduled
from hybrid._backends.cute.support import most_tiles
from hybrid._backends.cute.variant import TILE_KNOBS, configured, untiled
from hybrid._core.problem import Grouping, Problem
from hybrid.config import GemmConfig
from hybrid.cute_kernels.sm100 import resources
from hybrid.cute_kernels.variant import FP4_PAIR, ITEM_BYTES, Variant

from .formats import kernel_format

DEFAULTS = [
    GemmConfig(tile_m=m, tile_n=n, cluster_m=m // resources.CTA_ROWS, cluster_n=1, pingpong=False)
    for m, n in ((256, 256), (256, 128), (128, 256), (128, 128), (128, 64))
]
_SPLITS = (1, 2, 4, 8)


def _values_per_item(needed: Variant) -> int:
    return 2 if needed.operands.a.dtype == FP4_PAIR else 1


def _configured(needed: Variant, config: GemmConfig) -> Variant:
    variant = configured(needed, config)
    ctas = 2 if variant.tile_m == 2 * resources.CTA_ROWS else 1
    tile_k = variant.tile_k // _values_per_item(needed)
    return replace(variant, tile_m=variant.tile_m // ctas, tile_k=tile_k, mma_ctas=ctas, sm100=True)


def variant(problem: Problem, config: GemmConfig) -> Variant:
    """The kernel for a lowered `problem` and a complete `config`."""
    return _configured(untiled(problem, kernel_format(problem)), config)


@lru_cache(maxsize=4096)
def _buildable(
    needed: Variant, wanted: GemmConfig, splittable: bool, sm_limit: int
) -> tuple[dict[GemmConfig, Variant], str | None]:
    """The configs that agree with `wanted`, and why the nearest of the others cannot be built."""
    k = resources.STAGE_K_BYTES // ITEM_BYTES[needed.operands.a.dtype] * _values_per_item(needed)
    knobs = {knob: getattr(wanted, knob) for knob in TILE_KNOBS}
    fixed: dict[str, Any] = {knob: value for knob, value in knobs.items() if value is not None}
    fixed.setdefault("tile_k", k)
    splits = (wanted.split_k,) if wanted.split_k else _SPLITS if splittable else (1,)
    nearest_first = sorted(DEFAULTS, key=lambda default: default.tile_m != wanted.tile_m)
    configs = (replace(c, **fixed, split_k=split) for c, split in product(nearest_first, splits))
    kernels = {config: _configured(needed, config) for config in configs}
    crowded = "a cluster has more CTAs than sm_count"
    reasons = {
        config: resources.unsupported_reason(kernel)
        or (crowded if kernel.cluster_size > sm_limit else None)
        for config, kernel in kernels.items()
    }
    good = {config: kernel for config, kernel in kernels.items() if not reasons[config]}
    return good, None if good else next(iter(reasons.values()))


def _split_reason(problem: Problem) -> str | None:
    """Why K cannot be split, or None."""
    if problem.grouping is not Grouping.BATCH or problem.symmetric:
        return "split_k applies to dense and batched products only"
    if problem.quantize_to:
        return "split_k cannot be combined with a fused quantize_to"
    if problem.layouts.b_up or problem.layouts.b_global_up:
        return "split_k cannot be combined with a pair of weights"
    if problem.batch_invariant:
        return "split_k cannot be combined with batch invariance"
    if problem.n % 4:
        return "split_k needs N to be a multiple of 4"
    return None


def _options(problem: Problem, wanted: GemmConfig) -> tuple[dict[GemmConfig, Variant], str | None]:
    splittable = _split_reason(problem) is None
    return _buildable(
        untiled(problem, kernel_format(problem)), wanted, splittable, min(problem.sm_count, 16)
    )


def no_config_reason(problem: Problem, wanted: GemmConfig) -> str | None:
    """Why no config agrees with `wanted`, or None."""
    split = None if wanted.split_k in (None, 1) else _split_reason(problem)
    return split or _options(problem, wanted)[1]


def cycles(problem: Problem, kernel: Variant, split_k: int) -> float:
    tiles = most_tiles(problem, kernel.tile_m * kernel.cluster_m, kernel.tile_n * kernel.cluster_n)
    tiles = tiles // 2 + 1 if problem.symmetric else tiles
    rounds = -(-tiles * split_k // (problem.sm_count // kernel.cluster_size))
    k = problem.k / (problem.groups if problem.grouping is Grouping.VARLEN_K else split_k)
    # A stage takes the tensor cores 2 cycles per column, and L2 delivers about 48 bytes a cycle.
    lines = kernel.tile_m / kernel.cluster_n + kernel.tile_n / kernel.cluster_m
    stage = max(2 * kernel.tile_n, lines * resources.STAGE_K_BYTES / 48)
    mainloop = stage * k / kernel.tile_k
    epilogue = 8 * kernel.tile_n * (1 + bool(kernel.operands.c) + bool(kernel.operands.postact))
    partials = 8 * split_k * problem.groups * problem.m * problem.n  # bytes, written and read
    reduction = 8000 + partials / (24 * problem.sm_count) if split_k > 1 else 0
    return rounds * max(mainloop, epilogue) + min(mainloop, epilogue) + reduction


def ranked(problem: Problem, wanted: GemmConfig) -> Iterator[GemmConfig]:
    """Every complete config that agrees with `wanted`, least modelled time first."""
    kernels, _ = _options(problem, wanted)
    order = sorted(kernels, key=lambda c: cycles(problem.likely, kernels[c], c.split_k or 1))
    return (scheduled(problem, kernels[config], config, wanted) for config in order)
