"""How the Triton GEMM multiplies quantized operands on a given GPU."""

from collections.abc import Callable
from typing import Any

import torch
from triton import cdiv

from ..device import Device
from ..formats import E2M1, E4M3, E8M0, FP32
from ..problem import Grouping, Matrix, Operands, Problem, Scales
from ..triton_kernels.gemm.load import Factors
from ..triton_kernels.gemm.quantized import prepare_kernel
from ..triton_kernels.gemm.variant import Coding, Variant
from ..triton_kernels.launch import Launcher
from ..triton_kernels.layout import Layout, matrix_layout
from .triton_layouts import aligned_matrices, layout_of, stride_of, strides_of

PROMOTION_DEPTH = 128  # the most of K that one step may cover under fp32 scales
_WORD = 4  # bytes
_PREPARE_FROM = 64  # rows in a tile
_PREPARED_ROWS = 16  # per program
_MMA_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _k_last(matrix: Matrix, name: str) -> tuple[int, int, int, int, int]:
    """The fields of a `Layout` of operand `name`, or of its scales."""
    if name == "a":
        return matrix.rows, matrix.cols, matrix.group_stride, matrix.row_stride, matrix.col_stride
    return matrix.cols, matrix.rows, matrix.group_stride, matrix.col_stride, matrix.row_stride


def _runs_along_k(matrix: Matrix, name: str, run: int) -> bool:
    """Whether a matrix of bytes can be read along K, `run` at a time."""
    _, *steps, stride = _k_last(matrix, name)
    return matrix.aligned and stride == 1 and not any(step % run for step in steps)


def mma_of(problem: Problem, device: Device) -> str:
    """The type that the MMA multiplies, or "scaled" for a block-scaled one."""
    assert problem.b_scales
    format = problem.b_scales.format
    if problem.a_scales is None:
        if problem.a.dtype is torch.float32:
            return "fp32"
        # An element times an e8m0 scale may lie far outside fp16's range.
        return "fp16" if problem.a.dtype is torch.float16 and format.scale is not E8M0 else "bf16"
    capability = device.capability if device.kind == "cuda" else (0, 0)
    if format.scale is FP32:
        return "e4m3" if capability >= (8, 9) else "fp16"
    native = format.block_k == (16 if format.scale is E4M3 else 32)
    alike = problem.a.dtype is problem.b.dtype
    k_major = _runs_along_k(problem.a, "a", 16) and _runs_along_k(problem.b, "b", 16)
    return "scaled" if capability[0] in (10, 12) and native and alike and k_major else "bf16"


def _coding(scales: Scales | None, in_words: bool) -> Coding | None:
    if scales is None:
        return None
    format = scales.format
    return Coding(
        format.element.name,
        format.scale.name,
        # Along a dimension with one scale the stride is 0, so any size of block finds it.
        format.block_rows or 1,
        format.block_k or PROMOTION_DEPTH,
        per_load=format.element.per_byte * (_WORD if in_words else 1),
    )


def _in_words(problem: Problem, name: str, mma: str) -> bool:
    matrix = getattr(problem, name)
    return matrix.dtype is E2M1.native and mma == "bf16" and _runs_along_k(matrix, name, _WORD)


def prepares_a(problem: Problem, mma: str, tile_m: int) -> bool:
    """Whether a is reordered by a launch of its own. The GEMM does so only for short tiles."""
    return tile_m >= _PREPARE_FROM and _in_words(problem, "b", mma)


def converts_a(problem: Problem, mma: str, tile_m: int) -> bool:
    """Whether the GEMM passes a through registers on its way to the MMA."""
    if mma in ("e4m3", "scaled") or prepares_a(problem, mma, tile_m):
        return False
    return _in_words(problem, "b", mma) or problem.a.dtype is not _MMA_DTYPES[mma]


def variant_fields(problem: Problem, device: Device, tile_m: int) -> dict[str, Any]:
    """The fields of `Variant` that concern quantized operands."""
    if problem.b_scales is None:
        return {}
    mma = mma_of(problem, device)
    words = _in_words(problem, "b", mma)
    return {
        "a": _coding(problem.a_scales, words and _in_words(problem, "a", mma)),
        "b": _coding(problem.b_scales, words),
        "mma": mma,
        # Only wgmma's left operand can come from registers, and only its right one can be narrow.
        "swapped": mma != "scaled" and (mma != "e4m3" or tile_m < 64),
    }


def _element_layout(matrix: Matrix, name: str, coding: Coding) -> Layout:
    rows, *steps, stride = _k_last(matrix, name)
    unit = _WORD if coding.per_load == 8 else 1
    cols, group_stride, row_stride = (step // unit for step in steps)
    return matrix_layout(rows, cols, group_stride, row_stride, stride, unit)


def _scale_layout(scales: Scales, name: str) -> Layout:
    steps = _k_last(scales.matrix, name)
    # An asynchronous copy moves at least a word, which is more than one narrow scale.
    return Layout(*steps) if scales.format.scale is FP32 else matrix_layout(*steps, _WORD)


def factor_layouts(problem: Problem, variant: Variant) -> Factors:
    layouts: dict[str, Any] = {"a_idx": strides_of(problem.a_idx)}
    for name, coding in (("a", variant.a), ("b", variant.b)):
        matrix, scales = getattr(problem, name), getattr(problem, f"{name}_scales")
        layouts[name] = _element_layout(matrix, name, coding) if coding else layout_of(matrix)
        layouts[f"{name}_scales"] = _scale_layout(scales, name) if coding else None
        layouts[f"{name}_global"] = strides_of(scales.global_scale) if scales else None
    return Factors(**layouts)


def plan_preparation(
    problem: Problem, variant: Variant
) -> tuple[Matrix, Callable[[Operands], Operands]]:
    """The matrix that takes the place of a, and a function that writes it."""
    a, scales = problem.a, problem.a_scales
    batched = a.group_stride or (scales and scales.matrix.group_stride)
    groups, width = (
        problem.groups if batched else 1,
        cdiv(problem.k, variant.tile_k) * variant.tile_k,
    )
    matrix = Matrix(torch.bfloat16, a.rows, width, a.rows * width if batched else 0, width, 1, True)
    masked = problem.grouping is Grouping.MASKED and groups == problem.groups
    # Only these fields of a variant matter here, and the others would multiply the kernels.
    short = Variant(_PREPARED_ROWS, 0, variant.tile_k, a=variant.a, b=variant.b, mma=variant.mma)
    layouts = factor_layouts(problem, short)
    launch = Launcher(
        prepare_kernel,
        (groups * cdiv(a.rows, short.tile_m) * (width // short.tile_k),),
        Factors(layouts.a, None, a_scales=layouts.a_scales),
        layout_of(matrix),
        stride_of(problem.extents),
        short,
        aligned={"out", *aligned_matrices(problem)},
    )

    def prepare(x: Operands) -> Operands:
        out = x.a.new_empty((groups, a.rows, width), dtype=matrix.dtype)
        launch(Factors(x.a, None, a_scales=x.a_scales), out, x.extents if masked else None)
        return x._replace(a=out, a_scales=None)

    return matrix, prepare
