"""How the Triton GEMM multiplies quantized operands on a given GPU."""

from collections.abc import Callable
from typing import Any

import torch
from triton import cdiv

from hybrid._core.device import Device
from hybrid._core.formats import E2M1, E4M3, FP32, INT4, Format
from hybrid._core.operands import Operands
from hybrid._core.problem import Grouping, Matrix, Problem
from hybrid.triton_kernels.gemm.load import MainloopArgs
from hybrid.triton_kernels.gemm.quantized import prepare_kernel
from hybrid.triton_kernels.gemm.variant import OperandFormat, Variant
from hybrid.triton_kernels.launch import Launcher
from hybrid.triton_kernels.layout import Layout, matrix_layout

from .layouts import aligned_matrices, kernel_layout, layout_of, stride_of

PROMOTION_K = 128  # the most of K that one step may cover under fp32 scales
_WHOLE_ROW = 2**30
_WORD = 4  # bytes
_PREPARE_FROM = 64  # rows in a tile
_PREPARED_ROWS = 16  # per program
_MMA_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _k_last(matrix: Matrix, name: str) -> tuple[int, int, int, int, int]:
    """The fields of a `Layout` of operand `name`, or of its scales."""
    x = matrix if name == "a" else matrix.transposed
    return x.rows, x.cols, x.group_stride, x.row_stride, x.col_stride


def _runs_along_k(matrix: Matrix, name: str, run: int) -> bool:
    """Whether a matrix of bytes can be read along K, `run` at a time."""
    _, *steps, stride = _k_last(matrix, name)
    return matrix.aligned and stride == 1 and not any(step % run for step in steps)


def mma_of(problem: Problem, device: Device) -> str:
    """The type that the MMA multiplies, or "scaled" for a block-scaled one."""
    assert problem.b_format
    format = problem.b_format
    if problem.a_format is None:
        if problem.layouts.a.dtype is torch.float32:
            return "fp32"
        # fp32 scales are applied after the MMA, and others may leave fp16's range before it.
        in_range = format.fits_fp16 or format.scale is FP32
        return "fp16" if problem.layouts.a.dtype is torch.float16 and in_range else "bf16"
    if problem.a_format.scale is not format.scale:
        return "bf16"
    capability = device.capability if device.kind == "cuda" else (0, 0)
    if format.scale is FP32:
        return "e4m3" if capability >= (8, 9) else "fp16"
    native = format.block_k == (16 if format.scale is E4M3 else 32)
    alike = problem.layouts.a.dtype is problem.layouts.b.dtype
    k_major = _runs_along_k(problem.layouts.a, "a", 16) and _runs_along_k(
        problem.layouts.b, "b", 16
    )
    return "scaled" if capability[0] in (10, 12) and native and alike and k_major else "bf16"


def operand_format(
    format: Format | None, in_words: bool, promotes: bool = True
) -> OperandFormat | None:
    """Unless the GEMM `promotes` each step's product, fp32 scales go into the elements too."""
    if format is None:
        return None
    scale = "float" if format.scale is FP32 and not promotes else format.scale.name
    return OperandFormat(
        format.element.name,
        scale,
        # Along a dimension with one scale the stride is 0, so any size of block finds it.
        format.block_rows or 1,
        format.block_k or (PROMOTION_K if scale == "fp32" else _WHOLE_ROW),
        per_load=format.element.per_byte * (_WORD if in_words else 1),
    )


def _in_words(problem: Problem, name: str, mma: str) -> bool:
    format = getattr(problem, f"{name}_format")
    mmas = {E2M1: ("bf16",), INT4: ("bf16", "fp16")}.get(format and format.element, ())
    return mma in mmas and _runs_along_k(getattr(problem.layouts, name), name, _WORD)


def prepares_a(problem: Problem, mma: str, tile_m: int) -> bool:
    """Whether a is reordered by a launch of its own. The GEMM does so only for short tiles."""
    return tile_m >= _PREPARE_FROM and _in_words(problem, "b", mma)


