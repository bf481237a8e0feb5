"""`quantize`."""

from torch import Tensor

from hybrid._autograd import light
from hybrid._core.checks import check_tensor
from hybrid._core.formats import check_blocks, check_format
from hybrid._core.operands import FLOATS
from hybrid._plan.dispatch import light_backend
from hybrid.quantized import QuantizedTensor, assemble, blocks_run_down, history_of


def quantize(
    x: Tensor,
    format: str,
    *,
    dim: int = -1,
    scale_rounding: str = "up",
    backend: str | None = None,
) -> QuantizedTensor:
    """x (..., rows, cols) in a quantized format. Elements round to nearest even and saturate.

    A block of zeros gives zeros, and a block that holds NaN or Inf gives NaN. There is no backward.

    Args:
        format: "fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128", "mxfp8", "mxfp8_e5m2", "mxfp4"
            or "nvfp4".
        dim: the matrix dimension along which blocks run, which a GEMM needs to be K. The result is
            contiguous along it, whatever the strides of x.
        scale_rounding: how the MX formats choose their powers of two. "up" takes the smallest at
            which nothing saturates, and "floor" is the OCP rule. Other formats are not affected.
    """
    check_tensor("x", x, FLOATS)
    spec = check_format("format", format)
    transposed = blocks_run_down("x", x, dim)
    check_blocks("x", x.shape[dim], spec)
    if scale_rounding not in ("up", "floor"):
        raise ValueError(f"scale_rounding is {scale_rounding!r}; expected 'up' or 'floor'")
    name = light_backend(x.device, backend)
    if (history := history_of("ops.quantize", x)) is not None:
        x = x.detach()
    parts = light.quantize(x.mT if transposed else x, format, scale_rounding == "up", name)
    global_scale = parts[2] if spec.two_level else None
    return assemble(parts[0], parts[1], global_scale, format, transposed, history)
