"""A variant's use of a Blackwell SM's shared and tensor memory. No DSL import."""

from dataclasses import dataclass
from functools import cache

from ..epilogue.buffers import EpilogueBuffers
from ..formats.block_scaled import BlockScaled
from ..formats.fp8_blocks import Fp8Blocks
from ..memory.layout import operand_layouts, scale_bytes
from ..memory.smem_plan import SHARED_MEMORY, SmemPlan
from ..variant import FP4_PAIR, ITEM_BYTES, Variant

TENSOR_COLUMNS = 512  # of 128 lanes by 32 bits
CTA_ROWS = 128  # one per lane of tensor memory
WARP_ROWS = 32  # the lanes that one warp can reach
EPILOGUE_WARPS = CTA_ROWS // WARP_ROWS
STAGE_K_BYTES = 128
MMA_K_BYTES = 32
MAX_STAGES = 12
MAX_ACCUMULATORS = 4
_PROMOTED_COLUMNS = 128  # that a thread has registers for

# An atom is four scales for each of 128 rows. A strip is all the atoms of those rows.
ATOM_ROWS, ATOM_BYTES, ATOM_COLUMNS = 128, 512, 4


def promotes(variant: Variant) -> bool:
    """Whether the epilogue warps scale each K tile's product, and sum those in registers."""
    return isinstance(variant.format, Fp8Blocks)


def needs_fence(variant: Variant) -> bool:
    """Whether anything but TMA writes the operands in shared memory."""
    return bool(variant.operands.a_idx or variant.k_major_groups)


def scale_atoms(variant: Variant) -> int:
    """How many atoms deep a stage is. That is also how many scales deep one MMA is."""
    if not isinstance(variant.format, BlockScaled):
        return 0
    return MMA_K_BYTES * (2 if variant.operands.a.dtype == FP4_PAIR else 1) // variant.format.block


def stage_atoms(variant: Variant) -> int:
    """The atoms of a's one strip and of b's. Both CTAs of a pair hold all of b's."""
    return scale_atoms(variant) * (1 + variant.tile_n // ATOM_ROWS)


@dataclass(frozen=True)
class TensorMemory:
    """The accumulators, side by side, and the scales of one stage."""

    accumulator: int  # in columns, like the rest
    scales: int
    buffers: int  # how many accumulators

    @staticmethod
    def of(variant: Variant) -> "TensorMemory":
        buffers = MAX_ACCUMULATORS if promotes(variant) else 2
        return TensorMemory(variant.tile_n, stage_atoms(variant) * ATOM_COLUMNS, buffers)

    @property
    def overlapped(self) -> bool:
        """Whether scales have no room of their own, and borrow the other accumulator's start."""
        return self.buffers * self.accumulator + self.scales > TENSOR_COLUMNS

    @property
    def allocated(self) -> int:
        used = self.buffers * self.accumulator + (0 if self.overlapped else self.scales)
        return 1 << (used - 1).bit_length()


def _subtile_widths(variant: Variant) -> list[int]:
    """A thread holds a whole row of a subtile, so only the lightest epilogue can take 64."""
    light = variant.epilogue == "linear" and not (variant.operands.c or variant.symmetric)
    return [64, 32] if light else [32]


@cache
def plan_smem(variant: Variant) -> SmemPlan | None:
    """The best partition of shared memory, or None if two stages do not fit."""
    operands = sum(layout.bytes for layout in operand_layouts(variant))
    stage = operands + stage_atoms(variant) * ATOM_BYTES + scale_bytes(variant)
    ahead = 2 * scale_bytes(variant)  # see `UmmaPipeline.scale_stages`
    options = (
        SmemPlan(stages, stage, buffers, EPILOGUE_WARPS, ahead)
        for cols in _subtile_widths(variant)
        for inputs in ((1, 2, 3) if variant.operands.c else (0,))
        for outputs in (1, 2)
        for buffers in [EpilogueBuffers(variant, WARP_ROWS, cols, inputs, outputs, threads=32)]
        for stages in range(2, MAX_STAGES + 1)
    )

    def priority(option: SmemPlan) -> tuple[int, ...]:
        stages, buffers = option.stages, option.buffers
        inputs, outputs = buffers.load_stages, buffers.store_stages
        return min(stages, 3), min(inputs, 2), min(stages, 4), outputs, stages, inputs, buffers.cols

    return max((o for o in options if o.bytes <= SHARED_MEMORY), key=priority, default=None)


def _tile_reason(variant: Variant) -> str | None:
    if variant.pingpong:
        return "pingpong is for Hopper: here two accumulators always take turns"
    if variant.tile_m != CTA_ROWS:
        return "tile_m must be 128, or 256 for a two-CTA MMA"
    if variant.tile_n not in (64, 128, 192, 256):
        return "tile_n must be 64, 128, 192 or 256"
    if variant.tile_k * ITEM_BYTES[variant.operands.a.dtype] != STAGE_K_BYTES:
        return f"tile_k must be {STAGE_K_BYTES} bytes deep"
    if promotes(variant) and variant.tile_n > _PROMOTED_COLUMNS:
        return "tile_n must be 64 or 128 with fp32 block scales"
    scaled = isinstance(variant.format, BlockScaled)
    if scaled and variant.tile_n % ATOM_ROWS:
        return "tile_n must be 128 or 256 with block scales"
    if scaled and variant.gate_halves and variant.tile_cols % ATOM_ROWS:
        return "tile_n must be 256 with block scales where gate and up are halves"
    return None


def _cluster_reason(variant: Variant) -> str | None:
    sides = (variant.cluster_m, variant.cluster_n)
    if any(side not in (1, 2, 4, 8) for side in sides) or variant.cluster_size > 16:
        return "the sides of a cluster must be 1, 2, 4 or 8, with at most 16 CTAs in all"
    if isinstance(variant.format, BlockScaled) and max(sides) > 4:
        return "scales are multicast to at most 4 CTAs, so no side of a cluster may be longer"
    if variant.cluster_m % variant.mma_ctas:
        return "a 256-row MMA takes two CTAs, so cluster_m must be even"
    if variant.operands.a_idx and variant.cluster_n > 1:
        return "cluster_n must be 1 with a_idx, since a gather cannot be multicast"
    if variant.symmetric and CTA_ROWS * sides[0] != variant.tile_n * sides[1]:
        return "a symmetric product needs each cluster to cover a square"
    return None


def unsupported_reason(variant: Variant) -> str | None:
    """Why no kernel can be built with this tile and cluster, or None."""
    reason = _tile_reason(variant) or _cluster_reason(variant)
    return reason or (None if plan_smem(variant) else "two stages do not fit in shared memory")
