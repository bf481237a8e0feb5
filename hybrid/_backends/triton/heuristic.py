"""The Triton GEMM's heuristic: list the tiles that fit, and take the one that costs least."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, cast

from triton import cdiv

from hybrid._core.device import Device
from hybrid._core.formats import FP32, Format
from hybrid._core.problem import Epilogue, Grouping, Matrix, Problem
from hybrid.config import GemmConfig
from hybrid.triton_kernels.launch import Multiple
from hybrid.triton_kernels.layout import Layout

from .descriptors import POINTERS, Transport, can_load, can_store
from .layouts import layout_of
from .quantized_gemm import PROMOTION_K, converts_a, mma_of, prepares_a

# (tile_m, tile_n, tile_k) for 16-bit operands that load 16 bytes at a time.
_TILES = (
    (128, 256, 64),
    (128, 128, 64),
    (64, 128, 64),
    (64, 64, 64),
    (32, 128, 128),
    (16, 128, 128),
)
# Loads of single elements, and fp32 operands, pass through registers and need room there.
_LEAN_TILES = ((128, 128, 32), (64, 64, 32), (16, 64, 64))
# Quantized b is converted in registers, once for each row of tiles. tile_k is long, so that a row
# of b still fills a line of the cache.
_FP4_TILES = ((128, 128, 128), (64, 128, 128), (32, 128, 256), (16, 128, 256))
_FP8_TILES = ((128, 128, 128), (64, 128, 128), (32, 128, 128), (16, 128, 128))
_LEAN_MIXED_INPUT_TILES = ((64, 64, 64), (16, 64, 64))
_BLOCK_SCALED_TILES = ((128, 128, 128),)
_SPLITS = (1, 2, 4, 8, 16, 32)
_INVARIANT_ROWS = 64  # of a tile: a compromise between few rows and many
_MIN_SLICE = 512  # of K
_BAND = 2048  # rows or columns in one band of the raster
_RESERVED_BYTES = 4 << 10  # of shared memory, for indices and barriers
_CTA_BYTES = 1 << 10  # of shared memory, for barriers and for the driver's share of a second CTA
_STORE_LINE = 128  # bytes of each row in one TMA store
_INTERPRETER_SHARED_MEMORY = 96 << 10

# Costs, in the time that an SM takes for one multiply-add.
_LOAD_COST = 80  # of one operand element
_PARTIAL_COST = 1000  # of writing and reading one element of a split-K partial
_LAUNCH_COST = 20e6


class TileShape(NamedTuple):
    m: int
    n: int
    k: int


class Resources(NamedTuple):
    """How a CTA runs a tile."""

    warps: int
    stages: int  # 0 if the tile does not fit in shared memory
    ctas_per_sm: int  # CTAs per SM


def _vectorised(matrix: Matrix, ragged_rows: bool, ragged_cols: bool) -> bool:
    """Whether the matrix is accessed 16 bytes at a time, which a ragged edge rules out."""
    layout = cast(Layout, layout_of(matrix))
    along_rows = isinstance(layout.rows, Multiple) and not ragged_rows
    along_cols = isinstance(layout.cols, Multiple) and not ragged_cols
    return matrix.aligned and (along_rows or along_cols)


def _is_lean(problem: Problem) -> bool:
    """A column-major a is vectorised only at some M, which batch invariance must not see."""
    a, ragged_k = problem.layouts.a, problem.grouping is Grouping.VARLEN_K
    return not (
        a.dtype.itemsize <= 2
        and (problem.batch_invariant or _vectorised(a, problem.grouping.ragged_rows, ragged_k))
        and _vectorised(problem.layouts.b, ragged_k, False)
    )


def _has_wide_stores(problem: Problem) -> bool:
    matrices = (problem.layouts.out, problem.layouts.postact, problem.layouts.c)
    return all(_vectorised(x, problem.grouping.ragged_rows, False) for x in matrices if x)


def _needs_registers(problem: Problem) -> bool:
    """Whether a tile's worth goes to the preactivation, or to a second accumulator."""
    return problem.epilogue is Epilogue.DACT or problem.long_sum


def _has_4_bits(problem: Problem) -> bool:
    return bool(problem.b_format and problem.b_format.element.per_byte == 2)


def _bytes_per_value(matrix: Matrix, format: Format | None) -> float:
    if format is None:
        return matrix.dtype.itemsize
    return 1 / format.element.per_byte + format.scale.raw.itemsize / (format.block_k or 128)


