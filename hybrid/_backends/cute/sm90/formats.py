"""Which formats Hopper's kernel multiplies, and the object that tells it how."""

import torch

from hybrid._backends.cute.support import fp8_format
from hybrid._backends.cute.variant import dtype_name
from hybrid._core.formats import E2M1, FP32, INT4
from hybrid._core.problem import Epilogue, Grouping, Matrix, Problem
from hybrid.cute_kernels.formats.base import UNSCALED, Format
from hybrid.cute_kernels.formats.byte_scales import WHOLE_ROW
from hybrid.cute_kernels.formats.fp4_weights import Fp4Weights
from hybrid.cute_kernels.formats.fp8_weights import Fp8Weights, Mxfp8Weights
from hybrid.cute_kernels.formats.int4_weights import Int4Weights


def _skewed(entries: Matrix) -> bool:
    """Whether some column of b's scales or zero points starts off a 4-byte boundary."""
    steps = (entries.col_stride, entries.group_stride)
    return not entries.aligned or any(step * entries.dtype.itemsize % 4 for step in steps)


def _mixed_input(problem: Problem) -> Format | str:
    a, scales, b = problem.layouts.a, problem.layouts.b_scales, problem.b_format
    assert b
    if a.dtype is not torch.bfloat16 and not (a.dtype is torch.float16 and b.fits_fp16):
        return f"{b.name} is converted to bfloat16, but a is {dtype_name(a)}"
    if problem.epilogue is Epilogue.DACT or problem.quantize_to:
        return "a mixed-input GEMM neither runs backward nor quantizes its result"
    if problem.grouping is Grouping.VARLEN_K or problem.symmetric:
        return "a mixed-input GEMM is neither symmetric nor grouped along K"
    if b.scale is FP32:
        return Fp8Weights()
    zeros = problem.layouts.b_zeros
    strided = any(x and x.row_stride != 1 and x.rows > 1 for x in (scales, zeros))
    if problem.swizzled_scales or strided:
        return "the scales or zero points of b are not contiguous along K"
    if b.element is INT4:
        block = b.block_k or WHOLE_ROW
        return Int4Weights(dtype_name(scales), block, _skewed(scales), zeros and _skewed(zeros))
    assert b.block_k
    kind = Fp4Weights if b.element is E2M1 else Mxfp8Weights
    return kind(b.scale.name, b.block_k, _skewed(scales))


def kernel_format(problem: Problem) -> Format | str:
    """Or else why there is none."""
    a, b = problem.a_format, problem.b_format
    if b is None:
        plain = problem.layouts.a
        if plain.dtype in (torch.bfloat16, torch.float16):
            return UNSCALED
        return f"the operands are {dtype_name(plain)}, not bfloat16 or float16"
    if a is None:
        return _mixed_input(problem)
    if a.scale is b.scale is FP32:
        return fp8_format(problem)
    return "the tensor cores take quantized operands only if both are FP8 with fp32 scales"
