"""How a variant spends a Hopper SM's shared memory and registers. No DSL import."""

from functools import cache

from ..epilogue.buffers import Buffers
from ..panel import ALIGNMENT, operand_panels, scale_bytes
from ..shared_memory import SHARED_MEMORY, Resources
from ..variant import ITEM_BYTES, QUANTIZED_BLOCKS, SCALE_DEPTH, Variant

CONSUMERS = 2  # warpgroups
BLOCK_ROWS = 64  # of one WGMMA
MAX_STAGES = 16
MAX_INPUT_SLOTS = 4
_MAX_ACCUMULATORS = 208  # registers per thread


def consumer_rows(variant: Variant) -> int:
    return variant.tile_m if variant.pingpong else variant.tile_m // CONSUMERS


def mma_cols(variant: Variant) -> int:
    """The width of one WGMMA. FP8 halves it where a second accumulator would not fit."""
    blocks = consumer_rows(variant) // BLOCK_ROWS
    crowded = variant.b_scales and (blocks + 1) * variant.tile_n // 2 > _MAX_ACCUMULATORS
    return variant.tile_n // 2 if crowded else variant.tile_n


def _step_widths(variant: Variant) -> list[int]:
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


@cache
def allot(variant: Variant) -> Resources | None:
    """The best use of shared memory, or None if two stages do not fit."""
    stage_bytes = sum(panel.bytes for panel in operand_panels(variant)) + scale_bytes(variant)
    options, item_bytes = [], ITEM_BYTES[variant.a.dtype]
    for cols in _step_widths(variant):
        for inputs in range(1, MAX_INPUT_SLOTS + 1) if variant.c else [0]:
            for outputs in (1, 2, 3):
                buffers = Buffers(variant, BLOCK_ROWS, cols, inputs, outputs)
                free = SHARED_MEMORY - Resources(0, stage_bytes, buffers, CONSUMERS).bytes
                free -= free % ALIGNMENT
                stages = min(free // stage_bytes, MAX_STAGES)
                options.append(Resources(stages, stage_bytes, buffers, CONSUMERS))

    def merit(option: Resources) -> tuple[int, ...]:
        # Each need is met in turn, before anything gets more than it needs.
        buffers, depth = option.buffers, option.stages * variant.tile_k * item_bytes // 2
        return (
            min(option.stages, 3),
            min(buffers.input_slots, 2),
            min(depth, 320),
            min(buffers.input_slots, 3),
            min(buffers.output_slots, 2),
            buffers.cols,
            option.stages,
            buffers.input_slots,
            buffers.output_slots,
        )

    return max((option for option in options if option.stages >= 2), key=merit, default=None)


def flaw(variant: Variant) -> str | None:
    """Why no kernel can be built with this tile and cluster, or None."""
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