def _quantized_resources(
    problem: Problem, device: Device, tile: TileShape, budget: int
) -> Resources:
    mma = mma_of(problem, device)
    a_bytes = (
        2
        if prepares_a(problem, mma, tile.m)
        else _bytes_per_value(problem.layouts.a, problem.a_format)
    )
    stage = tile.k * (
        tile.m * a_bytes + tile.n * _bytes_per_value(problem.layouts.b, problem.b_format)
    )
    # Converted tiles that go back to shared memory. On tensor cores b's usually stays in registers.
    rows = tile.m if converts_a(problem, mma, tile.m) else 0
    if mma != "scaled" and _has_4_bits(problem) and not _has_asynchronous_mma(device):
        rows += tile.n
    if mma == "fp32" or device.kind == "hip":
        rows = tile.m + tile.n
    converted = rows * tile.k * (4 if mma == "fp32" else 2)
    # If both operands pass through registers, so does one stage.
    in_registers = bool(rows) or not _has_asynchronous_mma(device)

    def stages_within(budget: int) -> int:
        buffers = max(int((budget - converted) // stage), 0)
        return buffers and min(buffers + in_registers, 2 if device.kind == "hip" else 4)

    if tile.m * tile.n <= 64 * 128 and stages_within(budget // 2) >= 3:
        return Resources(4, stages_within(budget // 2), 2)
    # Four warps also hold a 128 × 128 tile, if they need no second accumulator and no `preact`.
    # Two such CTAs fit with three stages, since b's third is in registers.
    lean = _has_4_bits(problem) and problem.epilogue is not Epilogue.DACT and not rows
    pair_bytes = 2 * (2 * stage + tile.k * tile.m * a_bytes)
    if lean and tile.m * tile.n == 128 * 128 and pair_bytes < device.shared_memory:
        return Resources(4, 3, 2)
    return Resources(8 if tile.m * tile.n > 64 * 128 else 4, stages_within(budget), 1)


def _stage_bytes(problem: Problem, tile: TileShape) -> int:
    return (tile.m + tile.n) * tile.k * problem.layouts.a.dtype.itemsize


def _has_asynchronous_mma(device: Device) -> bool:
    """The interpreter counts as having it, and so runs the tiles that Hopper does."""
    return device.kind == "cpu" or (device.kind == "cuda" and device.capability[0] in (9, 10, 11))


def _stages_in_registers(device: Device, tile: TileShape) -> int:
    """Asynchronous MMAs read shared memory themselves; otherwise one stage is in registers."""
    return 0 if _has_asynchronous_mma(device) and tile.m >= 64 else 1


def resources(problem: Problem, device: Device, tile: TileShape) -> Resources:
    shared_memory = (device.shared_memory or _INTERPRETER_SHARED_MEMORY) - _RESERVED_BYTES
    if problem.b_format:
        return _quantized_resources(problem, device, tile, shared_memory)
    stage_bytes, in_registers = _stage_bytes(problem, tile), _stages_in_registers(device, tile)

    def stages_within(budget: int) -> int:
        buffers = budget // stage_bytes
        return buffers and min(buffers + in_registers, 2 if device.kind == "hip" else 4)

    # Two CTAs of four warps hide each other's epilogues, if their registers and buffers fit.
    crowded = _is_lean(problem) or not _has_wide_stores(problem) or _needs_registers(problem)
    area = tile.m * tile.n
    if area <= (64 if crowded else 128) * 128 and stages_within(shared_memory // 2) >= 3:
        warps, stages, ctas_per_sm = 4, stages_within(shared_memory // 2), 2
    else:
        warps, stages, ctas_per_sm = 8 if area >= 128 * 128 else 4, stages_within(shared_memory), 1
    if problem.grouping is Grouping.VARLEN_K and problem.layouts.a_idx and stages > 2:
        stages = 2 * stages - 1  # Triton spends half of them on loading the indices
    return Resources(warps, stages, ctas_per_sm)


def choose_transport(problem: Problem, device: Device, tile: TileShape, splits: int) -> Transport:
    """Small tiles serve problems that are bound by the host, where descriptors take time."""
    _, stages, ctas_per_sm = resources(problem, device, tile)
    if (
        tile.m * tile.n < 128 * 128
        or stages < 3
        or problem.long_sum
        or not can_load(problem, device)
    ):
        return POINTERS
    # Warps share a short tile's rows, and would need more shared memory to split it into subtiles.
    if splits > 1 or tile.m < 128 or not (problem.layouts.out and can_store(problem, device)):
        return Transport(loads=True)
    # The result leaves through a buffer of its own, while the stages fill for the next tile.
    buffers = stages - _stages_in_registers(device, tile)
    used = buffers * _stage_bytes(problem, tile) + tile.m * _STORE_LINE + _CTA_BYTES
    fits = ctas_per_sm * used <= device.shared_memory
    return Transport(
        loads=True, store_n=_STORE_LINE // problem.layouts.out.dtype.itemsize if fits else 0
    )


def _expected_row_tiles(problem: Problem, tile_m: int) -> float:
    """Of all groups together. Ragged lengths are on the device, so this is a guess."""
    rows = problem.likely.m
    if problem.grouping is Grouping.VARLEN_M:
        used = min(problem.groups, rows)
        return max(used, rows / tile_m + (used - 1) / 2)
    if problem.grouping is Grouping.MASKED and problem.expected_m is None:
        rows = cdiv(rows, 2)
    tiles = cdiv(rows, tile_m)
    return problem.groups * ((tiles + 1) / 2 if problem.symmetric else tiles)


def _k_per_group(problem: Problem) -> int:
    return (
        problem.k // max(problem.groups, 1) if problem.grouping is Grouping.VARLEN_K else problem.k
    )


def _cost(problem: Problem, device: Device, tile: TileShape, splits: int) -> float:
    tiles = _expected_row_tiles(problem, tile.m) * cdiv(problem.n, tile.n)
    waves = -(-tiles * splits // problem.sm_count)
    paired = resources(problem, device, tile).ctas_per_sm > 1
    if problem.b_format and paired and waves % 2:
        waves += 0.6  # a CTA that is alone on its SM has nothing to overlap its conversion with
    # Filling the pipeline and the epilogue cost as much as this much of K.
    overhead = 96 if paired else 176
    step = tile.m * tile.n + _LOAD_COST * (tile.m + tile.n)
    cost = waves * (_k_per_group(problem) / splits + overhead) * step
    if splits > 1:
        cost += _LAUNCH_COST + _PARTIAL_COST * tiles * splits * tile.m * tile.n / problem.sm_count
    return cost


def _quantized_tiles(problem: Problem, device: Device) -> tuple[tuple[int, int, int], ...]:
    if mma_of(problem, device) == "scaled":
        return _BLOCK_SCALED_TILES
    if _is_lean(problem) or device.kind == "hip":
        return _LEAN_MIXED_INPUT_TILES
    # With mma.sync, a converted 4-bit tile passes through shared memory, and must be shorter.
    return _FP4_TILES if _has_4_bits(problem) and _has_asynchronous_mma(device) else _FP8_TILES


def tile_k_reason(problem: Problem, wanted: GemmConfig) -> str | None:
    """Why a quantized problem cannot take the tile_k that the caller wants, or None."""
    if problem.b_format is None or wanted.tile_k is None:
        return None
    most = PROMOTION_K if problem.b_format.scale is FP32 else 256
    if not 64 <= wanted.tile_k <= most:
        return f"tile_k is {wanted.tile_k}; expected 64 to {most} for these scales"
    return None


def fits_in_registers(tile_m: int | None, tile_n: int | None) -> bool:
    return (tile_m, tile_n) != (256, 256)


def candidate_tiles(problem: Problem, device: Device, wanted: GemmConfig) -> list[TileShape]:
    """The heuristic's tiles, with the sides that the caller fixed, that fit in shared memory."""
    tiles: tuple[tuple[int, int, int], ...] = _LEAN_TILES if _is_lean(problem) else _TILES
    if problem.b_format:
        tiles = _quantized_tiles(problem, device)
    roomy = device.shared_memory >= 160 << 10 and _has_wide_stores(problem)
    if not roomy or _needs_registers(problem):
        tiles = tuple(tile for tile in tiles if tile[1] <= 128)
    fixed = (
        TileShape(wanted.tile_m or m, wanted.tile_n or n, wanted.tile_k or k) for m, n, k in tiles
    )
    in_registers = (tile for tile in fixed if fits_in_registers(tile.m, tile.n))
    return [tile for tile in in_registers if resources(problem, device, tile).stages]


def _ranked(problem: Problem, device: Device, wanted: GemmConfig) -> list[tuple[TileShape, int]]:
    if problem.batch_invariant:  # a tile decides the MMA and its order of K, so one serves every M
        tiles = candidate_tiles(problem, device, wanted)
        return [(min(tiles, key=lambda tile: abs(tile.m - _INVARIANT_ROWS)), 1)]
    most = 1 if problem.grouping.ragged_rows else max(_k_per_group(problem) // _MIN_SLICE, 1)
    splits = [wanted.split_k] if wanted.split_k else [s for s in _SPLITS if s <= most]
    return sorted(
        ((tile, s) for s in splits for tile in candidate_tiles(problem, device, wanted)),
        key=lambda choice: _cost(problem, device, *choice),
    )


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> Iterator[GemmConfig]:
    return (_completed(problem, device, wanted, *each) for each in _ranked(problem, device, wanted))


def _completed(
    problem: Problem, device: Device, wanted: GemmConfig, tile: TileShape, split_k: int
) -> GemmConfig:
    """Clusters, ping-pong and dynamic scheduling are hints that go unused."""
    ragged = problem.grouping.ragged_rows
    raster = wanted.raster or ("n" if ragged or problem.n <= problem.m else "m")
    # With one CTA per tile, ragged rows need a CTA for every tile that might exist, and no TMA
    # store overlaps the next tile's loads.
    loops = ragged or bool(choose_transport(problem, device, tile, split_k).store_n)
    persistent = loops if wanted.persistent is None else wanted.persistent
    return dataclasses.replace(
        wanted,
        tile_m=tile.m,
        tile_n=tile.n,
        tile_k=tile.k,
        cluster_m=1,
        cluster_n=1,
        pingpong=False,
        persistent=persistent,
        dynamic=False,
        raster=raster,
        swizzle=wanted.swizzle or max(_BAND // (tile.m if raster == "n" else tile.n), 1),
        split_k=split_k,
    )
