"""Plain PyTorch, for CPU tensors and for debugging. Its light ops document Triton's too."""

from torch import Tensor

from .activations import activation, dactivation
from .gemm import candidates, decline, plan, unavailable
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
from .transposing import quantize_transposed, token_blocks

copy = Tensor.copy_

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
