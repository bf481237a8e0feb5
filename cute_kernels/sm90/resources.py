"""A variant's use of a Hopper SM's shared memory and registers. No DSL import."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from math import gcd

from ..epilogue.buffers import WARPGROUP_THREADS, EpilogueBuffers
from ..formats.fp8_blocks import SCALE_COLUMNS, SCALE_K, Fp8Blocks
from ..formats.fp8_rowwise import Fp8Rowwise
from ..formats.mixed_input import MixedInput
from ..memory.layout import ALIGNMENT, operand_layouts, scale_bytes
from ..memory.smem_plan import SHARED_MEMORY, SmemPlan
from ..variant import ITEM_BYTES, Variant

CONSUMERS = 2  # warpgroups
WARPS = 4  # per warpgroup
BLOCK_ROWS = 64  # of one WGMMA
MAX_STAGES = 16
MAX_LOAD_STAGES = 4
FLAG_BYTES = 128  # before each warp's partial sums
_MAX_ACCUMULATORS = 208  # registers per thread
_MAX_WITH_DEFERRED = 200
_DRIVER_BYTES = 1024  # of shared memory, which each CTA takes beyond its own


def is_mixed_input(variant: Variant) -> bool:
    return isinstance(variant.format, MixedInput)


def uses_warp_mma(variant: Variant) -> bool:
    """Whether the MMAs are each warp's own: see `warp_mma`."""
    return is_mixed_input(variant) and variant.tile_m == 16


def promotes(variant: Variant) -> bool:
    """Whether each K tile goes through a scratch accumulator: see `promotion`."""
    return isinstance(variant.format, Fp8Blocks | Fp8Rowwise)


def consumer_rows(variant: Variant) -> int:
    whole = variant.pingpong or is_mixed_input(variant)
    return variant.tile_m if whole else variant.tile_m // CONSUMERS


def sums_in_two_levels(variant: Variant) -> bool:
    """Whether a second accumulator sums chunks of K: see `two_level`."""
    return variant.long_sum and consumer_rows(variant) * variant.tile_n // 64 <= _MAX_ACCUMULATORS


def mma_cols(variant: Variant) -> int:
    """The width of one WGMMA. FP8 halves it where a second accumulator would not fit."""
    blocks = consumer_rows(variant) // BLOCK_ROWS
    tight = promotes(variant) and (blocks + 1) * variant.tile_n // 2 > _MAX_ACCUMULATORS
    return variant.tile_n // 2 if tight else variant.tile_n


