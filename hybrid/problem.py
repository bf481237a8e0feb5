"""What the ops hand to a backend: a `Problem` (metadata, hashable) and its `Operands` (data).

A backend plans once per `Problem` and then launches with fresh `Operands` on every call. Tensors
arrive as the user passed them, never viewed or copied, so kernels take strides from the `Problem`.
"""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import torch

from .activations import Activation
from .formats import Format


class Epilogue(Enum):
    """What becomes of ``g = alpha * (a @ b)``."""

    LINEAR = "linear"  # out = g + beta * c + bias
    ACT = "act"  # out (optional) as LINEAR; postact = row_scale * act(out)
    DACT = "dact"  # z = beta * c; out = g * row_scale * act'(z); postact = row_scale * act(z)


class Grouping(Enum):
    """How the groups divide the operands."""

    BATCH = "batch"  # equal matrices; a dense GEMM is a batch of one
    VARLEN_M = "cu_seqlens_m"  # groups share a and the outputs, and own a range of rows
    VARLEN_K = "cu_seqlens_k"  # groups share a and b, and own a range of K
    MASKED = "masked_m"  # a batch in which each group uses only its first rows

    @property
    def ragged_rows(self) -> bool:
        """Whether the groups' row counts are on the device, so that rows may lie outside all."""
        return self in (Grouping.VARLEN_M, Grouping.MASKED)


@dataclass(frozen=True, slots=True)
class Matrix:
    """Element (g, i, j) is at ``g * group_stride + i * row_stride + j * col_stride``.

    `group_stride` is 0 where the groups share the matrix. Quantized elements have PyTorch's dtype
    for them here, and are uint8 in `Operands`. An fp4 matrix is described as the bytes that it is:
    its dtype is float4_e2m1fn_x2, and its extent along K is half the problem's.
    """

    dtype: torch.dtype
    rows: int
    cols: int
    group_stride: int
    row_stride: int
    col_stride: int
    aligned: bool  # the first element lies on a 16-byte boundary


@dataclass(frozen=True, slots=True)
class Vector:
    """Element i of group g is at ``g * group_stride + i * stride``; unused strides are 0."""

    dtype: torch.dtype
    group_stride: int
    stride: int


@dataclass(frozen=True, slots=True)
class Scales:
    """The scales of a quantized matrix.

    Attributes:
        matrix: one scale per block, in the format's raw dtype, and oriented like the matrix that it
            scales: for b, blocks of K by blocks of N. A dimension with one scale has stride 0.
        global_scale: indexed by group alone.
        swizzled: the operand is contiguous (groups, rm, rk, 32, 4, 4) bytes in the M32x4 layout,
            and `matrix` has the strides that it would have unswizzled. Only a CuTe backend is
            offered such a problem, which is the only kind whose plain `out` may be FP8.
    """

    format: Format
    matrix: Matrix
    global_scale: Vector | None = None
    swizzled: bool = False


@dataclass(frozen=True, slots=True)
class Problem:
    """A checked GEMM call. An optional field is None where the call lacks that tensor."""

    epilogue: Epilogue
    grouping: Grouping
    groups: int
    m: int  # rows of one output matrix: all groups' together under VARLEN_M
    n: int  # columns of a @ b
    k: int  # all groups' together under VARLEN_K
    a: Matrix  # with a_idx, its rows (VARLEN_M) or columns (VARLEN_K) are those before the gather
    b: Matrix
    out: Matrix | None  # gemm's result, gemm_act's preact or gemm_dact's dpreact
    activation: Activation
    sm_count: int  # the caller's, or the device's
    gate_interleave: int | None = None
    symmetric: bool = False
    c: Matrix | None = None  # gemm_dact's preact; None in the other ops if beta is the float 0
    postact: Matrix | None = None
    bias: Vector | None = None  # indexed by (group, column)
    row_scale: Vector | None = None  # indexed by (group, output row)
    alpha: Vector | None = None  # indexed by group alone; None for a float
    beta: Vector | None = None
    amax: Vector | None = None  # indexed by group alone
    # Index tensors are indexed by `stride` alone.
    extents: Vector | None = None  # cu_seqlens_m, cu_seqlens_k or masked_m
    a_idx: Vector | None = None
    group_order: Vector | None = None
    signals: Vector | None = None
    # The op allocated this output, uninitialised: the backend zeroes its rows outside every group.
    zero_out: bool = False
    zero_postact: bool = False
    allow_tf32: bool = False
    a_scales: Scales | None = None  # only with b_scales; under a_idx, gathered as a is
    b_scales: Scales | None = None
    # Of postact, or of out under DACT. The op allocated both, contiguous, and zeroed these scales
    # if rows are ragged. amax is that of the values before they are quantized.
    quantize_to: Scales | None = None

    @property
    def has_halves(self) -> bool:
        """Whether gate and up are the two halves of a matrix's columns."""
        return self.activation.gated and self.gate_interleave is None


class Operands(NamedTuple):
    """The values of one call, named as in `Problem`."""

    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor | None
    alpha: torch.Tensor | float = 1.0
    beta: torch.Tensor | float = 1.0
    c: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    postact: torch.Tensor | None = None
    row_scale: torch.Tensor | None = None
    # With DACT and row_scale: contiguous fp32, uninitialised; the backend writes every element.
    drow_scale: torch.Tensor | None = None
    amax: torch.Tensor | None = None
    extents: torch.Tensor | None = None
    a_idx: torch.Tensor | None = None
    group_order: torch.Tensor | None = None
    signals: torch.Tensor | None = None
    a_scales: torch.Tensor | None = None
    b_scales: torch.Tensor | None = None
    a_global: torch.Tensor | None = None
    b_global: torch.Tensor | None = None
    out_scales: torch.Tensor | None = None  # those of quantize_to
    out_global: torch.Tensor | None = None
