"""Tensors, and those of a `Problem`, described as the Triton kernels take them."""

import math
from typing import NamedTuple

import torch

from ..problem import Matrix, Problem, Vector
from ..triton_kernels.launch import VECTOR_BYTES
from ..triton_kernels.layout import Layout, Strides, matrix_layout


class Matrices(NamedTuple):
    """What a plan depends on, of a matrix or a batch of them."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool

    @classmethod
    def of(cls, x: torch.Tensor) -> "Matrices":
        return cls(x.dtype, x.shape, x.stride(), x.data_ptr() % VECTOR_BYTES == 0)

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


def strides_of(vector: Vector | None) -> Strides | None:
    return None if vector is None else Strides(vector.group_stride, vector.stride)


def stride_of(indices: Vector | None) -> int:
    return 0 if indices is None else indices.stride


def aligned_matrices(problem: Problem) -> set[str]:
    """The names of the matrices that start on a 16-byte boundary."""
    matrices = {name: getattr(problem, name) for name in ("a", "b", "c", "out", "postact")}
    for name in ("a_scales", "b_scales"):
        matrices[name] = getattr(problem, name) and getattr(problem, name).matrix
    return {name for name, matrix in matrices.items() if matrix and matrix.aligned}
