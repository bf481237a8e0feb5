"""Tensors, and those of a `Problem`, described as the Triton kernels take them."""

import math
from typing import NamedTuple

import torch

from hybrid._core.operands import OPERANDS
from hybrid._core.problem import Matrix, Problem
from hybrid.triton_kernels.launch import VECTOR_BYTES
from hybrid.triton_kernels.layout import Layout, Strides, matrix_layout


class Matrices(NamedTuple):
    """What a plan depends on, of a matrix or a batch of them."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool

    @staticmethod
    def of(x: torch.Tensor, shape: tuple[int, ...] | None = None) -> "Matrices":
        """`shape` is the tensor's, less any extent that is a run-time argument."""
        fields = x.dtype, shape or x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES == 0
        return tuple.__new__(Matrices, fields)  # in half the host time

    @property
    def batch(self) -> int:
        return math.prod(self.shape[:-2])

    @property
    def column_major(self) -> bool:
        return self.strides[-1] != 1 and self.strides[-2] == 1

    def steps(self) -> tuple[int, int, int, int, int]:
        """The fields of a `Layout`."""
        (rows, cols), (row_stride, col_stride) = self.shape[-2:], self.strides[-2:]
        return rows, cols, self.strides[0] if self.batch > 1 else 0, row_stride, col_stride

    def layout(self, vector: int | None = None) -> Layout:
        """For accesses of `vector` elements, by default 16 bytes of them."""
        itemsize = VECTOR_BYTES // vector if vector else self.dtype.itemsize
        return matrix_layout(*self.steps(), itemsize)


def layout_of(matrix: Matrix | None) -> Layout | None:
    if matrix is None:
        return None
    strides = (matrix.group_stride, matrix.row_stride, matrix.col_stride)
    return matrix_layout(matrix.rows, matrix.cols, *strides, matrix.dtype.itemsize)


def kernel_layout(problem: Problem, name: str) -> Layout | Strides | None:
    """How the GEMM kernel addresses a plain operand. The up half of a pair needs no layout."""
    matrix = None if name.endswith("_up") else getattr(problem.layouts, name)
    if matrix is None or len(OPERANDS[name].axes) == 2:
        return layout_of(matrix)
    return Strides(matrix.group_stride, matrix.col_stride)


def stride_of(indices: Matrix | None) -> int:
    return 0 if indices is None else indices.col_stride


def aligned_matrices(problem: Problem) -> set[str]:
    """The names of the matrices that start on a 16-byte boundary."""
    layouts = problem.layouts._asdict().items()
    return {name for name, x in layouts if x and x.aligned and len(OPERANDS[name].axes) == 2}
