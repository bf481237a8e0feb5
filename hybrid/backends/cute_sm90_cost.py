"""A model of the Hopper kernel's run time. It only has to rank configs.

A CTA's mainloop is bound by the tensor cores or by what it loads, and the whole kernel also by
DRAM. Bounds blend into each other near a tie, partly because every transfer also draws on the
power that limits the clock.
"""

from typing import NamedTuple

from ..cute_kernels.sm90.resources import BLOCK_ROWS, allot
from ..cute_kernels.variant import ITEM_BYTES, Variant
from ..problem import Grouping, Problem


class Rates(NamedTuple):
    """In nanoseconds unless they say otherwise. Fitted to timings of many shapes on an H100."""

    multiply: float = 0.000301  # per 16-bit multiply-add in one SM
    narrow: float = 4.19  # columns' worth of time that each WGMMA spends on reading a
    stage: float = 97.9  # the least that one stage takes
    gather: float = 2.54  # per line of 128 bytes
    receive: float = 0.00532  # per byte into one SM
    fetch_in_step: float = 0.00658  # per byte from L2 and SM, when all SMs fetch: in a batch,
    fetch: float = 0.0107  # and among groups, where fewer requests coincide
    latency: float = 1050.0  # of a load, which the stages in flight must cover
    dram: float = 0.000308  # per byte
    store: float = 0.0237  # per byte that an epilogue moves
    store_step: float = 10.1
    idle: float = 0.278  # the share of an idle SM's time that the others gain, as clock
    cooperative: float = 0.0496  # the share lost because all SMs load and store in bursts
    cluster: float = 1290.0
    split: float = 3110.0
    split_byte: float = 0.000401
    blend: float = 2.84  # the exponent of the norm that stands for a maximum
    dram_blend: float = 3.22


RATES = Rates()


def _blend(exponent: float, *times: float) -> float:
    return sum(time**exponent for time in times) ** (1 / exponent)


def _blocks(problem: Problem, rows: int) -> float:
    """How many blocks of `rows` a group is likely to take."""
    if problem.grouping is not Grouping.VARLEN_M:
        return -(-problem.m // rows)
    mean = problem.m / problem.groups
    return max(mean / rows + 0.5, min(mean, 1.0))


def _mainloop(variant: Variant, rates: Rates, rows: float, a_rows: float, busy: float) -> float:
    """One stage, where `rows` of the tile are multiplied and `a_rows` loaded."""
    resources, size = allot(variant), ITEM_BYTES[variant.a.dtype]
    assert resources
    line_bytes = size * variant.tile_k
    fetch = rates.fetch_in_step if variant.grouping == "batch" else rates.fetch
    multiply = rows * (variant.tile_n + rates.narrow) * line_bytes / 2 * rates.multiply
    return _blend(
        rates.blend,
        multiply * (1 - rates.idle * (1 - busy)),
        rates.stage,
        rates.latency / resources.stages,
        rates.gather * variant.tile_m * line_bytes / 128 if variant.a_idx else 0.0,
        rates.receive * line_bytes * (a_rows + variant.tile_n),
        fetch
        * busy
        * line_bytes
        * (a_rows / variant.cluster_n + variant.tile_n / variant.cluster_m),
    )


def _epilogue(variant: Variant, rates: Rates, rows: float) -> float:
    """One tile, by one warpgroup."""
    resources = allot(variant)
    assert resources
    buffers = resources.buffers
    steps = rows / BLOCK_ROWS * variant.tile_cols / buffers.cols
    return steps * (rates.store_step + rates.store * (buffers.input_bytes + buffers.output_bytes))


def nanoseconds(problem: Problem, variant: Variant, split_k: int, rates: Rates = RATES) -> float:
    groups, ragged = problem.groups, problem.grouping is Grouping.VARLEN_M
    m = problem.m / groups if ragged else problem.m
    k = problem.k / groups if problem.grouping is Grouping.VARLEN_K else problem.k
    down = _blocks(problem, variant.tile_m * variant.cluster_m)
    across = -(-problem.n // (variant.tile_n * variant.cluster_n))
    tiles = (down * (down + 1) / 2 if problem.symmetric else down * across) * groups * split_k
    load = tiles / (problem.sm_count // variant.cluster_size)
    # Groups of unequal size leave no sharp edge between waves.
    waves = -(-load // 1) if problem.grouping is Grouping.BATCH else max(load + 0.5, 1.0)

    # Rows past the last block of 64 are neither multiplied nor, unless multicast, loaded. That
    # shortens a cluster's tile only if all of its CTAs gain; otherwise it just saves power.
    rows = min(variant.tile_m, BLOCK_ROWS * _blocks(problem, BLOCK_ROWS))
    if ragged:
        used = BLOCK_ROWS * _blocks(problem, BLOCK_ROWS) / (down * variant.cluster_m)
        rows = min(rows, used if variant.cluster_m == 1 else max(used, (used + variant.tile_m) / 2))
    a_rows = min(variant.tile_m, max(m, 1)) if variant.cluster_n == 1 else variant.tile_m
    stages = -(-k // (split_k * variant.tile_k))
    mainloop = stages * _mainloop(variant, rates, rows, a_rows, load / waves)
    epilogue = _epilogue(variant, rates, rows)
    if variant.pingpong:  # two epilogues can run at once, behind a mainloop
        total = mainloop + (waves - 1) * max(mainloop, (mainloop + epilogue) / 2) + epilogue
    else:
        total = waves * (mainloop + epilogue / 2) + (waves - 1) * mainloop * rates.cooperative

    read = k * (m * groups + problem.n * (min(groups, problem.m) if ragged else groups))
    total = _blend(rates.dram_blend, total, read * ITEM_BYTES[variant.a.dtype] * rates.dram)
    if variant.cluster_size > 1:
        total += rates.cluster
    if split_k > 1:
        total += rates.split + rates.split_byte * 4 * split_k * m * problem.n * groups
    return total
