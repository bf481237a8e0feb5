"""`quantize`."""

import torch
from torch import Tensor

from ..dispatch import light_backend, quantizer
from ..formats import FORMATS, check_blocks, check_format
from ..quantized import QuantizedTensor, assemble, blocks_run_down, history_of
from ._checks import FLOATS, check_tensor
from ._modes import on_device, traced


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
    run = _registered if traced(x) else _quantize
    parts = run(x.mT if transposed else x, format, scale_rounding == "up", name)
    global_scale = parts[2] if spec.two_level else None
    return assemble(parts[0], parts[1], global_scale, format, transposed, history)


def empty_parts(x: Tensor, format: str) -> list[Tensor]:
    """Raw data, scales and, if the format has one, global scale for a matrix like x, K last."""
    spec = FORMATS[format]
    *batch, rows, k = x.shape
    parts = [
        x.new_empty((*batch, rows, k // spec.element.per_byte), dtype=spec.element.raw),
        x.new_empty((*batch, *spec.scale_shape(rows, k)), dtype=spec.scale.raw),
    ]
    return [*parts, x.new_empty(batch, dtype=torch.float32)] if spec.two_level else parts


def _quantize(x: Tensor, format: str, round_up: bool, backend: str) -> list[Tensor]:
    parts = empty_parts(x, format)
    with on_device(x.device):
        quantizer(backend).quantize(x.resolve_neg(), FORMATS[format], round_up, *parts)
    return parts


_registered = torch.library.custom_op("hybrid::quantize", _quantize, mutates_args=())
_registered.register_fake(lambda x, format, round_up, backend: empty_parts(x, format))
