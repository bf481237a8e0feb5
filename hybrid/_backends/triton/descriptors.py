"""Which matrices of a `Problem` the Triton GEMM can move by TMA, and their descriptors."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hybrid._core.device import Device
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Matrix, Problem
from hybrid.triton_kernels.descriptor import Descriptor
from hybrid.triton_kernels.gemm.variant import Variant
from hybrid.triton_kernels.launch import VECTOR_BYTES


class Transport(NamedTuple):
    """What a launch moves by TMA."""

    loads: bool = False  # a and b
    store_n: int = 0  # the columns of the result in one store; 0 if it goes through pointers


POINTERS = Transport()
# Blackwell's drivers may encode a smaller tensor so that TMA reads past it. Triton 3.6 does not
# mend that, and later ones only for some drivers (triton-lang/triton#10442 and #11011).
_BACKING_BYTES = 128 << 10


def is_column_major(matrix: Matrix) -> bool:
    return matrix.col_stride != 1


def _lines(matrix: Matrix) -> Matrix:
    """The matrix with its contiguous lines as rows."""
    return matrix.transposed if is_column_major(matrix) else matrix


def _is_addressable(matrix: Matrix, groups: int, device: Device) -> bool:
    lines = _lines(matrix)
    span = (groups - 1) * lines.group_stride + (lines.rows - 1) * lines.row_stride + lines.cols
    if device.capability >= (10, 0) and span * lines.dtype.itemsize < _BACKING_BYTES:
        return False
    overlap = lines.row_stride < lines.cols
    return lines.tma_addressable(True) and lines.rows * lines.cols > 0 and not overlap


def can_load(problem: Problem, device: Device) -> bool:
    """Whether each tile of a and of b is a box that TMA can fetch."""
    # Unless they alternate, a tile's gates and ups are gathered from separate runs of b's columns.
    paired = problem.activation.gated and problem.epilogue is not Epilogue.DACT
    return (
        device.kind == "cuda"
        and device.capability >= (9, 0)
        and problem.grouping is Grouping.BATCH
        and problem.b_format is None
        and problem.layouts.a.dtype.itemsize == 2
        and (not paired or problem.gate_interleave == 1)
        and _is_addressable(problem.layouts.a, problem.groups, device)
        and _is_addressable(problem.layouts.b, problem.groups, device)
    )


def can_store(problem: Problem, device: Device) -> bool:
    """Whether the epilogue moves no matrix but the result, and TMA can write that.

    Any other would change layout in shared memory, where the stages leave no room for it.
    """
    out = problem.layouts.out
    return (
        out is not None
        and problem.epilogue is Epilogue.LINEAR
        and problem.layouts.c is None
        and not problem.symmetric
        and not is_column_major(out)
        and out.cols * out.dtype.itemsize % VECTOR_BYTES == 0  # it writes whole pieces
        and _is_addressable(out, problem.groups, device)
    )


def _describer(matrix: Matrix, groups: int, rows: int, cols: int) -> Callable[[Any], Descriptor]:
    """Describes tensors that are laid out as `matrix`, for tiles of `rows` by `cols`."""
    lines = _lines(matrix)
    shape = [groups if lines.group_stride else 1, lines.rows, lines.cols]
    group_stride = lines.group_stride or lines.rows * lines.row_stride
    strides = [group_stride, lines.row_stride, lines.col_stride]
    box = [1, cols, rows] if is_column_major(matrix) else [1, rows, cols]
    return lambda tensor: Descriptor(tensor, shape, strides, box)


def plan_descriptors(
    problem: Problem, variant: Variant, transport: Transport
) -> Callable[[Operands], tuple[Descriptor | None, ...]]:
    """Gives the descriptors of a, b and out, with None for each that goes through pointers."""
    if not transport.loads:
        return lambda o: (None, None, None)
    a = _describer(problem.layouts.a, problem.groups, variant.tile_m, variant.tile_k)
    b = _describer(problem.layouts.b, problem.groups, variant.tile_k, variant.tile_n)
    if not (problem.layouts.out and transport.store_n):
        return lambda o: (a(o.a), b(o.b), None)
    out = _describer(problem.layouts.out, problem.groups, variant.tile_m, transport.store_n)
    return lambda o: (a(o.a), b(o.b), out(o.out))
