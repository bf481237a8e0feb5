"""Chooses a Hopper config: enumerate, filter, and take the least modelled time."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import itemgetter

from hybrid._backends.cute.schedule import scheduled
from hybrid._backends.cute.variant import TILE_KNOBS, configured, untiled
from hybrid._core.problem import Problem
from hybrid.config import GemmConfig
from hybrid.cute_kernels.sm90 import resources
from hybrid.cute_kernels.sm90.resources import is_mixed_input, promotes
from hybrid.cute_kernels.variant import Variant

from . import swap
from .cost import nanoseconds
from .formats import kernel_format

_ALONE, _ALONG_M, _ALONG_N = (1, 1), (2, 1), (1, 2)


def _configs(tiles: dict[tuple[int, int, int, bool], list[tuple[int, int]]]) -> list[GemmConfig]:
    """From (tile_m, tile_n, tile_k, pingpong) and the clusters to try with each."""
    return [
        GemmConfig(tile_m=m, tile_n=n, tile_k=k, cluster_m=cm, cluster_n=cn, pingpong=pingpong)
        for (m, n, k, pingpong), clusters in tiles.items()
        for cm, cn in clusters
    ]


DEFAULTS = _configs(
    {
        (128, 192, 64, True): [_ALONG_M, _ALONG_N, _ALONE],
        (128, 160, 64, True): [_ALONE],
        (128, 128, 64, True): [_ALONG_N, _ALONE],
        (128, 96, 64, True): [_ALONE],
        (128, 256, 64, False): [_ALONG_M, _ALONG_N, _ALONE],
        (128, 224, 64, False): [_ALONE],
        (64, 128, 64, True): [_ALONE],
        (64, 64, 128, True): [_ALONE],
        (64, 32, 128, True): [_ALONE],
    }
)
# A plain product has no ragged groups to blur its last wave, so finer steps pay for their kernels.
PLAIN_DEFAULTS = _configs(
    {
        (256, 160, 64, False): [_ALONE],
        (128, 240, 64, False): [_ALONE],
        (128, 208, 64, False): [_ALONG_M],
        (128, 192, 64, False): [_ALONE],
        (128, 128, 64, False): [_ALONE],
        (128, 112, 64, False): [_ALONG_M],
        (128, 80, 64, False): [_ALONG_M],
        (64, 160, 64, True): [_ALONE],
        (64, 80, 128, True): [_ALONE],
    }
)
SWAPPED_DEFAULTS = _configs(
    {(128, n, 64, False): [_ALONE] for n in (240, 224, 208, 176, 160, 96, 80)}
    | {(128, n, 64, True): [_ALONE] for n in (192, 112)}
    | {(64, n, 128, True): [_ALONE] for n in (96, 48)}
)
LONG_SUM_DEFAULTS = _configs(  # these leave registers for a second accumulator
    {
        (128, 192, 64, False): [_ALONG_M, _ALONE],
        (128, 128, 64, False): [_ALONE],
        (64, 128, 64, True): [_ALONE],
        (64, 64, 128, True): [_ALONE],
        (64, 32, 128, True): [_ALONE],
    }
)
FP8_DEFAULTS = _configs(
    {
        (128, 256, 128, False): [_ALONG_M, _ALONE],
        (128, 192, 128, False): [_ALONE],
        (128, 128, 128, False): [_ALONE],
        (64, 128, 128, True): [_ALONE],
        (64, 64, 128, True): [_ALONE],
    }
)
PLAIN_FP8_DEFAULTS = _configs(
    {
        (128, 160, 128, False): [_ALONE],
        (128, 96, 128, False): [_ALONE],
        (128, 64, 128, False): [_ALONG_M],
        (64, 96, 128, True): [_ALONE],
        (64, 32, 128, True): [_ALONE],
    }
)
SWAPPED_FP8_DEFAULTS = _configs(
    {(128, n, 128, False): [_ALONE] for n in (176, 144, 112, 80, 48)}
    | {(64, n, 128, True): [_ALONE] for n in (112, 48, 32, 16)}
)
FP4_DEFAULTS = _configs(
    {
        (256, 128, 64, False): [_ALONE],
        (128, 256, 128, False): [_ALONE],
        (128, 128, 128, False): [_ALONE],
        (64, 128, 128, False): [_ALONE],
        (32, 128, 128, False): [_ALONE],
        (16, 128, 256, False): [_ALONE],
    }
)
FP8_WEIGHT_DEFAULTS = [*FP4_DEFAULTS[:-1], replace(FP4_DEFAULTS[-1], tile_k=128)]
DENSE_MIXED_INPUT_DEFAULTS = _configs(
    {(m, 128, 128 if m < 192 else 64, False): [_ALONE] for m in (192, 160, 96, 48)}
)
_SPLITS = (1, 2, 3, 4, 6, 8, 16)


def _defaults(needed: Variant, wanted: GemmConfig, pinned: bool) -> list[GemmConfig]:
    if is_mixed_input(needed):
        tiles = FP4_DEFAULTS if needed.format.b_packing == 2 else FP8_WEIGHT_DEFAULTS
        return tiles + DENSE_MIXED_INPUT_DEFAULTS if needed.grouping == "batch" else tiles
    plain = needed.grouping == "batch" and needed.epilogue == "linear"
    if promotes(needed):
        finer = SWAPPED_FP8_DEFAULTS if wanted.swap_ab else PLAIN_FP8_DEFAULTS
        return FP8_DEFAULTS + finer if plain else FP8_DEFAULTS
    if needed.long_sum:  # a caller's choice of tile holds, whatever it leaves room for
        return LONG_SUM_DEFAULTS + DEFAULTS if pinned else LONG_SUM_DEFAULTS
    if not plain:
        return DEFAULTS
    step = 32 if needed.operands.b.row_major else 16  # TMA is slow on strips of 32 bytes
    finer = SWAPPED_DEFAULTS if wanted.swap_ab else PLAIN_DEFAULTS
    finer = [config for config in finer if (config.tile_n or 0) % step == 0]
    return finer if wanted.swap_ab and not pinned else DEFAULTS + finer


def _worth_splitting(tile: Variant) -> bool:
    """The others gain too little from a split to be worth a kernel."""
    lone = tile.cluster_size == 1 and (tile.tile_m == 64 or not tile.pingpong)
    return lone and tile.tile_n in (32, 64, 128, 256)


@lru_cache(maxsize=4096)
def _candidates(
    needed: Variant, wanted: GemmConfig, splittable: bool, sm_limit: int
) -> tuple[list[tuple[GemmConfig, Variant]], str | None]:
    """The configs that can be built, or else why the one nearest to `wanted` cannot."""
    fixed = {
        knob: getattr(wanted, knob) for knob in TILE_KNOBS if getattr(wanted, knob) is not None
    }
    splits = (wanted.split_k,) if wanted.split_k else _SPLITS if splittable else (1,)
    found, reason = {}, None
    for default, split_k in product(_defaults(needed, wanted, bool(fixed)), splits):
        config = replace(default, **fixed, split_k=split_k, swap_ab=wanted.swap_ab)
        variant = configured(needed, config, stream_k=True)
        if split_k > 1 and not (wanted.split_k or _worth_splitting(variant)):
            continue
        unsupported = resources.unsupported_reason(variant)
        if variant.cluster_size > sm_limit:
            unsupported = (
                unsupported or f"a cluster of {variant.cluster_size} needs more than sm_count SMs"
            )
        if unsupported is None:
            found[config] = variant
        reason = reason or unsupported
    return list(found.items()), None if found else reason


def _untiled(problem: Problem) -> Variant:
    format = kernel_format(problem)
    assert not isinstance(format, str)
    return replace(untiled(problem, format), long_sum=problem.long_sum)


def variant(problem: Problem, config: GemmConfig) -> Variant:
    return configured(_untiled(swap.oriented(problem, config)), config, stream_k=True)


def _options(
    problem: Problem, wanted: GemmConfig
) -> tuple[list[tuple[GemmConfig, Variant]], str | None]:
    needed = _untiled(swap.oriented(problem, wanted))
    splittable = not (problem.layouts.signals or problem.batch_invariant)
    found, reason = _candidates(needed, wanted, splittable, min(problem.sm_count, 4))
    if problem.batch_invariant:
        found = [each for each in found if _sums_in_order(each[1])]
        reason = None if found else reason or "that tile sums K in an order of its own"
    return found, reason


def _sums_in_order(tile: Variant) -> bool:
    """Whether it gives the bits of the other tiles, whose WGMMAs all take K in the same steps."""
    levels_agree = resources.sums_in_two_levels(tile) == tile.long_sum
    return levels_agree and not resources.uses_warp_mma(tile)


def no_config_reason(problem: Problem, wanted: GemmConfig) -> str | None:
    """Why no config agrees with `wanted`, or None."""
    if problem.layouts.signals and wanted.split_k not in (None, 1):
        return "split_k cannot be combined with signals"
    return (wanted.swap_ab and swap.unsupported_reason(problem)) or _options(problem, wanted)[1]


def ranked(problem: Problem, wanted: GemmConfig) -> Iterator[GemmConfig]:
    """The configs that agree with `wanted`, least modelled time first, each completed on demand."""
    ways = [wanted]
    free = replace(wanted, persistent=None, dynamic=None) == GemmConfig()
    # FP8 swaps only on request: its rates are fitted to no swapped product.
    if free and not (problem.b_format or problem.long_sum or swap.unsupported_reason(problem)):
        ways.append(replace(wanted, swap_ab=True))
    timed = []
    for way in ways:
        seen = swap.oriented(problem, way)
        likely = seen.likely
        for config, kernel in _options(problem, way)[0]:
            timed.append((nanoseconds(likely, kernel, config.split_k or 1), seen, kernel, config))
    timed.sort(key=itemgetter(0))
    return (scheduled(seen, kernel, config, wanted) for _, seen, kernel, config in timed)
