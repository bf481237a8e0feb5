"""What the quantizing and dequantizing kernels share: the format, and the split into tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Blocks(NamedTuple):
    """A format, as compile-time constants. A block size of 0 stands for the whole extent."""

    element: Any
    scale: Any
    largest_element: Any
    largest_scale: Any
    rows: Any
    k: Any


class Tiling(NamedTuple):
    """One program per tile, with K varying fastest. The tile's shape is a compile-time constant."""

    down: Any  # the number of tiles along the rows
    across: Any  # and along K
    rows: Any
    k: Any


@triton.jit
def locate(program: tl.tensor, tiling: Tiling) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's matrix, and its tile's index down and across it."""
    program = program.to(tl.uint32)
    strip = program // tl.cast(tiling.across, tl.uint32)
    matrix = strip // tl.cast(tiling.down, tl.uint32)
    return (
        matrix.to(tl.int32),
        strip.to(tl.int32) - matrix.to(tl.int32) * tiling.down,
        program.to(tl.int32) - strip.to(tl.int32) * tiling.across,
    )
