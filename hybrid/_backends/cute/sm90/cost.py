"""A model of the Hopper kernel's run time. It only has to rank configs.

A CTA's mainloop is bound by the tensor cores or by what it loads, and the whole kernel also by
DRAM. Bounds blend into each other near a tie, partly because every transfer also draws on the
power that limits the clock.
"""

from math import ceil, exp, gcd, pi, sin
from typing import NamedTuple

from hybrid._core.problem import Epilogue, Grouping, Problem
from hybrid.cute_kernels.epilogue.buffers import EpilogueBuffers
from hybrid.cute_kernels.sm90.resources import (
    BLOCK_ROWS,
    ctas_per_sm,
    is_mixed_input,
    plan_smem,
    promotes,
)
from hybrid.cute_kernels.variant import ITEM_BYTES, Variant


class Rates(NamedTuple):
    """In nanoseconds unless they say otherwise. Fitted to timings of many shapes on an H100."""

    multiply: float = 0.000312  # per 16-bit multiply-add in one SM
    stage: float = 191.0  # the least that one stage takes
    promote: float = 110.0  # what FP8's promotion adds to a stage
    gather: float = 2.34  # per line of 128 bytes
    receive: float = 0.00909  # per byte into one SM
    fetch_in_step: float = 0.00846  # per byte from L2 and SM, when all SMs fetch: in step,
    fetch: float = 0.0132  # and otherwise, when fewer requests coincide
    strip: float = 0.5  # what halving the width of b's strips adds to its loads
    crowd: float = 0.0  # the share lost where rows of tiles each stream b, without multicast,
    echo: float = 0.0  # and where each CTA loads as much of a, from L2, as of b
    narrow: float = 0.0  # columns that each WGMMA costs beyond its own
    latency: float = 1050.0  # of a load, which the stages in flight must cover
    contention: float = 0.0397  # added to that, per byte that the epilogue moves beside each stage
    dram: float = 0.000363  # per byte
    reread: float = 0.4  # the share of b read again by a masked group's unpaired rows of tiles
    dram_write: float = 0.0
    cached: float = 2000000.0  # bytes of results that have not reached DRAM when the kernel ends
    store: float = 0.0269  # per byte that an epilogue moves
    activate: float = 0.00681  # per byte of an activation whose stores are deferred
    idle: float = 0.139  # the share of an idle SM's time that the others gain, as clock
    cooperative: float = 0.0132  # the share lost because two consumers wait for the same stages,
    ragged_pairs: float = 0.019  # and also for a CTA with other rows of a group,
    gather_in_pairs: float = 0.0384  # and for its gather
    bursts: float = 0.00567  # the share lost because all SMs store at once
    cluster: float = 819.0
    split: float = 1840.0
    split_byte: float = 0.0176
    convert: float = 0.0165  # per element of a quantized b in one SM,
    mixed_row: float = 0.000159  # and for each row of the tile
    mixed_gather: float = 0.0163  # per gathered element of a
    mixed_stage: float = 127.0
    mixed_tile: float = 220.0
    mixed_store: float = 0.148  # per element of the tile
    paired: float = 0.845  # the share of its time that a tile adds if it shares its SM
    skipped: float = 0.0951  # what a block of rows that is not multiplied costs all the same
    tail: float = 0.197  # of the time that DRAM takes for one wave, which ends unevenly
    last_wave: float = 0.303  # what ragged groups lose at the end, in waves
    sharp_waves: float = 9.53  # how many waves of ragged groups still have edges
    drift: float = 29300.0  # the K at which lone CTAs drift apart, and fetch half as fast
    tile: float = 0.0  # between tiles
    subtile: float = 72.5  # per subtile of an epilogue,
    input: float = 265.0  # and more if it cannot load its input ahead
    launch: float = 6830.0
    blend: float = 5.67  # the exponent of the norm that stands for a maximum
    dram_blend: float = 3.29


RATES = Rates()
# A short plain product ends before the GPU reaches its power limit, and has rates of its own.
SHORT_RATES = Rates(
    multiply=0.00032,
    stage=61.9,
    receive=0.00882,
    fetch_in_step=0.00858,
    fetch=0.0167,
    strip=0.861,
    crowd=0.0578,
    echo=0.0951,
    narrow=3.35,
    latency=848.0,
    contention=0.0652,
    dram=0.000315,
    dram_write=0.000295,
    cached=422000.0,
    store=0.00586,
    idle=0.0306,
    cooperative=0.00353,
    bursts=0.00429,
    cluster=526.0,
    split=1920.0,
    split_byte=0.0199,
    convert=0.0203,
    mixed_row=0.000184,
    mixed_stage=108.0,
    mixed_store=0.0393,
    paired=0.854,
    tile=643.0,
    subtile=76.4,
    launch=5600.0,
    blend=8.89,
    dram_blend=4.44,
)
# A plain FP8 product, of any length.
FP8_RATES = SHORT_RATES._replace(
    multiply=0.000316,
    stage=66.2,
    promote=9.91,
    receive=0.00983,
    fetch_in_step=0.00892,
    crowd=0.0353,
    echo=0.198,
    narrow=4.88,
    latency=946.0,
    contention=0.00992,
    store=0.0047,
    idle=0.054,
    cooperative=0.0158,
    cluster=1050.0,
    split=1440.0,
    split_byte=0.0124,
    tile=119.0,
    subtile=250.0,
    launch=6660.0,
    blend=6.1,
    dram_blend=3.81,
)
_SPREAD = (0.75, 0.875, 1.0, 1.125, 1.25)  # of the groups' rows, around the expected number
_SHORT = 2**35  # multiply-adds