def converts_a(problem: Problem, mma: str, tile_m: int) -> bool:
    """Whether the GEMM passes a through registers on its way to the MMA."""
    if mma in ("e4m3", "scaled") or prepares_a(problem, mma, tile_m):
        return False
    return _in_words(problem, "b", mma) or problem.layouts.a.dtype is not _MMA_DTYPES[mma]


def variant_fields(problem: Problem, device: Device, tile_m: int) -> dict[str, Any]:
    """The fields of `Variant` that concern quantized operands."""
    if problem.b_format is None:
        return {}
    mma = mma_of(problem, device)
    words = _in_words(problem, "b", mma)
    a_words = words and _in_words(problem, "a", mma)
    return {
        "a": operand_format(problem.a_format, a_words, problem.b_format.scale is FP32),
        "b": operand_format(problem.b_format, words),
        "mma": mma,
        # Only wgmma's left operand can come from registers, and only its right one can be narrow.
        "swapped": mma != "scaled" and (mma != "e4m3" or tile_m < 64),
    }


def _element_layout(matrix: Matrix, name: str, format: OperandFormat) -> Layout:
    rows, *steps, stride = _k_last(matrix, name)
    unit = _WORD if format.per_load == 8 else 1
    cols, group_stride, row_stride = (step // unit for step in steps)
    return matrix_layout(rows, cols, group_stride, row_stride, stride, unit)


def _scale_layout(scales: Matrix, name: str) -> Layout:
    steps = _k_last(scales, name)
    # An asynchronous copy moves at least a word, which is more than one narrow scale.
    return Layout(*steps) if scales.dtype is torch.float32 else matrix_layout(*steps, _WORD)


def mainloop_layouts(problem: Problem, variant: Variant) -> MainloopArgs:
    layouts = {name: kernel_layout(problem, name) for name in MainloopArgs._fields}
    for name, format in (("a", variant.a), ("b", variant.b)):
        if format:
            matrix, scales = (getattr(problem.layouts, each) for each in (name, f"{name}_scales"))
            layouts[name] = _element_layout(matrix, name, format)
            layouts[f"{name}_scales"] = _scale_layout(scales, name)
    if zeros := problem.layouts.b_zeros:
        layouts["b_zeros"] = _scale_layout(zeros, "b")
    return MainloopArgs(**layouts)


def plan_preparation(
    problem: Problem, variant: Variant
) -> tuple[Matrix, Callable[[Operands], Operands]]:
    """The matrix that takes the place of a, and a function that writes it."""
    a, scales = problem.layouts.a, problem.layouts.a_scales
    batched = a.group_stride or (scales and scales.group_stride)
    groups, width = (
        problem.groups if batched else 1,
        cdiv(problem.k, variant.tile_k) * variant.tile_k,
    )
    dtype = _MMA_DTYPES[str(variant.mma)]
    matrix = Matrix(dtype, a.rows, width, a.rows * width if batched else 0, width, 1, True)
    masked = problem.grouping is Grouping.MASKED and groups == problem.groups
    # Only these fields of a variant matter here, and the others would multiply the kernels.
    short = Variant(_PREPARED_ROWS, 0, variant.tile_k, a=variant.a, b=variant.b, mma=variant.mma)
    layouts = mainloop_layouts(problem, short)
    launch = Launcher(
        prepare_kernel,
        (groups * cdiv(a.rows, short.tile_m) * (width // short.tile_k),),
        MainloopArgs(layouts.a, None, a_scales=layouts.a_scales),
        layout_of(matrix),
        stride_of(problem.layouts.extents),
        short,
        aligned={"out", *aligned_matrices(problem)},
    )

    def prepare(x: Operands) -> Operands:
        out = x.a.new_empty((groups, a.rows, width), dtype=matrix.dtype)
        launch(MainloopArgs(x.a, None, a_scales=x.a_scales), out, x.extents if masked else None)
        return x._replace(a=out, a_scales=None)

    return matrix, prepare
