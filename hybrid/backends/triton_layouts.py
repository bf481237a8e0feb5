"""A `Problem`'s tensors, described as the Triton kernels take them."""

from ..problem import Matrix, Problem, Vector
from ..triton_kernels.layout import Layout, Strides, matrix_layout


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