def rates_for(problem: Problem) -> Rates:
    plain = problem.grouping is Grouping.BATCH and problem.epilogue is Epilogue.LINEAR
    if not plain or problem.symmetric:
        return RATES
    if problem.b_format:
        return FP8_RATES if problem.a_format else RATES
    return SHORT_RATES if problem.groups * problem.m * problem.n * problem.k < _SHORT else RATES


def _blend(exponent: float, *times: float) -> float:
    return sum(time**exponent for time in times) ** (1 / exponent)


def _used(problem: Problem) -> float:
    """The share of the groups that are likely to have rows."""
    if problem.grouping is not Grouping.VARLEN_M:
        return 1.0
    return 1 - (1 - 1 / problem.groups) ** problem.m


def _blocks(problem: Problem, rows: int) -> float:
    """How many blocks of `rows` a group is likely to take."""
    if problem.grouping is Grouping.MASKED and problem.expected_m is not None:
        return sum(-(-problem.m * share // rows) for share in _SPREAD) / len(_SPREAD)
    if problem.grouping is not Grouping.VARLEN_M:
        return -(-problem.m // rows)
    return max(problem.m / problem.groups / rows + _used(problem) / 2, _used(problem))


def _waves(problem: Problem, load: float, rates: Rates) -> float:
    """For `load` tiles per SM. Groups of unequal size blur the edges between waves."""
    if problem.grouping is Grouping.BATCH:
        return -(-load // 1)
    return max(
        load + rates.last_wave + sin(2 * pi * load) / pi * exp(-load / rates.sharp_waves), 1.0
    )


def _mainloop(
    variant: Variant, rates: Rates, rows: float, a_rows: float, busy: float, moved: float, k: float
) -> float:
    """One stage, where `rows` of the tile are multiplied and `a_rows` loaded.

    `busy` is the share of SMs with work, and `moved` the epilogue's bytes for each stage.
    """
    resources, size = plan_smem(variant), ITEM_BYTES[variant.operands.a.dtype]
    assert resources
    line_bytes = size * variant.tile_k
    paired_along_k = (
        variant.grouping == "cu_seqlens_k" and variant.cluster_m > 1 and not variant.operands.a_idx
    )
    in_step = variant.cluster_n == 1 and (variant.grouping == "batch" or paired_along_k)
    fetch = rates.fetch_in_step if in_step else rates.fetch
    if variant.cluster_size == 1 and not in_step:
        fetch *= 1 + (k / rates.drift) ** 2
    # TMA takes nearly as long for a narrow strip of an N-major b as for a whole line.
    strips = 128 // gcd(128, size * variant.tile_n) if variant.operands.b.row_major else 1
    b_lines = variant.tile_n * (1 + rates.strip * (strips - 1))
    multiply = rows * (variant.tile_n + rates.narrow) * line_bytes / 2 * rates.multiply
    return _blend(
        rates.blend,
        multiply * (1 - rates.idle * (1 - busy)) + rates.promote * promotes(variant),
        rates.stage,
        (rates.latency + rates.contention * moved) / (resources.stages - 1),
        rates.gather * variant.tile_m * line_bytes / 128 if variant.operands.a_idx else 0.0,
        rates.receive * line_bytes * (a_rows + b_lines),
        fetch * busy * line_bytes * (a_rows / variant.cluster_n + b_lines / variant.cluster_m),
    )


def _buffers(variant: Variant) -> EpilogueBuffers:
    resources = plan_smem(variant)
    assert resources
    return resources.buffers


def _slices(problem: Problem, load: float, split_k: int) -> int:
    """How many stream-K cuts the last wave into. Of ragged groups, only a lone wave is foreseen."""
    last = load % 1 if problem.grouping is Grouping.BATCH else load
    return max(min(split_k, int(1.000001 / last)), 1) if last else 1


def _overhead(variant: Variant, slices: int, rows: float, rates: Rates) -> float:
    partials = 4 * slices * rows * variant.tile_n
    return rates.launch + (rates.split + rates.split_byte * partials if variant.stream_k else 0.0)


def _mixed_input_nanoseconds(
    problem: Problem, variant: Variant, split_k: int, rates: Rates
) -> float:
    """Each row of tiles converts all of b, and multiplies its spare rows too."""
    n, groups = problem.n, problem.groups
    load = _blocks(problem, variant.tile_m) * -(-n // variant.tile_n) * groups
    load /= problem.sm_count
    ctas = ctas_per_sm(variant)
    waves, slices = _waves(problem, load, rates), _slices(problem, load / ctas, split_k)
    if slices > 1:  # the last tiles of an SM come in slices
        waves = load // ctas * ctas + ceil(load % ctas * slices) / slices
    k = -(-problem.k // variant.tile_k) * variant.tile_k
    # The conversion and the tensor cores contend for the register file, so their times add.
    tile = k * variant.tile_n * (rates.convert + rates.mixed_row * variant.tile_m)
    tile += rates.mixed_stage * k / variant.tile_k
    if variant.operands.a_idx:
        tile += rates.mixed_gather * k * variant.tile_m
    tile += rates.mixed_tile + rates.mixed_store * variant.tile_m * variant.tile_n
    total = tile * (1 / slices + (waves - 1 / slices) * (rates.paired if ctas > 1 else 1))
    read = problem.layouts.b.rows * n * groups * _used(problem)
    total = _blend(rates.dram_blend, total, read * rates.dram)
    return total + _overhead(variant, slices, variant.tile_m, rates)


def nanoseconds(
    problem: Problem, variant: Variant, split_k: int, rates: Rates | None = None
) -> float:
    rates = rates or rates_for(problem)
    if is_mixed_input(variant):
        return _mixed_input_nanoseconds(problem, variant, split_k, rates)
    groups, ragged = problem.groups, problem.grouping is Grouping.VARLEN_M
    m = problem.m / groups if ragged else problem.m
    k = problem.k / groups if problem.grouping is Grouping.VARLEN_K else problem.k
    down = _blocks(problem, variant.tile_m * variant.cluster_m)
    across = -(-problem.n // (variant.tile_n * variant.cluster_n))
    tiles = (down * (down + 1) / 2 if problem.symmetric else down * across) * groups
    load = tiles / (problem.sm_count // variant.cluster_size)
    waves, slices = _waves(problem, load, rates), _slices(problem, load, split_k)
    saved = 1 - 1 / slices  # of the last wave's mainloop

    # Rows past the last block of 64 are not multiplied. A cluster waits for its fullest CTA.
    rows: float = min(variant.tile_m, BLOCK_ROWS * -(-m // BLOCK_ROWS))
    if variant.ragged_rows:
        rows = BLOCK_ROWS * _blocks(problem, BLOCK_ROWS * variant.cluster_m) / down
        rows += rates.skipped * (variant.tile_m - rows)
    a_rows = min(variant.tile_m, max(m, 1)) if variant.cluster_n == 1 else variant.tile_m
    stages = -(-k // variant.tile_k)
    buffers = _buffers(variant)
    subtiles = rows / BLOCK_ROWS * variant.tile_cols / buffers.cols
    moved = subtiles * (buffers.load_bytes + buffers.store_bytes) * buffers.row_split
    mainloop = stages * _mainloop(
        variant, rates, rows, a_rows, load / (waves - saved), moved / max(stages, 1), k
    )
    if ragged and variant.cluster_m > 1 and not variant.pingpong:
        mainloop *= (
            1 + rates.ragged_pairs + (rates.gather_in_pairs if variant.operands.a_idx else 0.0)
        )
    if not variant.pingpong:
        mainloop *= 1 + rates.cooperative
    subtile = rates.subtile + (rates.input if buffers.load_stages == 1 else 0.0)
    epilogue = rates.tile + moved * rates.store + subtiles * subtile  # by one warpgroup
    if variant.pingpong:  # two epilogues can run at once, behind a mainloop
        total = mainloop + (waves - 1) * max(mainloop, (mainloop + epilogue) / 2) + epilogue
    elif buffers.deferred:  # the arithmetic is left, and the last tile's stores
        exposed = moved * rates.activate if variant.operands.postact else 0.0
        total = waves * (mainloop + exposed) + epilogue / 2
    else:
        total = waves * (mainloop + epilogue / 2) + (waves - 1) * mainloop * rates.bursts
    total -= saved * mainloop

    read = k * groups * (m + problem.n * _used(problem))
    streaming = read * ITEM_BYTES[variant.operands.a.dtype] * rates.dram
    if problem.grouping is Grouping.MASKED and variant.cluster_m == 1:
        streaming *= 1 + rates.reread * min(down - 1, 1)
    if problem.grouping is Grouping.BATCH:  # the first results stay in L2
        streaming *= 1 + rates.crowd * (down > 1 and variant.cluster_m == 1)
        streaming *= 1 + rates.echo * min(a_rows / variant.tile_n, 1) ** 2
        written = tiles * variant.cluster_size * moved * min(m / (down * variant.cluster_rows), 1)
        streaming += max(written - rates.cached, 0) * rates.dram_write
    total = _blend(rates.dram_blend, total, streaming * (1 + rates.tail * ragged / waves))
    if variant.cluster_size > 1:
        total += rates.cluster
    return total + _overhead(variant, slices, min(a_rows, rows), rates)
