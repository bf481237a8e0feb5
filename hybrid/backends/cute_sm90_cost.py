"""A model of the Hopper kernel's run time. It only has to rank configs.

A CTA's mainloop is bound by the tensor cores or by what it loads, and the whole kernel also by
DRAM. Bounds blend into each other near a tie, partly because every transfer also draws on the
power that limits the clock.
"""

from typing import NamedTuple

from ..cute_kernels.variant import ITEM_BYTES, Variant
from ..problem import Grouping, Problem


class Rates(NamedTuple):
    """In nanoseconds unless they are shares. Fitted to random shapes on an H100."""

    multiply: float = 0.000319  # per 16-bit multiply-add in one SM
    narrow: float = 10.9  # columns' worth of time that each WGMMA spends on reading a
    stage: float = 173.0  # the least that one stage takes
    fetch: float = 0.00287  # per byte into one SM
    fetch_shared: float = 0.00741  # per byte out of L2 and SM, when all SMs fetch
    dram: float = 0.000297  # per byte
    store: float = 0.0366  # per byte that an epilogue moves
    idle: float = 0.337  # the share of an idle SM's time that the others gain, as clock
    cluster: float = 1130.0
    split: float = 1820.0
    split_byte: float = 0.000467
    blend: float = 2.73  # the exponent of the norm that stands for a maximum


RATES = Rates()


def _blend(rates: Rates, *times: float) -> float:
    return sum(time**rates.blend for time in times) ** (1 / rates.blend)


def _row_blocks(problem: Problem, rows: int) -> tuple[float, float]:
    """How many blocks of `rows` a group is likely to take, and how many rows it has."""
    if problem.grouping is not Grouping.VARLEN_M:
        return -(-problem.m // rows), problem.m
    mean = problem.m / problem.groups
    return max(mean / rows + 0.5, min(mean, 1.0)), mean


def nanoseconds(problem: Problem, variant: Variant, split_k: int, rates: Rates = RATES) -> float:
    tile_m, tile_n, size = variant.tile_m, variant.tile_n, ITEM_BYTES[variant.a.dtype]
    rows, cols = tile_m * variant.cluster_m, tile_n * variant.cluster_n
    blocks, m = _row_blocks(problem, rows)
    k = problem.k / problem.groups if problem.grouping is Grouping.VARLEN_K else problem.k
    per_group = blocks * (blocks + 1) / 2 if problem.symmetric else blocks * -(-problem.n // cols)
    load = per_group * problem.groups * split_k / (problem.sm_count // variant.cluster_size)
    # Groups of unequal size leave no sharp edge between waves.
    waves = -(-load // 1) if problem.grouping is Grouping.BATCH else max(load + 0.5, 1.0)
    busy = load / waves

    # Blocks of 64 rows past a group's end are not multiplied.
    multiplied = min(tile_m, 64 * _row_blocks(problem, 64)[0] / blocks)
    if problem.grouping is Grouping.VARLEN_M and m > rows:
        multiplied = tile_m * (m + 32) / (blocks * rows)
    multiply = multiplied * (tile_n + rates.narrow) * rates.multiply * size / 2
    a_rows = min(tile_m, problem.m) if variant.cluster_n == 1 else tile_m
    received = size * (a_rows + tile_n)
    fetched = size * (a_rows / variant.cluster_n + tile_n / variant.cluster_m)
    step = _blend(
        rates,
        multiply * (1 - rates.idle * (1 - busy)),
        rates.stage / variant.tile_k,
        received * rates.fetch,
        fetched * rates.fetch_shared * busy,
    )
    mainloop = step * -(-k // (split_k * variant.tile_k)) * variant.tile_k

    wide = 2 if variant.activation.gated else 1
    moved = sum(
        ITEM_BYTES[storage.dtype] * width
        for storage, width in ((variant.out, wide), (variant.c, wide), (variant.postact, 1))
        if storage
    )
    epilogue = multiplied * variant.tile_cols * moved * rates.store
    if variant.pingpong:  # two epilogues can run at once, behind a mainloop
        total = mainloop + (waves - 1) * max(mainloop, (mainloop + epilogue) / 2) + epilogue
    else:
        total = waves * (mainloop + epilogue / 2)

    weights = (
        min(problem.groups, problem.m) if problem.grouping is Grouping.VARLEN_M else problem.groups
    )
    streamed = size * k * (m * problem.groups + problem.n * weights)
    total = _blend(rates, total, streamed * rates.dram) + rates.cluster * (variant.cluster_size > 1)
    if split_k > 1:
        total += rates.split + rates.split_byte * 4 * split_k * m * problem.n * problem.groups
    return total
