"""`Problem`: a checked GEMM call as metadata, which is all that a backend plans from.

At launch, a tensor only supplies the address of its first element. The problem says how to read it.
"""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .activations import Activation
from .formats import Format
from .operands import OPERANDS, Operands

TMA_ALIGNMENT = 16  # bytes, of a matrix's first element and of its strides
# By the result's dtype. Tensor cores truncate, and lose up to 3e-9 of a sum for each of its terms.
_LONG_K = {torch.float32: 2**15, torch.float16: 2**16, torch.bfloat16: 2**19}

# What may change between the launches of one plan: M, K, and a's extent before a gather.
Sizes = tuple[int, int, int]


def table_size(groups: int) -> int:
    """The int32 elements of a schedule table, which triton_kernels/schedule.py describes."""
    return 4 + 12 * groups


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


class Matrix(NamedTuple):
    """An operand's layout: element (g, i, j) is at g·group_stride + i·row_stride + j·col_stride.

    A vector is one row, and a number for each group is 1 × 1. `group_stride` is 0 where the groups
    share the matrix. Quantized elements have PyTorch's dtype for them here, though their tensor is
    uint8. An FP4 matrix is described as its bytes, so its extent along K is half the problem's.
    """

    dtype: torch.dtype
    rows: int
    cols: int
    group_stride: int
    row_stride: int
    col_stride: int
    aligned: bool = True  # the first element lies on a 16-byte boundary
    padded: bool = False  # the gap after each line holds nothing, and may be written

    @property
    def transposed(self) -> "Matrix":
        dtype, rows, cols, group_stride, row_stride, col_stride, aligned, padded = self
        return Matrix(dtype, cols, rows, group_stride, col_stride, row_stride, aligned, padded)

    def pitch(self, row_major: bool) -> int:
        """The bytes from one row to the next, or else from one column to the next."""
        return (self.row_stride if row_major else self.col_stride) * self.dtype.itemsize

    def tma_addressable(self, row_major: bool) -> bool:
        """Whether it has contiguous rows (or columns) that all start on 16-byte boundaries."""
        lines = self if row_major else self.transposed
        pitch, group_pitch = self.pitch(row_major), self.group_stride * self.dtype.itemsize
        return (
            self.aligned
            and (lines.col_stride == 1 or lines.cols == 1)
            and pitch % TMA_ALIGNMENT == group_pitch % TMA_ALIGNMENT == 0
            and 0 < pitch < 2**32
            and group_pitch < 2**40
        )

    def view(self, tensor: Tensor, groups: int) -> Tensor:
        """`tensor`'s memory as (groups, rows, cols)."""
        strides = (self.group_stride, self.row_stride, self.col_stride)
        return tensor.as_strided((groups, self.rows, self.cols), strides)


@dataclass(frozen=True, slots=True)
class Problem:
    """A checked GEMM call.

    Attributes:
        m, n, k: of one product. M under VARLEN_M, and K under VARLEN_K, is all groups' together.
        layouts: a `Matrix` for each operand that is a tensor. With a_idx, a's is that before the
            gather. There is none for a `c` that a beta of 0 leaves unread.
        sm_count: the caller's, or the device's.
        expected_m: a hint of each group's live rows, for estimates of time and nothing else.
        batch_invariant: no choice that changes the bits of a row may depend on M.
        b_blocks_along_n: not along K, as in a gradient through a quantized weight. No backend
            takes that, so b is dequantized first.
        e8m0_scales: a and b have blocks of 128 whose scales were stored as powers of two.
        zero_padding: the results whose rows outside every group the backend must zero.
        quantize_to: the format of `quantized_result`. amax is taken before quantization.
        result_dtype: that of a result before it is quantized.
        swizzled_scales: those of a and b are contiguous (groups, rm, rk, 32, 4, 4) bytes in the
            M32x4 order, though `layouts` has them unswizzled. Only then may a plain `out` be FP8.
    """

    epilogue: Epilogue
    grouping: Grouping
    groups: int
    m: int
    n: int
    k: int
    layouts: Operands
    activation: Activation
    sm_count: int
    gate_interleave: int | None = None
    symmetric: bool = False
    zero_padding: tuple[str, ...] = ()
    allow_tf32: bool = False
    a_format: Format | None = None  # only with b_format
    b_format: Format | None = None
    quantize_to: Format | None = None
    result_dtype: torch.dtype = torch.bfloat16
    swizzled_scales: bool = False
    expected_m: int | None = None
    b_blocks_along_n: bool = False
    e8m0_scales: bool = False
    batch_invariant: bool = False

    @property
    def has_halves(self) -> bool:
        """Whether gate and up are the two halves of a matrix's columns."""
        return self.activation.gated and self.gate_interleave is None

    @property
    def long_sum(self) -> bool:
        """Whether K is so long that the error of one accumulator would show in the result.

        The bound is PyTorch's error, which is less where it splits K to fill the GPU.
        """
        if self.b_format:
            return False
        dtype = (self.layouts.out or self.layouts.postact).dtype
        small = self.batch_invariant or self.m * self.n < self.sm_count * 128 * 128
        return self.k > (4096 if small and dtype is torch.float32 else _LONG_K.get(dtype, self.k))

    @property
    def quantized_result(self) -> str:
        """The operand that quantize_to and amax apply to."""
        return "out" if self.epilogue is Epilogue.DACT else "postact"

    @property
    def sizes(self) -> Sizes:
        a = self.layouts.a
        return self.m, self.k, a.cols if self.grouping is Grouping.VARLEN_K else a.rows

    @property
    def likely(self) -> "Problem":
        """For estimates: M counts the rows that are expected to be live, not the room for them."""
        if self.expected_m is None:
            return self
        rows = max(self.expected_m, 1) * (self.groups if self.grouping is Grouping.VARLEN_M else 1)
        return replace(self, m=rows) if rows < self.m else replace(self, expected_m=None)

    def with_layouts(self, **layouts: Any) -> "Problem":
        return replace(self, layouts=self.layouts._replace(**layouts))

    def resized(self, sizes: Sizes) -> "Problem":
        """The same call, with the same strides, on another number of tokens."""
        if sizes == self.sizes:
            return self
        m, k, source = sizes
        axis, extent = ("k", k) if k != self.k or self.grouping is Grouping.VARLEN_K else ("m", m)
        gathered = self.layouts.a_idx is not None
        formats = {"a_scales": self.a_format, "out_scales": self.quantize_to}
        layouts = {"a_idx": self.layouts.a_idx._replace(cols=extent)} if gathered else {}
        for name, layout in self.layouts._asdict().items():
            axes = OPERANDS[name].axes
            if layout is None or axis not in axes:
                continue
            size = source if gathered and name in ("a", "a_scales") else extent
            if format := formats.get(name):
                size = format.scale_shape(size, k)[0]
                if layout.rows == 1 < size:  # one row has stride 0. A layer's scales are contiguous
                    layout = layout._replace(row_stride=layout.cols)
            layouts[name] = layout._replace(**{"cols" if axes[-1] == axis else "rows": size})
        return replace(self, m=m, k=k, layouts=self.layouts._replace(**layouts))
