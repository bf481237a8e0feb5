"""Triton: every GEMM, on every GPU that it supports, and the light ops of all GPU backends."""

from .activations import activation, dactivation
from .gemm import decline, plan, unavailable
from .heuristic import candidates
from .quantization import dequantize, quantize, swizzle
from .routing import (
    bias_dots,
    combine,
    cu_seqlens,
    group_sums,
    route,
    schedule_groups,
    sort_weights,
    unsort,
    zero_outside,
)
from .strided_copy import copy
from .transposing import quantize_transposed, token_blocks

__all__ = [
    "activation",
    "bias_dots",
    "candidates",
    "combine",
    "copy",
    "cu_seqlens",
    "dactivation",
    "decline",
    "dequantize",
    "group_sums",
    "plan",
    "quantize",
    "quantize_transposed",
    "route",
    "schedule_groups",
    "sort_weights",
    "swizzle",
    "token_blocks",
    "unavailable",
    "unsort",
    "zero_outside",
]
