"""Plans the launches of the Triton GEMM: the schedule table, the kernel and any reduction."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, cast

import torch
from triton import cdiv

from hybrid._backends import FixedLaunch, Launch, for_each_size, persistent_ctas
from hybrid._core.device import Device
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Problem
from hybrid.config import GemmConfig
from hybrid.triton_kernels.gemm.epilogue import EpilogueArgs
from hybrid.triton_kernels.gemm.kernel import gemm_kernel
from hybrid.triton_kernels.gemm.load import MainloopArgs
from hybrid.triton_kernels.gemm.tiles import Tiling
from hybrid.triton_kernels.gemm.variant import Variant
from hybrid.triton_kernels.interpreter import INTERPRETED
from hybrid.triton_kernels.launch import Launcher, multiple
from hybrid.triton_kernels.layout import Layout, matrix_layout

from .activations import ACTIVATIONS
from .descriptors import POINTERS, Transport, is_column_major, plan_descriptors
from .heuristic import (
    TileShape,
    candidate_tiles,
    choose_transport,
    fits_in_registers,
    resources,
    tile_k_reason,
)
from .layouts import aligned_matrices, kernel_layout
from .quantized_gemm import mainloop_layouts, plan_preparation, prepares_a, variant_fields
from .schedule import plan_schedule

_TILE_SIDES = (16, 32, 64, 128, 256)
_MAX_EXTENT = 2**31 - 2**16  # indices are int32, and a tile may overhang the end
_FINISH_TILE = TileShape(16, 64, 16)  # small, since split-K serves small results
_SUBTILE_REGISTERS = 32  # accumulator values per thread

# The kernel's arguments are named as the operands are. The epilogue's last is a temporary.
_EPILOGUE_OPERANDS = EpilogueArgs._fields[:-1]
_mainloop_operands = attrgetter(*MainloopArgs._fields)
_epilogue_operands = attrgetter(*_EPILOGUE_OPERANDS)

# Takes the operands, the schedule table and the split-K partials.
_Pass = Callable[[Operands, torch.Tensor | None, torch.Tensor | None], None]


def unavailable(device: Device) -> str | None:
    if device.kind == "cpu" and not INTERPRETED:
        return "it needs a GPU"
    return None


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    if max(problem.m, 2 * problem.n, problem.k) > _MAX_EXTENT:
        return f"M and K must be at most {_MAX_EXTENT}, and N at most half of that"
    if problem.quantize_to:
        return "it does not fuse quantize_to"
    for name in ("tile_m", "tile_n", "tile_k"):
        if getattr(wanted, name) not in (None, *_TILE_SIDES):
            return f"{name} is {getattr(wanted, name)}; expected one of {_TILE_SIDES}"
    if not fits_in_registers(wanted.tile_m, wanted.tile_n):
        return "a 256 x 256 accumulator does not fit in registers"
    if reason := tile_k_reason(problem, wanted):
        return reason
    if not candidate_tiles(problem, device, wanted):
        return f"that tile does not fit in {device.shared_memory} bytes of shared memory"
    return None


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    return for_each_size(problem, lambda sized: _plan(sized, device, config))


def _plan(problem: Problem, device: Device, config: GemmConfig) -> FixedLaunch:
    tile = TileShape(*cast(tuple[int, int, int], (config.tile_m, config.tile_n, config.tile_k)))
    splits = config.split_k or 1
    scheduled = problem.grouping is not Grouping.BATCH or problem.layouts.group_order is not None
    schedule = plan_schedule(problem, tile.m) if scheduled else None
    cta = resources(problem, device, tile)
    transport = choose_transport(problem, device, tile, splits)
    programs = persistent_ctas(problem, device, cta.ctas_per_sm) if config.persistent else None
    has_tf32 = device.capability >= (8, 0) if device.kind == "cuda" else device.capability == (9, 4)
    tf32 = problem.allow_tf32 and problem.layouts.a.dtype == torch.float32 and has_tf32

    flags = variant_fields(problem, device, tile.m) | {"tf32": tf32, "long_sum": problem.long_sum}
    variant = _variant(problem, tile, cta.warps, finishes=splits == 1, **flags)
    if transport.loads:
        variant = replace(
            variant,
            subtile_n=transport.store_n or variant.subtile_n,
            a_column_major=is_column_major(problem.layouts.a),
            b_column_major=is_column_major(problem.layouts.b),
            streams=bool(transport.store_n and config.persistent),
        )
    prepare = None
    if variant.mma and prepares_a(problem, variant.mma, tile.m):
        a, prepare = plan_preparation(problem, variant)
        problem = problem.with_layouts(a=a, a_scales=None)
        variant = replace(variant, a=None, prepared=True)
    passes = [_plan_pass(problem, variant, config, programs, cta.warps, cta.stages, transport)]
    if splits > 1:
        # The table counts rows in tiles of the first pass.
        small = _FINISH_TILE._replace(m=tile.m) if problem.grouping.ragged_rows else _FINISH_TILE
        finish = _variant(problem, small, multiplies=False)
        passes.append(_plan_pass(problem, finish, config, programs))
    partial_shape = (splits, _matrices(problem), problem.m, problem.n)

    def launch(operands: Operands) -> None:
        if prepare:
            operands = prepare(operands)
        table = schedule(operands) if schedule else None
        partials = operands.a.new_empty(partial_shape, dtype=torch.float32) if splits > 1 else None
        for run in passes:
            run(operands, table, partials)

    return launch


def plan_finish(problem: Problem) -> Callable[[Operands, torch.Tensor], None]:
    """Split-K's second launch, for a batch: sums partials in order and applies the epilogue.

    The partials are a fresh, contiguous fp32 (splits, groups, m, n) tensor of products, which
    include a quantized operand's scales but not alpha.
    """
    variant = _variant(problem, _FINISH_TILE, multiplies=False)
    passes: dict[int, _Pass] = {}

    def finish(operands: Operands, partials: torch.Tensor) -> None:
        splits = partials.shape[0]
        if splits not in passes:
            passes[splits] = _plan_pass(problem, variant, GemmConfig(split_k=splits))
        passes[splits](operands, None, partials)

    return finish


def _matrices(problem: Problem) -> int:
    """How many (m, n) matrices the result has."""
    return 1 if problem.grouping is Grouping.VARLEN_M else problem.groups


def _variant(problem: Problem, tile: TileShape, warps: int = 4, **flags: Any) -> Variant:
    gated, backward = problem.activation.gated, problem.epilogue is Epilogue.DACT
    subtile_n = _SUBTILE_REGISTERS * 32 * warps // tile.m // (2 if gated and backward else 1)
    return Variant(
        *tile,
        subtile_n=min(max(subtile_n, 32), tile.n),
        ragged_m=problem.grouping.ragged_rows,
        ragged_k=problem.grouping is Grouping.VARLEN_K,
        symmetric=problem.symmetric,
        backward=backward,
        gated=gated,
        interleave=problem.gate_interleave if gated else None,
        **flags,
    )


def _tiling(problem: Problem, variant: Variant, config: GemmConfig) -> Tiling:
    units = problem.n // 2 if variant.paired else problem.n
    tiles_m, tiles_n = cdiv(problem.m, variant.tile_m), cdiv(units, variant.tile_units)
    if problem.symmetric:  # the lower triangle of squares, folded into a rectangle
        side = cdiv(problem.m, variant.square)
        tiles_m = (side | 1) * (variant.square // variant.tile_m)
        tiles_n = cdiv(side, 2) * (variant.square // variant.tile_n)
    # Vectors run along M only in a column-major matrix, or in the mirror image of a result.
    matrices = (problem.layouts.a, problem.layouts.c, problem.layouts.out, problem.layouts.postact)
    along_m = problem.symmetric or any(x and x.col_stride != 1 for x in matrices)
    return Tiling(
        groups=problem.groups,
        m=multiple(problem.m, 8) if along_m and not variant.ragged_m else problem.m,
        k=problem.k,
        units=multiple(units, 8),
        tiles_m=tiles_m,
        tiles_n=tiles_n,
        along_n=int(config.raster != "m"),
        swizzle=config.swizzle or 1,
        splits=config.split_k or 1,
        sm_count=problem.sm_count,
    )


def _epilogue_layouts(problem: Problem, drow_partials: Layout | None) -> EpilogueArgs:
    return EpilogueArgs._make(
        [*map(partial(kernel_layout, problem), _EPILOGUE_OPERANDS), drow_partials]
    )


def _plan_pass(
    problem: Problem,
    variant: Variant,
    config: GemmConfig,
    programs: int | None = None,
    warps: int = 4,
    stages: int = 1,
    transport: Transport = POINTERS,
) -> _Pass:
    """One launch, which runs the mainloop, the epilogue or both, on at most `programs` CTAs."""
    m, n, matrices = problem.m, problem.n, _matrices(problem)
    multiplies, finishes = variant.multiplies, variant.finishes
    shared = problem.grouping is Grouping.VARLEN_M  # all groups write to one matrix
    tiling = _tiling(problem, variant, config)
    row_tiles = problem.groups * tiling.tiles_m
    if shared:
        row_tiles = min(row_tiles, tiling.tiles_m + problem.groups)
    work = row_tiles * tiling.tiles_n * (1 if finishes else tiling.splits)

    sums_rows = finishes and variant.backward and problem.layouts.row_scale is not None
    drow_partials = (
        Layout(tiling.tiles_n, m, 0 if shared else m, matrices * m, 1) if sums_rows else None
    )
    allocate = torch.zeros if variant.ragged_m else torch.empty
    split = not (multiplies and finishes)
    launch = Launcher(
        gemm_kernel,
        (min(work, programs or work),),
        mainloop_layouts(problem, variant) if multiplies else None,
        _epilogue_layouts(problem, drow_partials) if finishes else None,
        matrix_layout(m, n, 0 if shared else m * n, n, 1, itemsize=4) if split else None,
        multiple(matrices * m * n, 4 if n % 4 == 0 else 1) if split else None,
        tiling,
        variant,
        ACTIVATIONS[problem.activation.name] if finishes else None,
        aligned={"partials", *aligned_matrices(problem)},
        num_warps=warps,
        num_stages=stages,
        launch_pdl=not multiplies,
        # Without a budget, ptxas saves registers by adding each partial before it loads the next.
        maxnreg=None if multiplies else 255,
    )
    descriptors = plan_descriptors(problem, variant, transport)

    def run(o: Operands, table: torch.Tensor | None, partials: torch.Tensor | None) -> None:
        sums = None
        if sums_rows:
            sums = allocate(tiling.tiles_n, matrices * m, dtype=torch.float32, device=o.a.device)
        launch(
            MainloopArgs._make(_mainloop_operands(o)) if multiplies else None,
            EpilogueArgs._make((*_epilogue_operands(o), sums)) if finishes else None,
            table,
            partials,
            *descriptors(o),
        )
        if sums is not None and o.drow_scale is not None:
            torch.sum(sums, 0, out=o.drow_scale.view(-1))

    return run
