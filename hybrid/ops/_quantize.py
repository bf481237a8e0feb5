"""`quantize`."""

from torch import Tensor

from hybrid._autograd import light
from hybrid._core.checks import check_tensor
from hybrid._core.formats import (
    E8M0,
    FORMATS,
    FP32,
    INT4_GROUPS,
    check_blocks,
    check_format,
    int4_key,
    power_of_two_key,
)
from hybrid._core.operands import FLOATS
from hybrid._core.quantized_parts import blocks_run_down
from hybrid._plan.dispatch import light_backend
from hybrid.quantized import QuantizedTensor, assemble, history_of

_ROUNDINGS = ("up", "floor", "power_of_two")


def quantize(
    x: Tensor,
    format: str,
    *,
    dim: int = -1,
    scale_rounding: str = "up",
    group_size: int | None = 128,
    backend: str | None = None,
) -> QuantizedTensor:
    """x (..., rows, cols) in a quantized format. Elements round to nearest even and saturate.

    A block of zeros gives zeros, and a block that holds NaN or Inf gives NaN. There is no backward.

    Args:
        format: "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp8_e5m2", "mxfp4",
            "nvfp4" or "int4", which is symmetric and has its scales in x's dtype.
        dim: the matrix dimension along which blocks run, which a GEMM needs to be K. The result is
            contiguous along it, whatever the strides of x.
        scale_rounding: how the MX formats choose their powers of two. "up" takes the smallest at
            which nothing saturates, and "floor" is the OCP rule. "power_of_two" is "up", and also
            rounds the fp8_* formats' scales up to powers of two.
        group_size: for int4, how many values share a scale: 32, 64, 128, or None for a whole row.
    """
    check_tensor("x", x, FLOATS)
    spec = check_format("format", format)
    transposed = blocks_run_down("x", x, dim)
    key = format
    if format == "int4":
        key = int4_key(_checked_group(group_size, x.shape[dim]), x.dtype)
        spec = FORMATS[key]
    elif group_size != 128:
        raise ValueError(f"group_size is {group_size!r}; expected none, since format is {format!r}")
    check_blocks("x", x.shape[dim], spec)
    roundings = _ROUNDINGS if spec.scale is FP32 or spec.scale is E8M0 else _ROUNDINGS[:2]
    if scale_rounding not in roundings:
        raise ValueError(
            f"scale_rounding is {scale_rounding!r}; expected one of {roundings} for {format!r}"
        )
    if scale_rounding == "power_of_two" and spec.scale is FP32:
        key = power_of_two_key(format)
    name = light_backend(x.device, backend)
    if (history := history_of("ops.quantize", x)) is not None:
        x = x.detach()
    parts = light.quantize(x.mT if transposed else x, key, scale_rounding != "floor", name)
    global_scale = parts[2] if spec.two_level else None
    return assemble(parts[0], parts[1], global_scale, format, transposed, history)


def _checked_group(size: int | None, k: int) -> int | None:
    """None for a whole row, which GPTQ's configs call -1."""
    for group in INT4_GROUPS:
        if size == group:
            return group
    if size is None or size in (-1, k):
        return None
    raise ValueError(f"group_size is {size!r}; expected 32, 64, 128, or None for a whole row")
