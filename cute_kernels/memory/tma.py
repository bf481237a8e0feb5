"""TMA copies of a tile between global and shared memory.

Groups that end at run-time rows need no descriptor update. The descriptor's row dimension is a
window of fixed length, and an extra dimension with the same stride slides that window until it ends
where the group does, so the hardware clips there. That leaves every address too high by the
window's length. A store subtracts it from its base address. A load needs a mapped base, so it adds
one more dimension whose offset wraps around 2⁶⁴.

The bounds of those dimensions are the least that hold every coordinate in use. With looser ones,
Blackwell's TMA has been seen to read past the allocation (Dao-AILab/quack#201).
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int16, Int32, Int64, Uint8, cute
from cutlass.experimental.cuda import (
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from ..dsl import ptx
from ..dsl.control_flow import clamp, when, where
from ..params import Extent
from ..schedulers.maps import ceil_div
from ..variant import FP4_PAIR, FP8, FP8_E5M2
from .layout import SmemLayout

DTYPES = {FP8: Float8E4M3FN, "bfloat16": BFloat16, "float16": Float16, "float32": Float32}
DTYPES |= {FP8_E5M2: Uint8, FP4_PAIR: Uint8, "uint8": Uint8}
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}
_WHOLE_LINE, _NEXT_LINE = TensorMapL2Promotion.l2_128b, TensorMapL2Promotion.l2_256b
_SMALL_BOX = 32
_BACKING_BYTES = 128 << 10
_WRAPPING_WINDOW = 2**30
_WRAP = 2**64 // _WRAPPING_WINDOW


class Coord(NamedTuple):
    """The coordinates of a tile's first element in its matrix."""

    row: Any
    col: Any
    group: Any
    end: Any = None  # where a ragged outer dimension ends
    edge: Any = None  # where the copy's `overhang` dimension ends
    half: Any = None  # which half of the columns, in a copy that is `one_half`


def load_box(descriptor: Any, at: list[Any], to: Any, barrier: Any, mask: Any = None) -> None:
    """Loads the box at Int32 coordinates `at` into this CTA, or into every CTA of `mask`."""
    inputs = [Int32(to), descriptor, Int32(barrier), *at]
    form, tail = "", ""
    if mask is not None:
        form, tail = ".multicast::cluster", f", ${len(inputs)}"
        inputs.append(Int16(mask))
    text = (
        f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        f"{form} [$0], [$1, {ptx.operands(3, len(at))}], [$2]{tail};"
    )
    ptx.asm(text, *inputs)


def limit_to_backing(descriptor: Any, backed: Any) -> None:
    """On the host, for Blackwell. `backed` bytes are sure to be mapped, from the base address on.

    With bit 85 set, TMA may touch any of the first 128 KiB. Drivers set it from the dimensions,
    which overstate a small strided or ragged matrix (triton-lang/triton#10442 and #11011).
    """
    words = descriptor.get_ptr().toint()
    word = cute.make_tensor(cute.make_ptr(Int64, words + 8, assumed_align=8), cute.make_layout(1))
    word[0] = word[0] & where(Int64(backed) < _BACKING_BYTES, ~(1 << 21), -1, Int64)


