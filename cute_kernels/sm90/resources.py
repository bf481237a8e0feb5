"""How a variant spends a Hopper SM's shared memory and registers. No DSL import."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from ..epilogue.buffers import TEAM_THREADS, Buffers
from ..panel import ALIGNMENT, operand_panels, scale_bytes
from ..shared_memory import SHARED_MEMORY, Resources
from ..variant import ITEM_BYTES, QUANTIZED_BLOCKS, SCALE_DEPTH, Variant

CONSUMERS = 2  # warpgroups
WARPS = 4  # per warpgroup
BLOCK_ROWS = 64  # of one WGMMA
MAX_STAGES = 16
MAX_INPUT_SLOTS = 4
_MAX_ACCUMULATORS = 208  # registers per thread
_MAX_WITH_BACKLOG = 200
_DRIVER_BYTES = 1024  # of shared memory, which each CTA takes beyond its own


def consumer_rows(variant: Variant) -> int:
    return variant.tile_m if variant.pingpong or variant.decoding else variant.tile_m // CONSUMERS


def mma_cols(variant: Variant) -> int:
    """The width of one WGMMA. FP8 halves it where a second accumulator would not fit."""
    blocks = consumer_rows(variant) // BLOCK_ROWS
    crowded = variant.b_scales and (blocks + 1) * variant.tile_n // 2 > _MAX_ACCUMULATORS
    return variant.tile_n // 2 if crowded else variant.tile_n


def _step_widths(variant: Variant) -> list[int]:
    if variant.decoding:
        return [32 if variant.gated_product else 64]
    if variant.symmetric:
        widths = [BLOCK_ROWS]
    elif variant.quantize_to:  # a step holds whole blocks, since they share a scale
        paired = variant.epilogue == "dact" and variant.gate_interleave is not None
        widths = [max(32, QUANTIZED_BLOCKS[variant.quantize_to] // (2 if paired else 1))]
    elif variant.activation.gated:
        widths = [32] if variant.gate_interleave == 32 else [32, 16]
    else:
        widths = [64, 32, 16]
    fitting = [width for width in widths if variant.tile_cols % width == 0]
    return [width for width in fitting if width >= 32] or fitting


def _with_backlog(buffers: Buffers) -> Buffers:
    """Holds as many steps as registers allow, where that hides an epilogue that only stores."""
    variant = buffers.variant
    plain = not (variant.c or variant.signals or variant.symmetric or variant.quantize_to)
    lean = not (variant.b_scales or variant.split_k)
    # Any narrower tile can hide its epilogue by ping-pong.
    if not (plain and lean and (variant.tile_m, variant.tile_n) == (128, 256)):
        return buffers
    step_bytes = buffers.output_bytes
    if buffers.second and variant.gate_interleave == 1:  # each of its values takes a register
        step_bytes += buffers.second.bytes
    spare = _MAX_WITH_BACKLOG - variant.tile_n // 2
    held = min(spare * 4 * buffers.threads // step_bytes, variant.tile_cols // buffers.cols)
    return replace(buffers, held=held)


def residents(variant: Variant) -> int:
    """CTAs per SM. Two warps per scheduler cannot keep it busy decoding, but four can."""
    small = variant.tile_m <= 32 and variant.tile_n == 128
    return 2 if variant.decoding and small else 1


def registers(variant: Variant) -> tuple[int, int]:
    """For each thread of the producer and of a consumer, out of the 168 or 80 of the launch."""
    if residents(variant) > 1:
        return 40, 96
    if variant.b_scales == "fixed":
        return 56, 224
    crowded = consumer_rows(variant) * variant.tile_n > 128 * 128
    return (24, 240) if crowded and not variant.copies else (40, 232)


def _layouts(variant: Variant) -> Iterator[tuple[Buffers, int]]:
    """Each way to give the epilogue its slots, and the number of teams."""
    inputs, outputs = range(1, MAX_INPUT_SLOTS + 1) if variant.c else range(1), range(1, 4)
    backward = variant.epilogue == "dact" and variant.pingpong
    if backward and variant.tile_n >= 192:  # more traffic at once would delay a and b
        inputs = outputs = range(1, 2)
    # Where the backward epilogue waits for memory, its warps do better if they need not keep step.
    spread = WARPS if backward and variant.tile_n <= 128 else 1
    rows, threads = min(BLOCK_ROWS, variant.tile_m) // spread, TEAM_THREADS // spread
    for shape in product(_step_widths(variant), inputs, outputs):
        buffers = Buffers(variant.finished, rows, *shape, threads, spread=spread)
        yield _with_backlog(buffers), CONSUMERS * spread


@cache
def allot(variant: Variant) -> Resources | None:
    """The best use of shared memory, or None if two stages do not fit."""
    scales = scale_bytes(variant)
    stage_bytes = sum(panel.bytes for panel in operand_panels(variant)) + scales
    budget = (SHARED_MEMORY + _DRIVER_BYTES) // residents(variant) - _DRIVER_BYTES
    options, item_bytes = [], ITEM_BYTES[variant.a.dtype]
    for buffers, teams in _layouts(variant):
        free = budget - Resources(0, stage_bytes, buffers, teams, scales).bytes
        stages = min((free - free % ALIGNMENT) // stage_bytes, MAX_STAGES)
        options.append(Resources(stages, stage_bytes, buffers, teams, scales))
    # Two whole outputs are the most that an epilogue writes. It then needs slots more than depth.
    writes_twice = variant.out and variant.postact and not (variant.activation.gated or variant.c)
    enough = 256 if writes_twice else 320

    def merit(option: Resources) -> tuple[int, ...]:
        # Each need is met in turn, before anything gets more than it needs.
        buffers, depth = option.buffers, option.stages * variant.tile_k * item_bytes // 2
        return (
            min(option.stages, 3),
            min(buffers.input_slots, 2),
            min(depth, enough),
            min(buffers.input_slots, 3),
            min(buffers.output_slots, 2),
            buffers.cols,
            option.stages,
            buffers.input_slots,
            buffers.output_slots,
        )

    return max((option for option in options if option.stages >= 2), key=merit, default=None)


def _decoding_flaw(variant: Variant) -> str | None:
    if variant.tile_m not in (16, 32, 64, 128) or variant.tile_n not in (128, 256):
        return "with an FP4 b, tile_m must be 16, 32, 64 or 128, and tile_n 128 or 256"
    if variant.tile_k not in (128, 256):
        return "with an FP4 b, tile_k must be 128 or 256"
    if variant.pingpong or variant.cluster_size > 1:
        return "with an FP4 b, there is neither ping-pong nor a cluster"
    return None if allot(variant) else "two stages do not fit in shared memory"


def flaw(variant: Variant) -> str | None:
    """Why no kernel can be built with this tile and cluster, or None."""
    if variant.decoding:
        return _decoding_flaw(variant)
    rows, shape = consumer_rows(variant), f"{variant.tile_m}×{variant.tile_n}"
    a, b = operand_panels(variant)
    if rows not in (BLOCK_ROWS, 2 * BLOCK_ROWS):
        return "tile_m must be 64 or 128 with pingpong, and 128 or 256 without"
    if variant.tile_n > 256 or not _step_widths(variant) or b.line_bytes < 32:
        return f"tile_n={variant.tile_n} is over 256 or does not divide into this epilogue's steps"
    promoted = mma_cols(variant) // 2 if variant.b_scales else 0
    if rows * variant.tile_n // 128 + promoted > _MAX_ACCUMULATORS:
        return f"a {shape} accumulator does not fit in registers"
    if a.item_bytes * variant.tile_k not in (128, 256, 512):
        return "tile_k must be 128, 256 or 512 bytes deep"
    if variant.b_scales and variant.tile_k != SCALE_DEPTH:
        return f"tile_k must be {SCALE_DEPTH} for FP8"
    if variant.cluster_m not in (1, 2) or variant.cluster_n not in (1, 2):
        return "each side of a cluster must be 1 or 2"
    if variant.a_idx and variant.cluster_n > 1:
        return "a gathered operand cannot be multicast, so cluster_n must be 1"
    if (
        variant.symmetric
        and variant.tile_m * variant.cluster_m != variant.tile_n * variant.cluster_n
    ):
        return "a symmetric product needs each cluster to cover a square"
    if allot(variant) is None:
        return f"two stages of {shape}×{variant.tile_k} do not fit in shared memory"
    return None
