"""Which formats Hopper's kernel multiplies, and the object that tells it how."""

import torch

from hybrid._backends.cute.support import fp8_format
from hybrid._backends.cute.variant import dtype_name
from hybrid._core.formats import E2M1, E4M3, FP32
from hybrid._core.problem import Epilogue, Grouping, Problem
from hybrid.cute_kernels.formats.base import UNSCALED, Format
from hybrid.cute_kernels.formats.fp4_weights import Fp4Weights
from hybrid.cute_kernels.formats.fp8_weights import Fp8Weights, Mxfp8Weights


def _mixed_input(problem: Problem) -> Format | str:
    a, scales, b = problem.layouts.a, problem.layouts.b_scales, problem.b_format
    assert b
    if b.name == "int4":
        return "it does not convert int4"
    if a.dtype is not torch.bfloat16 and not (a.dtype is torch.float16 and b.scale is E4M3):
        return f"{b.name} is converted to bfloat16, but a is {dtype_name(a)}"
    if problem.epilogue is Epilogue.DACT or problem.quantize_to:
        return "a mixed-input GEMM neither runs backward nor quantizes its result"
    if problem.grouping is Grouping.VARLEN_K or problem.symmetric:
        return "a mixed-input GEMM is neither symmetric nor grouped along K"
    if b.scale is FP32:
        return Fp8Weights()
    if problem.swizzled_scales or (scales.row_stride != 1 and scales.rows > 1):
        return "the scales of b are not contiguous along K"
    in_words = scales.aligned and scales.col_stride % 4 == scales.group_stride % 4 == 0
    assert b.block_k
    kind = Fp4Weights if b.element is E2M1 else Mxfp8Weights
    return kind(b.scale.name, b.block_k, skewed=not in_words)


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
