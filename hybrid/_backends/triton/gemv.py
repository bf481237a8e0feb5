"""Plans a layer's projections on very few tokens, as matrix-vector products."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from hybrid._core import device as devices
from hybrid._core.activations import Activation
from hybrid._core.formats import E4M3, Format, format_of
from hybrid._core.layouts import layouts_of, matrix_of
from hybrid._core.memory import empty_matrix
from hybrid._core.operands import Operands, extra_operand
from hybrid._core.problem import Matrix
from hybrid.triton_kernels.gemv import MAX_CHOICES, TILE_N, Args, Variant, gemv_kernel
from hybrid.triton_kernels.launch import VECTOR_BYTES, Launcher, multiple
from hybrid.triton_kernels.layout import Layout, Strides

from .activations import ACTIVATIONS
from .quantized_gemm import operand_format

_MAX_N = 2**19 - 8  # a grid's last dimension is under 2^16


class Projection(NamedTuple):
    """Example tensors and their formats. Where it `combines`, x only gives a dtype and a device."""

    args: Args
    w_format: Format | None
    x_format: Format | None
    activation: Activation
    interleave: int | None
    combines: bool
    pair: bool = False  # `args` has the gate half, and a call also passes the up half

    @property
    def top_k(self) -> int:
        return 1 if self.args.ids is None else self.args.ids.shape[1]

    @property
    def n(self) -> int:
        return self.args.w.shape[-2] * (2 if self.pair else 1)

    @property
    def k(self) -> int:
        return self.args.w.shape[-1] * (self.w_format.element.per_byte if self.w_format else 1)

    @property
    def format(self) -> Format | None:
        """The weight's, with int4's own group and type of scale."""
        return self.w_format and format_of(self.w_format.name, self.k, self.args.scales)

    @property
    def chunk(self) -> int:
        """How many values a thread takes from a weight row at once."""
        if self.w_format is None:
            return VECTOR_BYTES // self.args.w.itemsize
        values = VECTOR_BYTES * self.w_format.element.per_byte
        return min(values, self.w_format.block_k or values)


def takes(p: Projection) -> bool:
    return (
        p.args.x.itemsize == 2
        and 0 < p.top_k <= MAX_CHOICES.value
        and (p.x_format is None or (p.x_format.element is E4M3 and not p.x_format.spans_rows))
        and all(matrix_of(t).tma_addressable(True) for t in (p.args.x, p.args.w))
        and p.k > 0
        and 0 < p.n <= _MAX_N
        and p.k % p.chunk == p.n % TILE_N.value == 0
    )


def _warps(programs: int, chunks: int, sm_count: int) -> int:
    """Enough to fill the GPU with one token, and to take a program's chunks in a few steps."""
    if chunks <= 32 or (chunks <= 128 and programs >= 10 * sm_count):
        return 1
    return 8 if chunks > 128 and programs < 2 * sm_count else 4


def _aligned_layout(matrix: Matrix, k: int) -> Layout:
    vector = VECTOR_BYTES // matrix.dtype.itemsize
    group_stride, row_stride = (
        multiple(s, vector) for s in (matrix.group_stride, matrix.row_stride)
    )
    return Layout(matrix.rows, k, group_stride, row_stride, tl.constexpr(1))


def _layouts(p: Projection) -> Args:
    x, w, scales, extra, bias, ids, weights, expert_map = p.args
    m = layouts_of(Operands(x, w, None, bias=bias, b_scales=scales, **extra_operand(extra)))
    global_scale, bias = (v and Strides(v.group_stride, v.col_stride) for v in (m.b_global, m.bias))
    return Args(
        _aligned_layout(m.a._replace(row_stride=p.k) if p.combines else m.a, p.k),
        _aligned_layout(m.b, p.k),
        m.b_scales and Layout(*m.b_scales[1:6]),
        Layout(*m.b_zeros[1:6]) if m.b_zeros else global_scale,
        bias,
        None if ids is None else Strides(*ids.stride()),
        None if weights is None else Strides(*weights.stride()),
        None if expert_map is None else Layout(1, len(expert_map), 0, 0, expert_map.stride(0)),
    )


def plan(p: Projection) -> Callable[..., Tensor]:
    """For any number of tokens. One that `combines` must directly follow one that does not."""
    # How many rows a token has in the result, and in x.
    out_rows, x_rows = (1, p.top_k) if p.combines else (p.top_k, 1)
    tiles, units = p.n // TILE_N.value, p.n // (2 if p.activation.gated else 1)
    sm_count = devices.describe(p.args.x.device).sm_count
    warps = _warps(out_rows * tiles, x_rows * p.k // p.chunk, sm_count)
    variant = Variant(
        32 * warps,
        p.chunk,
        p.combines,
        p.activation.gated,
        p.interleave if p.activation.gated else None,
        operand_format(p.format, in_words=False),
        p.x_format.scale.name if p.x_format else None,
        p.x_format.block_k if p.x_format else None,
        p.pair,
    )
    experts = 1 if p.args.ids is None else len(p.args.w)
    trailing = _layouts(p), experts, p.top_k, units, variant, ACTIVATIONS[p.activation.name]

    @cache
    def launcher(tokens: int) -> Launcher:
        return Launcher(
            gemv_kernel,
            (out_rows, tokens, tiles),
            *trailing,
            aligned={"x", "w"},
            num_warps=warps,
            num_stages=1,
            launch_pdl=True,
        )

    def run(args: Args, up: Args | None = None, out: Tensor | None = None) -> Tensor:
        tokens = args.x.shape[0] // x_rows
        if out is None:
            out = empty_matrix(args.x, tokens * out_rows, units, args.x.dtype)
        launcher(tokens)(args, up, out)
        return out

    return run
