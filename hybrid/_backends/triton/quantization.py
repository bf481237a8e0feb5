"""Quantization in Triton, on the current device. Each function plans once per shape.

Tensors are raw, with K last, and results are written in place.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from hybrid._core.formats import E2M1, E8M0, INT4, Format, format_of
from hybrid.triton_kernels.launch import VECTOR_BYTES, Launcher
from hybrid.triton_kernels.layout import Layout, matrix_layout
from hybrid.triton_kernels.quant.dequantize import RUN, VectorStrides, dequantize_kernel
from hybrid.triton_kernels.quant.quantize import peak_kernel, quantize_kernel
from hybrid.triton_kernels.quant.swizzle import swizzle_kernel
from hybrid.triton_kernels.quant.tiles import Blocks, Tiling

from .layouts import Matrices

PLANS = 1024  # kept per function
_PER_WARP = 2048  # values in a tile
_LONGEST_ROW = 16384  # that one program holds in registers


def _batched(x: Tensor) -> Tensor:
    """x with at most one batch dimension: a view, unless they have no common stride."""
    return x if x.dim() <= 3 else x.flatten(0, -3)


def _vector(x: Tensor | None) -> tuple[torch.dtype, int] | None:
    """What a plan depends on, of a tensor with one element per matrix."""
    return None if x is None else (x.dtype, x.stride(0) if x.dim() else 0)


def blocks_of(format: Format) -> Blocks:
    names = (format.element.name, format.scale.name)
    largest = (format.element.largest, format.scale.largest)
    return Blocks(
        *map(tl.constexpr, (*names, *largest, format.block_rows or 0, format.block_k or 0))
    )


def _tiling(down: int, across: int, tile: tuple[int, int]) -> Tiling:
    extents = (down * tile[0], across * tile[1])
    if max(extents) > 2**31:
        raise ValueError(f"a matrix has a shape of about {extents}; expected sides of at most 2^31")
    return Tiling(down, across, *map(tl.constexpr, tile))


def _quantize_tile(x: Matrices, format: Format) -> tuple[int, int]:
    k = x.shape[-1]
    if format.block_rows == 128:
        return 128, 128
    if x.column_major:
        return 64, 128
    if format.block_rows == 1 and format.block_k is None and 256 < k <= _LONGEST_ROW:
        width = next_power_of_2(k)
        return max(4 * _PER_WARP // width, 1), width
    return 32, 256


@lru_cache(PLANS)
def _plan_quantize(
    device: int, x: Matrices, format: Format, round_up: bool, counts: torch.dtype | None
) -> Callable[..., None]:
    """A function of x, its row counts, and of the data, scales and global scale that it fills."""
    rows, k = x.shape[-2:]
    tile = _quantize_tile(x, format)
    # Even a matrix with no values may have a scale to write.
    tiling = _tiling(max(cdiv(rows, tile[0]), 1), max(cdiv(k, tile[1]), 1), tile)
    grid = (x.batch * tiling.down * tiling.across,)
    piece = VECTOR_BYTES // x.dtype.itemsize
    runs = (8, 1) if x.column_major else (2 * piece, piece)
    options: dict[str, Any] = {
        "aligned": {"data", "x"} if x.aligned else {"data"},
        "num_warps": math.prod(tile) // _PER_WARP,
    }

    # The kernel writes e2m1 in 32-bit words, and only two are sure to be aligned.
    width, itemsize = (k // 8, 8) if format.element is E2M1 else (k // format.element.per_byte, 1)
    down, across = format.scale_shape(rows, k)
    encode = Launcher(
        quantize_kernel,
        grid,
        x.layout(),
        matrix_layout(rows, width, rows * width, width, 1, itemsize),
        Layout(down, across, down * across, across, tl.constexpr(1)),
        tiling,
        blocks_of(format),
        round_up and format.scale is E8M0,
        *runs,
        **options,
    )
    long_rows = format.block_k is None and (x.column_major or k > tile[1])
    if not (format.two_level or format.block_rows is None or long_rows):
        return lambda x, counts, *parts: encode(x, counts, None, *parts)

    per_row = format.block_rows == 1 and not format.two_level
    count = x.batch * (rows if per_row else 1)
    arguments = (x.layout(), tiling, per_row, format.two_level, *runs)
    find_peaks = Launcher(peak_kernel, grid, *arguments, **options)

    def run(x: Tensor, counts: Tensor | None, *parts: Tensor | None) -> None:
        peaks = x.new_zeros(count, dtype=torch.int32)
        find_peaks(x, counts, peaks)
        encode(x, counts, peaks, *parts)

    return run


def quantize(
    x: Tensor,
    format: Format,
    round_up: bool,
    data: Tensor,
    scales: Tensor,
    global_scale: Tensor | None = None,
    row_counts: Tensor | None = None,
) -> None:
    """The outputs are contiguous, and start on a 16-byte boundary.

    Args:
        row_counts: how many rows of each matrix are needed. The others are not read.
    """
    x, counts = _batched(x), None
    if row_counts is not None:
        row_counts, counts = row_counts.contiguous(), row_counts.dtype
    launch = _plan_quantize(x.get_device(), Matrices.of(x), format, round_up, counts)
    launch(x, row_counts, data, scales, global_scale)


@lru_cache(PLANS)
def _plan_dequantize(
    device: int,
    out: Matrices,
    data: Matrices,
    scales: Matrices,
    zeros: Matrices | None,
    format: Format,
    *vectors: tuple[torch.dtype, int] | None,
) -> Launcher:
    rows, k = out.shape[-2:]
    tile = (128, 64) if data.column_major else (32, 256)
    tiling = _tiling(cdiv(rows, tile[0]), cdiv(k, tile[1]), tile)
    # A thread loads no more than it will store at once, so that nothing passes between threads.
    run_bytes = RUN.value if data.column_major else RUN.value // format.element.per_byte
    return Launcher(
        dequantize_kernel,
        (out.batch * tiling.down * tiling.across,),
        out.layout(),
        data.layout(run_bytes),
        Layout(*scales.steps()),
        zeros and Layout(*zeros.steps()),
        VectorStrides(*(vector[1] if vector else 0 for vector in vectors)),
        tiling,
        blocks_of(format),
        data.column_major,
        aligned={name for name, x in (("out", out), ("data", data)) if x.aligned},
        launch_pdl=True,
    )


def dequantize(
    out: Tensor,
    data: Tensor,
    scales: Tensor,
    extra: Tensor | None,
    format: Format,
    *,
    row_counts: Tensor | None = None,
    group_sizes: Tensor | None = None,
    group_offsets: Tensor | None = None,
) -> None:
    """Writes the values into `out`, which is fastest if it has the major order of `data`.

    The keywords are integer tensors on the device. What they leave out is neither read nor written.

    Args:
        out: (..., rows, K), whose batch dimensions have a common stride.
        extra: a global scale, or int4's zero points.
        row_counts: (G,), how many rows of each matrix are needed.
        group_sizes: (G,), as masked_m. A matrix is needed only if its group has rows.
        group_offsets: (G+1,), as cu_seqlens_m, to the same effect.
    """
    format = format_of(format.name, out.shape[-1], scales)
    zeros, global_scale = (extra, None) if format.element is INT4 else (None, extra)
    if global_scale is not None and global_scale.dim() > 1:
        global_scale = global_scale.flatten()
    if out.dim() > 3:  # unlike _batched, this never copies
        out = out.view(math.prod(out.shape[:-2]), *out.shape[-2:])
    matrices = (out, _batched(data), _batched(scales), None if zeros is None else _batched(zeros))
    vectors = (global_scale, row_counts, group_sizes, group_offsets)
    layouts = (None if x is None else Matrices.of(x) for x in matrices)
    launch = _plan_dequantize(out.get_device(), *layouts, format, *map(_vector, vectors))
    launch(*matrices, *vectors)


@lru_cache(PLANS)
def _plan_swizzle(
    device: int,
    plain: Matrices,
    strips: int,
    offsets: tuple[torch.dtype, int] | None,
    groups: int,
    inverse: bool,
) -> Launcher:
    tile = (128, 32)
    tiling = _tiling(strips, cdiv(plain.shape[-1], tile[1]), tile)
    return Launcher(
        swizzle_kernel,
        (plain.batch * tiling.down * tiling.across,),
        plain.layout(4),
        offsets[1] if offsets else 0,
        groups,
        tiling,
        inverse,
        aligned={"swizzled", "plain"} if plain.aligned else {"swizzled"},
    )


def swizzle(plain: Tensor, swizzled: Tensor, offsets: Tensor | None, inverse: bool) -> None:
    """Fills `swizzled`, which is contiguous and aligned, from `plain`, or the other way round."""
    plain, groups = _batched(plain), 0 if offsets is None else offsets.shape[0] - 1
    launch = _plan_swizzle(
        plain.get_device(),
        Matrices.of(plain),
        swizzled.shape[-5],
        _vector(offsets),
        groups,
        inverse,
    )
    launch(plain, swizzled, offsets)
