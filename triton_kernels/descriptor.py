"""How kernels address matrices by TMA, through descriptors that the host encodes at each launch.

A descriptor sees its tensor as (matrices, lines, elements of a line), and moves one box of one
matrix at a time. It reads zeros outside the tensor, and writes nothing there.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Descriptor(TensorDescriptor):
    """Triton's descriptor, for a tensor that a plan has already found TMA able to address."""

    def __post_init__(self) -> None:
        """Skips Triton's checks, which would cost microseconds in every launch."""


@triton.jit
def _matrix(descriptor: tl.tensor_descriptor, group: tl.tensor) -> tl.tensor:
    """Groups that share a matrix have a descriptor of just that one."""
    return tl.minimum(group, descriptor.shape[0] - 1)


@triton.jit
def load_box(
    descriptor: tl.tensor_descriptor,
    group: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    COLUMN_MAJOR: tl.constexpr,
) -> tl.tensor:
    """The tile that starts at (`row`, `col`) in one group's matrix."""
    matrix = _matrix(descriptor, group)
    box = descriptor.load([matrix, col, row] if COLUMN_MAJOR else [matrix, row, col])
    lines = box.reshape(box.shape[1], box.shape[2])
    return lines.T if COLUMN_MAJOR else lines


@triton.jit
def store_box(
    descriptor: tl.tensor_descriptor,
    group: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    tile: tl.tensor,
) -> None:
    """Stores a tile at (`row`, `col`) in one group's row-major matrix."""
    box = tile.to(descriptor.dtype).reshape(1, tile.shape[0], tile.shape[1])
    descriptor.store([_matrix(descriptor, group), row, col], box)