@dataclass(frozen=True)
class TmaCopy:
    """The TMA copy of one matrix: its descriptor, and the boxes that make up a tile.

    TMA takes several times longer to fill a line with zeros than to fetch one. An operand whose
    out-of-bounds "row"s or "col"s reach no result names that dimension as its `overhang`. It then
    moves in small boxes, and an out-of-bounds box is skipped, or replaced by one in bounds.
    Blackwell has half the time to issue a stage's loads, so its boxes stay whole.
    """

    layout: SmemLayout
    ragged: str | None = None  # "load" or "store", if groups end along the outer dimension
    multicast: int = 1  # CTAs that each fetch a share of the tile and multicast it
    overhang: str | None = None
    one_half: bool = False  # the whole tile comes from one half of the matrix's columns
    pair: bool = False  # each half has its own descriptor, in which the half's index has no effect
    adds: bool = False  # a store adds to the matrix
    sm100: bool = False

    @property
    def _window(self) -> int:
        return _WRAPPING_WINDOW if self.ragged == "load" else self.layout.outer

    @property
    def _halved(self) -> bool:
        return self.layout.halves or self.one_half

    @property
    def _outer_halves(self) -> bool:
        return self.layout.halves and not self.layout.storage.row_major

    @property
    def _outer_overhang(self) -> bool:
        return self.overhang == self.layout.inner_outer("row", "col")[1]

    @property
    def _skips(self) -> bool:
        return self._outer_overhang and self.overhang == "row" and self.multicast == 1

    @property
    def _lines(self) -> int:
        """The outer extent of one box."""
        lines = self.layout.outer // max(self.multicast, 2 if self._outer_halves else 1)
        small = self._outer_overhang and lines % _SMALL_BOX == 0 and not self.sm100
        return _SMALL_BOX if small else lines

    def _lines_moved(self, rows: Any) -> Any:
        return clamp(Int32(rows), 0, self._lines) if self._skips else self._lines

    def bytes(self, rows: Any, coord: Coord) -> Any:
        """The bytes that one load from a matrix of `rows` rows brings to each CTA."""
        if not self._skips:
            return self.layout.bytes
        boxes = ceil_div(clamp(coord.edge - coord.row, 0, self.layout.outer), self._lines)
        return boxes * self._lines_moved(rows) * (self.layout.bytes // self.layout.outer)

    def describe(self, address: Any, extent: Extent) -> Any:
        """Encodes the descriptor, on the host."""
        layout = self.layout
        cols = extent.cols // 2 if self._halved else extent.cols
        inner, outer = layout.inner_outer(extent.rows, cols)
        dimensions = [(self._window if self.ragged else outer, extent.pitch)]
        if self._halved:
            to_up = cols * (layout.item_bytes if layout.storage.row_major else extent.pitch)
            dimensions.append((2, Int64(0) if self.pair else to_up))
        if self.ragged:
            dimensions.append((outer + 1, extent.pitch))
        if self.ragged == "load":
            dimensions.append((_WRAPPING_WINDOW + 1, _WRAP - extent.pitch))
        else:
            dimensions.append((extent.groups, extent.group_pitch))
        if self.ragged == "store":
            address = address - extent.pitch * self._window
        descriptor = create_tensor_map_tiled(
            address,
            DTYPES[layout.storage.dtype],
            [Int64(inner), *(Int64(size) for size, _ in dimensions)],
            [stride // 16 for _, stride in dimensions],
            [layout.line_items, self._lines_moved(extent.rows)] + [1] * (len(dimensions) - 1),
            swizzle=_SWIZZLES[layout.line_bytes],
            l2_promotion=_NEXT_LINE if layout.line_bytes == 128 else _WHOLE_LINE,
        )
        if self.sm100:
            inner, outer = layout.inner_outer(extent.rows, cols if self.pair else extent.cols)
            last_line = (extent.groups - 1) * extent.group_pitch + (outer - 1) * extent.pitch
            # A ragged store's base address lies before the matrix.
            backed = 0 if self.ragged == "store" else last_line + inner * layout.item_bytes
            limit_to_backing(descriptor, backed)
        return descriptor

    def _boxes(self, coord: Coord, share: Any) -> Iterator[tuple[Any, list[Any]]]:
        """The shared-memory offset and the coordinates of each box that this CTA moves."""
        layout, halving = self.layout, int(self._halved)
        corner = list(layout.inner_outer(coord.row, coord.col >> halving))
        trailing = [_WRAPPING_WINDOW if self.ragged == "load" else coord.group]
        if self.ragged:
            valid = clamp(coord.end - corner[1], 0, layout.outer)
            trailing.insert(0, corner[1] + valid)
            corner[1] = self._window - valid
        mine = layout.outer // self.multicast
        for strip, first in product(
            range(0, layout.inner, layout.line_items), range(0, mine, self._lines)
        ):
            line = share * mine + first
            box = [strip, line]
            if layout.halves:
                axis, size = (1, layout.outer) if self._outer_halves else (0, layout.inner)
                box.append(box[axis] // (size // 2))
                box[axis] = box[axis] - box[2] * (size // 2)
            elif self.one_half:
                box.append(coord.half)
            at = [corner[0] + box[0], corner[1] + box[1], *box[2:], *trailing]
            if self.overhang and not self._skips:
                axis, edge = int(self._outer_overhang), coord.edge >> halving
                at[axis] = where(
                    at[axis] < edge, at[axis], where(corner[axis] < edge, corner[axis], 0)
                )
            yield layout.unswizzled(strip, line), [Int32(x) for x in at]

    def load(
        self, descriptor: Any, coord: Coord, base: Any, barrier: Any, share: Any = 0, mask: Any = 0
    ) -> None:
        """Loads this CTA's `share` into every CTA of `mask`. A `pair` takes two descriptors."""
        for offset, at in self._boxes(coord, share):
            to = base + offset
            source = (
                where(at[2] == 0, descriptor[0], descriptor[1], Int64) if self.pair else descriptor
            )
            with when(at[1] < coord.edge) if self._skips else nullcontext():
                load_box(source, at, to, barrier, mask if self.multicast > 1 else None)

    def store(self, descriptor: Any, coord: Coord, base: Any) -> None:
        copy, operation = ("cp.reduce", ".add") if self.adds else ("cp", "")
        for offset, at in self._boxes(coord, 0):
            text = (
                f"{copy}.async.bulk.tensor.{len(at)}d.global.shared::cta{operation}.bulk_group "
                f"[$0, {ptx.operands(2, len(at))}], [$1];"
            )
            ptx.asm(text, descriptor, Int32(base + offset), *at)


class TmaOperands(NamedTuple):
    """For each matrix, or None: its `TmaCopy`, its descriptor or that descriptor's address."""

    a: Any
    b: Any
    out: Any
    c: Any
    postact: Any
    b_up: Any = None