def _subtile_widths(variant: Variant) -> list[int]:
    if is_mixed_input(variant):
        return [32 if variant.gated_product else 64]
    if variant.symmetric:
        widths = [BLOCK_ROWS]
    elif variant.quantize_to:  # a block's values share a scale, and so are computed together
        paired = variant.epilogue == "dact" and variant.gate_interleave is not None
        widths = [max(32, variant.quantize_to.block // (2 if paired else 1))]
        if variant.operands.out and not variant.operands.c and variant.tile_cols % widths[0] == 0:
            widths = [32]  # whole blocks of the preactivation would leave room for two stages
    elif variant.activation.gated:
        widths = [32] if variant.gate_interleave == 32 else [32, 16]
    else:
        widths = [64, 32, 16]
    fitting = [width for width in widths if variant.tile_cols % width == 0]
    return [width for width in fitting if width >= 32] or fitting


def _with_deferred_store(buffers: EpilogueBuffers) -> EpilogueBuffers:
    """Defers as many subtiles as registers allow, where the epilogue loads nothing."""
    variant = buffers.variant
    plain = not (
        variant.operands.c or variant.operands.signals or variant.symmetric or variant.quantize_to
    )
    # Any narrower tile can hide its epilogue by ping-pong.
    if not plain or promotes(variant) or (variant.tile_m, variant.tile_n) != (128, 256):
        return buffers
    subtile_bytes = buffers.store_bytes
    if buffers.second and variant.gate_interleave == 1:  # each of its values takes a register
        subtile_bytes += buffers.second.bytes
    spare = _MAX_WITH_DEFERRED - variant.tile_n // 2
    subtiles = min(spare * 4 * buffers.threads // subtile_bytes, variant.tile_cols // buffers.cols)
    return replace(buffers, deferred=subtiles)


def ctas_per_sm(variant: Variant) -> int:
    """Two warps per warp scheduler cannot keep it busy converting b, but four can."""
    small = variant.tile_m <= 32 and variant.tile_n == 128
    return 2 if is_mixed_input(variant) and small else 1


def registers(variant: Variant) -> tuple[int, int]:
    """setmaxnreg for the producer and the consumers. A thread is launched with 168, or 80."""
    if ctas_per_sm(variant) > 1:
        return 48, 96
    if promotes(variant) and variant.operands.a_idx:
        return 56, 224
    accumulators = 2 if sums_in_two_levels(variant) or promotes(variant) else 1
    tight = accumulators * consumer_rows(variant) * variant.tile_n > 128 * 128
    return (24, 240) if tight and not variant.uses_copy_warps else (40, 232)


def warps_per_tile(variant: Variant) -> int:
    return WARPS if variant.pingpong else CONSUMERS * WARPS


def partial_bytes(variant: Variant) -> int:
    """What one CTA stores in stream-K's workspace."""
    return 4 * variant.tile_m * variant.tile_n + warps_per_tile(variant) * FLAG_BYTES


def fixup_registers(variant: Variant) -> int:
    """How many a thread can spare beside its accumulators, to load partial sums."""
    accumulators = variant.tile_m * variant.tile_n // (32 * warps_per_tile(variant))
    return min(max(registers(variant)[1] - accumulators - 56, 16), 128) // 16 * 16


def _stages_whole_tiles(variant: Variant) -> bool:
    """Whether a consumer should leave all its rows in shared memory, and not wait for their stores.

    An FP8 consumer has no registers to defer them in. A gather needs the mainloop's stages more.
    """
    return promotes(variant) and not (
        variant.pingpong or variant.operands.c or variant.operands.a_idx
    )


def _epilogue_options(variant: Variant) -> Iterator[tuple[EpilogueBuffers, int]]:
    """Each choice of epilogue buffers, with the number of warp sets that each need a copy."""
    inputs, outputs = range(1, MAX_LOAD_STAGES + 1) if variant.operands.c else range(1), range(1, 4)
    if _stages_whole_tiles(variant):
        outputs = range(1, 9)
    backward = variant.epilogue == "dact" and variant.pingpong
    if backward and variant.tile_n >= 192:  # more traffic at once would delay a and b
        inputs = outputs = range(1, 2)
    # The backward epilogue waits for memory, so its warps do better unsynchronised.
    row_split = WARPS if backward and variant.tile_n <= 128 else 1
    rows, threads = gcd(BLOCK_ROWS, variant.tile_m) // row_split, WARPGROUP_THREADS // row_split
    # A mixed-input consumer's epilogue sees its half of the columns as a whole tile.
    seen = replace(variant, tile_n=variant.tile_n // (CONSUMERS if is_mixed_input(variant) else 1))
    for shape in product(_subtile_widths(variant), inputs, outputs):
        buffers = EpilogueBuffers(seen, rows, *shape, threads, row_split=row_split)
        yield _with_deferred_store(buffers), CONSUMERS * row_split


@cache
def plan_smem(variant: Variant) -> SmemPlan | None:
    """The best partition of shared memory, or None if two stages do not fit."""
    scales = scale_bytes(variant)
    stage_bytes = sum(layout.bytes for layout in operand_layouts(variant)) + scales
    budget = (SHARED_MEMORY + _DRIVER_BYTES) // ctas_per_sm(variant) - _DRIVER_BYTES
    options, item_bytes = [], ITEM_BYTES[variant.operands.a.dtype]
    for buffers, warp_sets in _epilogue_options(variant):
        free = budget - SmemPlan(0, stage_bytes, buffers, warp_sets, scales).bytes
        stages = min((free - free % ALIGNMENT) // stage_bytes, MAX_STAGES)
        options.append(SmemPlan(stages, stage_bytes, buffers, warp_sets, scales))
    # An epilogue that writes two full-size outputs needs store stages more than mainloop stages.
    operands = variant.operands
    two_outputs = operands.out and operands.postact and not (variant.activation.gated or operands.c)
    enough, whole = 256 if two_outputs else 320, _stages_whole_tiles(variant)

    def priority(option: SmemPlan) -> tuple[int, ...]:
        # Give every buffer the stages that it needs most, then spend the rest on the mainloop.
        buffers, k_in_flight = option.buffers, option.stages * variant.tile_k * item_bytes // 2
        return (
            min(option.stages, 3),
            min(buffers.store_stages * buffers.cols, variant.tile_cols * whole),
            min(buffers.load_stages, 2),
            min(k_in_flight, enough),
            min(buffers.load_stages, 3),
            min(buffers.store_stages, 2),
            buffers.cols,
            option.stages,
            buffers.load_stages,
            min(buffers.store_stages, 3),
        )

    return max((option for option in options if option.stages >= 2), key=priority, default=None)


def _mixed_input_reason(variant: Variant) -> str | None:
    if variant.tile_m not in range(16, 257, 16):
        return "with mixed input, tile_m must be a multiple of 16, up to 256"
    if variant.tile_m.bit_count() > 1 and variant.grouping != "batch":
        return "with groups, tile_m must be a power of two"
    if variant.tile_n != 128 and (variant.tile_n != 256 or variant.tile_m > 128):
        return "with mixed input, tile_n must be 128, or 256 if tile_m is at most 128"
    if variant.tile_k not in (64, 128, 256):
        return "with mixed input, tile_k must be 64, 128 or 256"
    if variant.pingpong or variant.cluster_size > 1:
        return "with mixed input, there is neither ping-pong nor a cluster"
    smem = plan_smem(variant)
    if smem is None or smem.stages * variant.tile_k < variant.format.head_start:
        return "too few stages fit in shared memory"
    return None


def unsupported_reason(variant: Variant) -> str | None:
    """Why no kernel can be built with this tile and cluster, or None."""
    if is_mixed_input(variant):
        return _mixed_input_reason(variant)
    rows, shape = consumer_rows(variant), f"{variant.tile_m}×{variant.tile_n}"
    a, b = operand_layouts(variant)
    if rows not in (BLOCK_ROWS, 2 * BLOCK_ROWS):
        return "tile_m must be 64 or 128 with pingpong, and 128 or 256 without"
    if variant.tile_n > 256 or not _subtile_widths(variant) or b.line_bytes < 32:
        return f"tile_n={variant.tile_n} is over 256, or is no whole number of subtiles"
    promoted = mma_cols(variant) // 2 if promotes(variant) else 0
    if rows * variant.tile_n // 128 + promoted > _MAX_ACCUMULATORS:
        return f"a {shape} accumulator does not fit in registers"
    if a.item_bytes * variant.tile_k not in (128, 256, 512):
        return "tile_k must span 128, 256 or 512 bytes"
    if promotes(variant) and variant.tile_k != SCALE_K:
        return f"tile_k must be {SCALE_K} for FP8"
    if variant.format == Fp8Blocks("column") and mma_cols(variant) % SCALE_COLUMNS:
        return f"with a scale for each column, an MMA must be a multiple of {SCALE_COLUMNS} wide"
    if variant.cluster_m not in (1, 2) or variant.cluster_n not in (1, 2):
        return "each side of a cluster must be 1 or 2"
    if variant.operands.a_idx and variant.cluster_n > 1:
        return "a gathered operand cannot be multicast, so cluster_n must be 1"
    if variant.symmetric and variant.cluster_rows != variant.tile_n * variant.cluster_n:
        return "a symmetric product needs each cluster to cover a square"
    if plan_smem(variant) is None:
        return f"two stages of {shape}×{variant.tile_k} do not fit in shared memory"
    return None
