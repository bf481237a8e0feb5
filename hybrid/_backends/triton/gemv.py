"""Plans a layer's projections on very few tokens, as matrix-vector products."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from hybrid._core.activations import Activation
from hybrid._core.device import Device
from hybrid._core.formats import E4M3, Format
from hybrid._core.layouts import layouts_of, matrix_of
from hybrid._core.memory import empty_matrix
from hybrid._core.operands import Operands
from hybrid.triton_kernels.gemv import MAX_CHOICES, Args, Variant, gemv_kernel
from hybrid.triton_kernels.launch import VECTOR_BYTES, Launcher, multiple
from hybrid.triton_kernels.layout import Layout, Strides

from .activations import ACTIVATIONS
from .quantized_gemm import operand_format

_MAX_TILE_N = 8
_MAX_N = 2**18  # a grid's last dimension is under 2^16


class Config(NamedTuple):
    tile_n: int
    warps: int
    prefetched: int  # bytes of each weight row
    stages: int = 1


def _chunk(format: Format | None) -> int:
    """How many values a thread takes from a weight row at once."""
    if format is None:
        return VECTOR_BYTES // 2
    values = VECTOR_BYTES * format.element.per_byte
    return min(values, format.block_k or values)


def _k(w: Tensor, format: Format | None) -> int:
    return w.shape[-1] * (format.element.per_byte if format else 1)


def takes(
    x: Tensor,
    weights: list[tuple[Tensor, Format | None]],
    x_format: Format | None,
    top_k: int,
) -> bool:
    """Whether the kernel can run a layer with these weights, each beside its format."""
    return (
        x.itemsize == 2
        and 0 < top_k <= MAX_CHOICES.value
        and (x_format is None or (x_format.element is E4M3 and not x_format.spans_rows))
        and matrix_of(x).tma_addressable(True)
        and all(
            w.numel()
            and matrix_of(w).tma_addressable(True)
            and _k(w, format) % _chunk(format) == w.shape[-2] % _MAX_TILE_N == 0
            and w.shape[-2] < _MAX_N
            for w, format in weights
        )
    )


def _config(rows: int, n: int, chunks: int, combines: bool, device: Device) -> Config:
    """For `rows` results of `n` weight rows, each `chunks` long over all its choices."""
    return Config(8, 4 if combines else 2, 0)


def plan(
    example: Args,
    format: Format | None,
    x_format: Format | None,
    activation: Activation,
    interleave: int | None,
    combines: bool,
    device: Device,
) -> Callable[..., Tensor]:
    """``run(*args) -> out``, for any number of tokens. The example's x may have no rows.

    The launch that `combines` must directly follow the one that does not.
    """
    x, w, scales, global_scale, bias, ids, weights = example
    top_k, experts = (1, 1) if ids is None else (ids.shape[1], len(w))
    n, k, chunk = w.shape[-2], _k(w, format), _chunk(format)
    units = n // 2 if activation.gated else n
    rows_per_x, choices = (1, top_k) if combines else (top_k, 1)
    config = _config(rows_per_x, n, choices * k // chunk, combines, device)
    variant = Variant(
        config.tile_n,
        32 * config.warps,
        chunk,
        combines,
        activation.gated,
        interleave if activation.gated else None,
        operand_format(format, in_words=False),
        x_format and x_format.scale.name,
        x_format and x_format.block_k,
        config.stages,
        combines or config.prefetched > 0,
    )
    m = layouts_of(Operands(x, w, None, bias=bias, b_scales=scales, b_global=global_scale))

    def aligned(matrix: Any, cols: int) -> Layout:
        steps = (matrix.group_stride, matrix.row_stride)
        vector = VECTOR_BYTES // matrix.dtype.itemsize
        return Layout(
            matrix.rows, cols, *(multiple(step, vector) for step in steps), tl.constexpr(1)
        )

    layouts = Args(
        aligned(m.a._replace(row_stride=k) if combines else m.a, k),
        aligned(m.b, k),
        m.b_scales and Layout(*m.b_scales[1:6]),
        *(v and Strides(v.group_stride, v.col_stride) for v in (m.b_global, m.bias)),
        *(None if t is None else Strides(*t.stride()) for t in (ids, weights)),
    )
    prefetched = min(config.prefetched, w.shape[-1] * w.itemsize) // VECTOR_BYTES * VECTOR_BYTES
    launcher = cache(
        lambda tokens: Launcher(
            gemv_kernel,
            (rows_per_x, tokens, units // variant.tile_units),
            layouts,
            experts,
            top_k,
            units,
            prefetched,
            variant,
            ACTIVATIONS[activation.name],
            aligned={"x", "w"},
            num_warps=config.warps,
            num_stages=1,
            launch_pdl=True,
            maxnreg=None if format else 32 + 5 * config.tile_n,
        )
    )

    def run(*tensors: Any) -> Tensor:
        args = Args._make(tensors)
        tokens = args.x.shape[0] // choices
        out = empty_matrix(args.x, tokens * rows_per_x, units, args.x.dtype)
        launcher(tokens)(args, out)
        return out

    return run
