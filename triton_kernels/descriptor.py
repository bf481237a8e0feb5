"""TMA loads and stores, through tensor descriptors that the host encodes at each launch.

A descriptor is 3-D: (batch, strided dimension, contiguous dimension). Each copy moves one box of
one matrix. Out-of-bounds elements load as zero, and are not stored.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Descriptor(TensorDescriptor):
    """Triton's descriptor, for a tensor whose alignment and strides the plan has checked."""

    def __post_init__(self) -> None:
        """Skips Triton's checks, which would cost microseconds in every launch."""


@triton.jit
def _matrix(descriptor: tl.tensor_descriptor, group: tl.tensor) -> tl.tensor:
    """A group's batch coordinate. A matrix that all groups share has a batch size of 1."""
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
    tile = box.reshape(box.shape[1], box.shape[2])
    return tile.T if COLUMN_MAJOR else tile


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
