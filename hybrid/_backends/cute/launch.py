"""Plans the launches of a CuTe GEMM: the schedule table, the kernel and any reduction after it."""

from functools import partial
from operator import attrgetter
from typing import Any

import torch

from hybrid._backends import Launch, for_each_size, persistent_ctas
from hybrid._backends.triton.gemm import plan_finish
from hybrid._backends.triton.schedule import plan_schedule
from hybrid._core.device import Device, dry_run
from hybrid._core.formats import Format
from hybrid._core.memory import empty_vector
from hybrid._core.operands import OPERANDS, Operands
from hybrid._core.problem import Grouping, Matrix, Problem, Sizes
from hybrid._core.torch_internals import current_stream
from hybrid.config import GemmConfig
from hybrid.cute_kernels import operands as kernel
from hybrid.cute_kernels.cache import load_kernel, resident_clusters
from hybrid.cute_kernels.launch import convert
from hybrid.cute_kernels.params import ONE_PER_TILE, Fixed, split_slices
from hybrid.cute_kernels.sm90.resources import ctas_per_sm, partial_bytes
from hybrid.cute_kernels.variant import Variant
from hybrid.triton_kernels.launch import context

from .schedule import starts_early
from .variant import HOST_NAMES, partial_products


def _strides(name: str, layout: Matrix) -> kernel.Strides:
    """In bytes. The kernel takes a vector that has an entry for each row of a as a column."""
    layout = layout.transposed if OPERANDS[name].axes in ("m", "i") else layout
    steps = (layout.group_stride, layout.row_stride, layout.col_stride)
    return kernel.Strides(*(step * layout.dtype.itemsize for step in steps))


def _scale_shift(format: Format | None) -> int:
    return (format.block_rows or 1).bit_length() - 1 if format else 0


def fixed_arguments(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device
) -> Fixed:
    layouts = {name: getattr(problem.layouts, name) for name in HOST_NAMES}
    clusters = persistent_ctas(problem, device, ctas_per_sm(variant)) // variant.cluster_size
    if variant.cluster_size > 2:  # larger ones leave SMs over, since none may span two GPCs
        with torch.cuda.device(device.index):
            context.bind(device.index)
            clusters = min(clusters, resident_clusters(device.index, variant.cluster_size))
    return Fixed(
        n=problem.n,
        groups=problem.groups,
        strides=kernel.Operands(*(x and _strides(name, x) for name, x in layouts.items())),
        along_m=config.raster == "m",
        swizzle=config.swizzle,
        splits=config.split_k,
        max_clusters=clusters if config.persistent else ONE_PER_TILE,
        dynamic=bool(config.dynamic),
        dependent=starts_early(problem, variant),
        signal_total=problem.sm_count,
        a_scale_shift=_scale_shift(problem.a_format),
        b_scale_shift=_scale_shift(problem.b_format),
        wave=clusters,
    )


def _address(operand: Any) -> int:
    return 0 if type(operand) is float else operand.data_ptr()


def _load(variant: Variant, arch: str) -> tuple[Any, Any, Any]:
    """The kernel, a function that picks its operands up to the table, and one for an address."""
    names = [name for name, storage in zip(HOST_NAMES, variant.operands, strict=False) if storage]
    address = _address if variant.operands.alpha else torch.Tensor.data_ptr
    return load_kernel(variant, arch), attrgetter(*names[:-1]), address


def _plan_table(problem: Problem, tile_rows: int) -> Any:
    """Routing's table serves any size. A launch of our own clamps, and zeroes rows, up to M."""
    if problem.layouts.table:
        return lambda operands, sizes: operands.table
    return for_each_size(problem, partial(plan_schedule, tile_rows=tile_rows))  # type: ignore[arg-type]


def _plan_kernel(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    x, gpu = problem.layouts, device.index
    arguments = fixed_arguments(problem, variant, config, device)
    fixed = convert(arguments)
    workspace = variant.stream_k and arguments.wave * variant.cluster_size * partial_bytes(variant)
    needs_table = problem.grouping is not Grouping.BATCH or x.group_order or config.dynamic
    schedule = _plan_table(problem, variant.cluster_rows) if needs_table else None
    host_alpha, host_beta = x.alpha is None, x.beta is None and x.c is not None
    always_scaled = bool(x.alpha or x.beta)
    in_place = variant.in_place() if x.c and x.c == x.out else None
    variants: list[Any] = [variant, variant.with_alpha_beta(), in_place]
    loaded: list[Any] = [None] * len(variants)

    def launch(operands: Operands, sizes: Sizes) -> None:
        alpha = operands.alpha if host_alpha else 1.0
        beta = operands.beta if host_beta else 1.0
        which: int = always_scaled or alpha != 1.0 or beta != 1.0
        if in_place and not which and operands.c.data_ptr() == operands.out.data_ptr():
            which = 2
        if loaded[which] is None:
            if run := dry_run.get():
                # Meta tensors have no addresses that would tell whether c is out.
                run.cute_kernels |= dict.fromkeys(
                    variants[::2] if which == 2 else [variants[which]]
                )
                if schedule:
                    schedule(operands, sizes)
                return
            loaded[which] = _load(variants[which], arch)
        function, pick, address = loaded[which]
        if context.device != gpu:
            context.bind(gpu)
        table = schedule(operands, sizes) if schedule else None
        addresses = [*map(address, pick(operands)), 0 if table is None else table.data_ptr()]
        if workspace:
            partials = empty_vector(operands.a, workspace, torch.uint8)
            addresses.append(partials.data_ptr())
        function(*addresses, alpha, beta, *sizes, fixed, current_stream(gpu))

    return launch


def _plan_split(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    """Partial products in fp32. A Triton kernel sums them in order and applies the epilogue."""
    multiply = _plan_kernel(partial_products(problem), variant, config, device, arch)

    def plan_size(sized: Problem) -> Any:
        slices = split_slices(sized.k, config.split_k, variant.tile_k)[1]
        shape, sizes, finish = (
            (slices, sized.groups, sized.m, sized.n),
            sized.sizes,
            plan_finish(sized),
        )

        def launch(operands: Operands) -> None:
            partials = operands.a.new_empty(shape, dtype=torch.float32)
            multiply(operands._replace(out=partials, alpha=1.0), sizes)
            finish(operands, partials)

        return launch

    return for_each_size(problem, plan_size)


def plan(
    problem: Problem, variant: Variant, config: GemmConfig, device: Device, arch: str
) -> Launch:
    if variant.split_k:
        return _plan_split(problem, variant, config, device, arch)
    multiply = _plan_kernel(problem, variant, config, device, arch)
    if problem.layouts.drow_scale is None:
        return multiply
    column_tiles = -(-problem.n // variant.tile_n)
    # The kernel writes no partial sum for a row outside every group.
    allocate = torch.Tensor.new_zeros if variant.ragged_rows else torch.Tensor.new_empty

    def launch(operands: Operands, sizes: Sizes) -> None:
        total = operands.drow_scale
        partials = allocate(total, (column_tiles, *total.shape))
        multiply(operands._replace(drow_scale=partials), sizes)
        torch.sum(partials, 0, out=total)

    return launch
