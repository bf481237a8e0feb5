"""Plans the launches of a CuTe GEMM: the schedule table, the kernel and any reduction after it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import tvm_ffi

from ..config import GemmConfig
from ..cute_kernels.arguments import LEADING, Addresses, Extent, Params, ScaleStrides, Strides
from ..cute_kernels.cache import load_kernel
from ..cute_kernels.schedulers.maps import Grid
from ..cute_kernels.sm90.resources import ctas_per_sm
from ..cute_kernels.variant import Variant
from ..device import Device
from ..problem import Epilogue, Grouping, Matrix, Operands, Problem, Scales, Vector
from ..triton_kernels.launch import context
from . import Launch, resident_ctas
from .cute_problem import most_tiles, pitch, storage_of
from .cute_schedule import starts_early
from .schedule import plan_schedule
from .triton import plan_finish

_VECTORS = ("bias", "row_scale", "alpha", "beta", "amax", "a_idx", "signals")


def _extent(problem: Problem, name: str, groups: int) -> Extent:
    matrix, storage = getattr(problem, name), storage_of(problem, name)
    if storage is None:
        return Extent()
    group_pitch = matrix.group_stride * matrix.dtype.itemsize
    return Extent(matrix.rows, matrix.cols, groups, pitch(matrix, storage.row_major), group_pitch)


def _steps(vector: Vector | None) -> Strides:
    if vector is None:
        return Strides()
    return Strides(
        vector.group_stride * vector.dtype.itemsize, vector.stride * vector.dtype.itemsize
    )


def _scale_steps(scales: Scales | None, lines_are_rows: bool) -> ScaleStrides:
    if scales is None:
        return ScaleStrides()
    matrix, size = scales.matrix, scales.matrix.dtype.itemsize
    line, block = (matrix.row_stride, matrix.col_stride)[:: 1 if lines_are_rows else -1]
    shift = (scales.format.block_rows or 1).bit_length() - 1
    return ScaleStrides(matrix.group_stride * size, line * size, block * size, shift)


def _slices(problem: Problem, variant: Variant, wanted: int) -> tuple[int, int]:
    """The depth and the number of K slices. None of them is empty."""
    depth = -(-problem.k // (wanted * variant.tile_k)) * variant.tile_k
    return depth, -(-problem.k // depth)


def _geometry(problem: Problem, variant: Variant, config: GemmConfig, device: Device) -> Params:
    assert config.split_k and config.swizzle
    rows, cols = variant.tile_m * variant.cluster_m, variant.tile_n * variant.cluster_n
    slice_k, slices = _slices(problem, variant, config.split_k)
    grid = Grid.of(
        -(-problem.m // rows),
        -(-problem.n // cols),
        problem.groups * slices,
        config.raster == "m" or problem.symmetric,
        config.swizzle,
        problem.symmetric,
    )
    if problem.grouping is Grouping.VARLEN_M:
        grid = grid._replace(total=most_tiles(problem, rows, cols))
    resident = resident_ctas(problem, device, ctas_per_sm(variant)) // variant.cluster_size
    layouts: dict[str, Any] = {name: _steps(getattr(problem, name)) for name in _VECTORS}
    layouts |= {name: _extent(problem, name, problem.groups) for name in ("a", "b", "c", "postact")}
    return Params(
        m=problem.m,
        n=problem.n,
        k=problem.k,
        groups=problem.groups,
        slice_k=slice_k,
        clusters=min(resident, grid.total) if config.persistent else grid.total,
        dynamic=int(bool(config.dynamic)),
        dependent=int(starts_early(problem, variant)),
        signal_total=problem.sm_count,
        grid=grid,
        out=_extent(problem, "out", problem.groups * slices),
        a_scales=_scale_steps(problem.a_scales, lines_are_rows=True),
        b_scales=_scale_steps(problem.b_scales, lines_are_rows=False),
        out_scales=_scale_steps(problem.quantize_to, lines_are_rows=True),
        **layouts,
    )


def _plan_kernel(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Callable[..., None]:
    """A function of the operands and, if there is a drow_scale, the address of its shares."""
    geometry = tvm_ffi.convert(_geometry(problem, variant, config, device))
    tabled = problem.grouping is not Grouping.BATCH or problem.group_order or config.dynamic
    schedule = plan_schedule(problem, variant.tile_m * variant.cluster_m) if tabled else None
    alpha_on_device, beta_on_device = problem.alpha is not None, problem.beta is not None
    uses_beta, index = problem.c is not None, device.index
    # Where each tensor of this problem stands in the list of addresses, and in `Operands`.
    present = [
        (i, Operands._fields.index(name))
        for i, name in enumerate(Addresses._fields[LEADING:])
        if getattr(problem, "quantize_to" if name == "out_scales" else name, None)
    ]
    absent = [0] * len(Addresses._fields[LEADING:-2])
    no_others = tvm_ffi.convert([*absent, 0, 0])  # a plain product then converts no list

    kernels: list[Any] = [None, None]  # without and with alpha and beta
    on_device = alpha_on_device or beta_on_device

    def launch(operands: Any, drow_partials: int = 0) -> None:
        alpha = 1.0 if alpha_on_device else operands.alpha
        beta = 1.0 if beta_on_device or not uses_beta else operands.beta
        scaled = on_device or alpha != 1 or beta != 1
        if (function := kernels[scaled]) is None:
            function = kernels[scaled] = load_kernel(replace(variant, scaled=scaled), arch)
        if context.device != index:
            context.bind(index)
        others = no_others
        if present or schedule:
            table = schedule(operands) if schedule else None
            others = [*absent, drow_partials, 0 if table is None else table.data_ptr()]
            for i, field in present:
                others[i] = operands[field].data_ptr()
        a, b, out = operands[0].data_ptr(), operands[1].data_ptr(), operands[2]
        stream = torch._C._cuda_getCurrentRawStream(index)
        function(a, b, 0 if out is None else out.data_ptr(), others, alpha, beta, geometry, stream)

    return launch


def _plan_split(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    """Partial products in fp32. A Triton kernel sums them in order and applies the epilogue."""
    assert config.split_k
    m, n = problem.m, problem.n
    shape = (_slices(problem, variant, config.split_k)[1], problem.groups, m, n)
    plain = Problem(
        Epilogue.LINEAR,
        Grouping.BATCH,
        *(problem.groups, m, n, problem.k, problem.a, problem.b),
        out=Matrix(torch.float32, m, n, m * n, n, 1, aligned=True),
        activation=variant.activation,  # type: ignore[arg-type]
        sm_count=problem.sm_count,
        a_scales=problem.a_scales,
        b_scales=problem.b_scales,
    )
    multiply, finish = _plan_kernel(plain, variant, config, device, arch), plan_finish(problem)

    def launch(operands: Operands) -> None:
        partials = torch.empty(shape, dtype=torch.float32, device=operands.a.device)
        multiply(operands._replace(out=partials, alpha=1.0))
        finish(operands, partials)

    return launch


def plan(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    if variant.split_k:
        return _plan_split(problem, variant, config, device, arch)
    multiply = _plan_kernel(problem, variant, config, device, arch)
    if problem.epilogue is not Epilogue.DACT or problem.row_scale is None:
        return multiply
    column_tiles = -(-problem.n // variant.tile_n)
    # The kernel writes no share for a row outside every group.
    allocate = torch.zeros if variant.ragged_rows else torch.empty

    def launch(operands: Operands) -> None:
        total = operands.drow_scale
        assert total is not None
        shares = allocate((column_tiles, *total.shape), dtype=torch.float32, device=total.device)
        multiply(operands, shares.data_ptr())
        torch.sum(shares, 0, out=total)

    return launch
