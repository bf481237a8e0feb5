"""Plans the launches of a CuTe GEMM: the schedule table, the kernel and any reduction after it."""

from collections.abc import Callable
from typing import Any

import torch

from ..config import GemmConfig
from ..cute_kernels import operands as kernel
from ..cute_kernels.cache import load_kernel
from ..cute_kernels.launch import convert
from ..cute_kernels.params import ONE_PER_TILE, Fixed, split_slices
from ..cute_kernels.sm90.resources import ctas_per_sm
from ..cute_kernels.variant import Variant
from ..device import Device
from ..problem import Epilogue, Grouping, Matrix, Operands, Problem, Scales, Vector
from ..triton_kernels.launch import context
from . import Launch, resident_ctas
from .cute_problem import scales_of
from .cute_schedule import starts_early
from .schedule import plan_schedule
from .triton import plan_finish

# The dimension along which each vector's own stride runs.
_VECTORS = {"bias": "col", "row_scale": "row", "a_idx": "row", "signals": "group"}
_VECTORS |= dict.fromkeys(("alpha", "beta", "amax"), "row")


def _strides(name: str, tensor: Matrix | Vector) -> kernel.Strides:
    size = tensor.dtype.itemsize
    strides = kernel.Strides(tensor.group_stride * size)
    if isinstance(tensor, Vector):
        return strides._replace(**{_VECTORS[name]: tensor.stride * size})
    return strides._replace(row=tensor.row_stride * size, col=tensor.col_stride * size)


def _scale_shift(scales: Scales | None) -> int:
    return (scales.format.block_rows or 1).bit_length() - 1 if scales else 0


def fixed_arguments(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device
) -> Fixed:
    tensors = {
        name: getattr(problem, name) for name in ("a", "b", "out", "c", "postact", *_VECTORS)
    }
    tensors |= {name: scales and scales.matrix for name, scales in scales_of(problem).items()}
    resident = resident_ctas(problem, device, ctas_per_sm(variant)) // variant.cluster_size
    return Fixed(
        n=problem.n,
        groups=problem.groups,
        strides=kernel.Operands(**{name: t and _strides(name, t) for name, t in tensors.items()}),
        along_m=config.raster == "m",
        swizzle=config.swizzle,
        splits=config.split_k,
        max_clusters=resident if config.persistent else ONE_PER_TILE,
        dynamic=bool(config.dynamic),
        dependent=starts_early(problem, variant),
        signal_total=problem.sm_count,
        a_scale_shift=_scale_shift(problem.a_scales),
        b_scale_shift=_scale_shift(problem.b_scales),
    )


def source_rows(problem: Problem) -> int:
    return problem.a.cols if problem.grouping is Grouping.VARLEN_K else problem.a.rows


def _plan_kernel(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Callable[..., None]:
    """A function of the operands and, if there is a drow_scale, the tensor of its shares."""
    fixed = convert(fixed_arguments(problem, variant, config, device))
    m, k, sources = problem.m, problem.k, source_rows(problem)
    tabled = problem.grouping is not Grouping.BATCH or problem.group_order or config.dynamic
    schedule = plan_schedule(problem, variant.cluster_rows) if tabled else None
    alpha_on_device, beta_on_device = problem.alpha is not None, problem.beta is not None
    uses_beta, index = problem.c is not None, device.index
    variants = (variant, variant.with_alpha_beta())
    fields = (*Operands._fields, "drow_partials", "table")
    positions = [[fields.index(name) for name in each.operands.present()] for each in variants]
    kernels: list[Any] = [None, None]
    on_device = alpha_on_device or beta_on_device

    def launch(operands: Any, drow_partials: torch.Tensor | None = None) -> None:
        alpha = 1.0 if alpha_on_device else operands.alpha
        beta = 1.0 if beta_on_device or not uses_beta else operands.beta
        scaled = on_device or alpha != 1 or beta != 1
        if (function := kernels[scaled]) is None:
            function = kernels[scaled] = load_kernel(variants[scaled], arch)
        if context.device != index:
            context.bind(index)
        if scaled:
            operands = operands._replace(
                alpha=operands.alpha if alpha_on_device else None,
                beta=operands.beta if beta_on_device else None,
            )
        tensors = (*operands, drow_partials, schedule(operands) if schedule else None)
        addresses = [0 if (t := tensors[i]) is None else t.data_ptr() for i in positions[scaled]]
        stream = torch._C._cuda_getCurrentRawStream(index)
        function(*addresses, alpha, beta, m, k, sources, fixed, stream)

    return launch


def _plan_split(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    """Partial products in fp32. A Triton kernel sums them in order and applies the epilogue."""
    assert config.split_k
    m, n = problem.m, problem.n
    shape = (split_slices(problem.k, config.split_k, variant.tile_k)[1], problem.groups, m, n)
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
        multiply(operands, shares)
        torch.sum(shares, 0, out=total)

    return launch
