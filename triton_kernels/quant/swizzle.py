"""Moves one-byte scales between row-major order and M32x4, the order of Blackwell's MMAs.

M32x4 is made of atoms of 128 rows by 4 columns, in row-major order. In an atom's 512 bytes, scale
(r, c) is at (r % 32) * 16 + (r // 32) * 4 + c. A strip is a row of atoms.
"""

import triton
import triton.language as tl

from ..layout import Layout, tile_pointers
from .tiles import Tiling, locate


@triton.jit
def _offset(offsets: tl.tensor, stride: tl.tensor, group: tl.tensor, rows: tl.tensor) -> tl.tensor:
    offset = tl.load(offsets + tl.cast(group, tl.int64) * stride)
    return tl.minimum(tl.maximum(offset, 0), rows).to(tl.int32)


@triton.jit
def _rows_of_strip(
    offsets: tl.tensor, stride: tl.tensor, groups: tl.tensor, rows: tl.tensor, strip: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A strip's first row and its group's end. Group g starts at strip offsets[g] // 128 + g."""
    low = 0
    high = groups
    while high - low > 1:
        middle = (low + high) // 2
        started = _offset(offsets, stride, middle, rows) // 128 + middle <= strip
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle)
    start = _offset(offsets, stride, low, rows)
    within = strip - (start // 128 + low)
    return start + within * 128, tl.where(within < 0, 0, _offset(offsets, stride, low + 1, rows))


@triton.jit
def swizzle_kernel(
    plain: tl.tensor,
    swizzled: tl.tensor,
    offsets: tl.tensor,
    layout: Layout,
    offsets_stride: tl.tensor,
    groups: tl.tensor,
    tiling: Tiling,
    INVERSE: tl.constexpr,
) -> None:
    """A tile is part of one strip. `offsets` is cu_seqlens_m, or None."""
    matrix, strip, across = locate(tl.program_id(0), tiling)
    first, end = strip * 128, layout.rows
    if offsets is not None:
        first, end = _rows_of_strip(offsets, offsets_stride, groups, layout.rows, strip)
    rows = first + tl.arange(0, 128)
    cols = across * tiling.k + tl.arange(0, tiling.k)
    plain = tile_pointers(plain, layout, matrix, rows, cols)
    live = (rows < end)[:, None] & (cols < layout.cols)[None, :]

    strip_bytes = tl.cdiv(layout.cols, 4).to(tl.int64) * 512
    index = across.to(tl.int64) * (128 * tiling.k) + tl.arange(0, 128 * tiling.k)
    swizzled += (matrix * tiling.down + strip) * strip_bytes + index
    # (r // 32, r % 32, atom, c) and (atom, r % 32, r // 32, c) differ by one swap.
    if INVERSE:
        atoms = tl.reshape(tl.load(swizzled, index < strip_bytes), (tiling.k // 4, 32, 4, 4))
        tl.store(plain, tl.reshape(tl.permute(atoms, (2, 1, 0, 3)), (128, tiling.k)), live)
    else:
        tile = tl.reshape(tl.load(plain, live, other=0), (4, 32, tiling.k // 4, 4))
        atoms = tl.reshape(tl.permute(tile, (2, 1, 0, 3)), (128 * tiling.k,))
        tl.store(swizzled, atoms, index < strip_bytes)
