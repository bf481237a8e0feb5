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

    multiply: float = 0.000335  # per 16-bit multiply-add in one SM
    stage: float = 182.0  # the least that one stage takes
    gather: float = 2.77  # per line of 128 bytes
    receive: float = 0.00578  # per byte into one SM
    fetch_in_step: float = 0.00811  # per byte from L2 and SM, when all SMs fetch: in step,
    fetch: float = 0.0136  # and otherwise, when fewer requests coincide
    latency: float = 832.0  # of a load, which the stages in flight must cover
    contention: float = 0.0981  # added to that, per byte that the epilogue moves beside each stage
    dram: float = 0.000321  # per byte
    store: float = 0.0239  # per byte that an epilogue moves
    idle: float = 0.234  # the share of an idle SM's time that the others gain, as clock
    cooperative: float = 0.0194  # the share lost because all SMs load and store in bursts
    cluster: float = 556.0
    split: float = 3200.0
    split_byte: float = 0.000378
    blend: float = 4.51  # the exponent of the norm that stands for a maximum
    dram_blend: float = 3.29


RATES = Rates()


def _blend(exponent: float, *times: float) -> float:
    return sum(time**exponent for time in times) ** (1 / exponent)


def _blocks(problem: Problem, rows: int) -> float:
    """How many blocks of `rows` a group is likely to take."""
    if problem.grouping is not Grouping.VARLEN_M:
        return -(-problem.m // rows)
    mean = problem.m / problem.groups
    return max(mean / rows + 0.5, min(mean, 1.0))


def _mainloop(
    variant: Variant, rates: Rates, rows: float, a_rows: float, busy: float, moved: float
) -> float:
    """One stage, where `rows` of the tile are multiplied and `a_rows` loaded.

    `busy` is the share of SMs with work, and `moved` the epilogue's bytes for each stage.
    """
    resources, size = allot(variant), ITEM_BYTES[variant.a.dtype]
    assert resources
    line_bytes = size * variant.tile_k
    paired_in_depth = (
        variant.grouping == "cu_seqlens_k" and variant.cluster_m > 1 and not variant.a_idx
    )
    in_step = variant.cluster_n == 1 and (variant.grouping == "batch" or paired_in_depth)
    fetch = rates.fetch_in_step if in_step else rates.fetch
    multiply = rows * variant.tile_n * line_bytes / 2 * rates.multiply
    return _blend(
        rates.blend,
        multiply * (1 - rates.idle * (1 - busy)),
        rates.stage,
        (rates.latency + rates.contention * moved) / (resources.stages - 1),
        rates.gather * variant.tile_m * line_bytes / 128 if variant.a_idx else 0.0,
        rates.receive * line_bytes * (a_rows + variant.tile_n),
        fetch
        * busy
        * line_bytes
        * (a_rows / variant.cluster_n + variant.tile_n / variant.cluster_m),
    )


def _epilogue_bytes(variant: Variant, rows: float) -> float:
    resources = allot(variant)
    assert resources
    buffers = resources.buffers
    steps = rows / BLOCK_ROWS * variant.tile_cols / buffers.cols
    return steps * (buffers.input_bytes + buffers.output_bytes)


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

    # Rows past the last block of 64 are not multiplied. A cluster waits for its fullest CTA.
    rows: float = min(variant.tile_m, BLOCK_ROWS * _blocks(problem, BLOCK_ROWS))
    if ragged and variant.cluster_m == 1:
        rows = min(rows, BLOCK_ROWS * _blocks(problem, BLOCK_ROWS) / down)
    a_rows = min(variant.tile_m, max(m, 1)) if variant.cluster_n == 1 else variant.tile_m
    stages = -(-k // (split_k * variant.tile_k))
    moved = _epilogue_bytes(variant, rows)
    mainloop = stages * _mainloop(
        variant, rates, rows, a_rows, load / waves, moved / max(stages, 1)
    )
    epilogue = moved * rates.store  # by one warpgroup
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
