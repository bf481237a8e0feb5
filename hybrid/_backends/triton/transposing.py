"""The quantizers of FP8 training, on the current device. The token count is a run-time argument."""

from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from hybrid._core.activations import Activation
from hybrid._core.formats import Format
from hybrid._core.layouts import is_aligned
from hybrid._core.memory import empty_matrix, empty_vector
from hybrid.triton_kernels.launch import Launcher, multiple
from hybrid.triton_kernels.quant import transposing as kernels
from hybrid.triton_kernels.quant.transposing import SPANS, TOKENS, Parts

from .activations import ACTIVATIONS
from .layouts import Matrices
from .quantization import PLANS, blocks_of

_GATHERED_BAND = 256  # columns, which stay in L2 while each token is read for each of its experts
_PARTS = 8  # see `dactivation_kernel`


def _parts(parts: tuple[Any, ...]) -> Parts:
    return tuple.__new__(Parts, parts[:2])  # in half the host time


@cache
def _plan_blocks(device: int, dtype: torch.dtype) -> Launcher:
    return Launcher(kernels.token_blocks_kernel, None)


def token_blocks(cu_seqlens: Tensor, rows: int, count: int) -> tuple[Tensor, Tensor]:
    groups = cu_seqlens.shape[0] - 1
    offsets = empty_vector(cu_seqlens, groups + 1, torch.int32)
    spans = empty_matrix(cu_seqlens, count, 2, torch.int32)
    launch = _plan_blocks(cu_seqlens.get_device(), cu_seqlens.dtype)
    programs = max(-(-count // SPANS.value), 1)  # Triton's cdiv takes a microsecond
    launch(programs, cu_seqlens, offsets, spans, groups, cu_seqlens.stride(0), rows, count)
    return offsets, spans


@lru_cache(PLANS)
def _plan_transposing(
    device: int, x: Matrices, format: Format, by_rows: bool, gathers: bool, ragged: bool
) -> tuple[Launcher, int]:
    width = TOKENS.value if by_rows else 64
    across = cdiv(x.shape[1], width)
    band = _GATHERED_BAND // width if gathers else max(across, 1)
    launcher = Launcher(
        kernels.transposing_kernel,
        None,
        band,
        x.layout(),
        blocks_of(format),
        width,
        aligned={"data", "x"} if x.aligned else {"data"},
        num_warps=width // 32,
        launch_pdl=True,
    )
    return launcher, cdiv(across, band) * band


def quantize_transposed(
    x: Tensor, format: Format, index: Tensor | None, spans: Tensor | None, by_rows: Any, out: Any
) -> None:
    rows, cols = x.shape
    kinds = bool(by_rows), index is not None, spans is not None
    launch, across = _plan_transposing(x.get_device(), Matrices.of(x, (0, cols)), format, *kinds)
    count, rows = out[0].shape[1] // TOKENS.value, rows if index is None else index.shape[0]
    launch(count * across, x, index, spans, by_rows and _parts(by_rows), _parts(out), rows, count)


@lru_cache(PLANS)
def _plan_dactivation(
    device: int, width: int, activation: Activation, format: Format, *kinds: Any
) -> Launcher:
    return Launcher(
        kernels.dactivation_kernel,
        None,
        multiple(width, 8),
        blocks_of(format),
        ACTIVATIONS[activation.name],
        1 + activation.gated,
        _PARTS,
        aligned={"data", "grad", "preact"},
        num_warps=4,
        maxnreg=96,  # five CTAs on an SM gain more than a few spills cost
        launch_pdl=True,
    )


def quantize_dactivation(
    grad: Tensor,
    preact: Tensor,
    row_scale: Tensor | None,
    activation: Activation,
    format: Format,
    spans: Tensor | None,
    outputs: tuple[Any, Any, Any],
    row_sums: Tensor | None,
) -> None:
    """See `dactivation_kernel`. `grad` and the results are contiguous and aligned.

    Args:
        outputs: the gradient of `preact` by rows and transposed, and the activation transposed.
    """
    (rows, width), count = grad.shape, outputs[1][0].shape[1] // TOKENS.value
    if not (preact.is_contiguous() and is_aligned(preact)):  # as a saved-tensor hook may leave it
        preact = preact.clone(memory_format=torch.contiguous_format)
    row_scale = None if row_scale is None else row_scale.contiguous()
    kinds = (grad.dtype, preact.dtype, row_scale is not None and row_scale.dtype, spans is None)
    launch = _plan_dactivation(grad.get_device(), width, activation, format, *kinds)
    parts = map(_parts, outputs)
    programs = count * (width // TOKENS.value) * 2 * _PARTS
    launch(
        programs, kernels.Backward(grad, preact, row_scale), spans, *parts, row_sums, rows, count
    )
