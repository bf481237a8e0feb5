"""Moves `Panel`s between global and shared memory with TMA.

Groups that end at run-time rows need no descriptor rewrite. The row dimension is given a fixed
length `_WINDOW`, and a further dimension with the same stride slides that window until it ends
where the group does, so the hardware clips there. What remains is to subtract the window's length
from every address. A store shifts its base address. A load needs a mapped base, so it adds one more
dimension whose offset wraps around 2⁶⁴.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import BFloat16, Float8E4M3FN, Float16, Float32, Int16, Int32, Int64
from cutlass.experimental.cuda import (
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from . import ptx
from .arguments import Extent
from .panel import Panel
from .trace import clamp
from .variant import FP8

DTYPES = {FP8: Float8E4M3FN, "bfloat16": BFloat16, "float16": Float16, "float32": Float32}
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}
_WINDOW = 2**30
_WRAP = 2**64 // _WINDOW


class Place(NamedTuple):
    """A panel's first element in its matrix."""

    row: Any
    col: Any
    group: Any
    end: Any = None  # where a ragged outer dimension ends


@dataclass(frozen=True)
class Route:
    """How one matrix travels."""

    panel: Panel
    ragged: str | None = None  # "load" or "store", if groups end along the outer dimension
    sharers: int = 1  # CTAs that each fetch a share of the panel and multicast it

    @property
    def _outer_halves(self) -> bool:
        return self.panel.halves and not self.panel.storage.row_major

    @property
    def _slices(self) -> int:
        return max(self.sharers, 2 if self._outer_halves else 1)

    def describe(self, address: Any, extent: Extent) -> Any:
        """Encodes the descriptor, on the host."""
        panel = self.panel
        cols = extent.cols // 2 if panel.halves else extent.cols
        inner, outer = panel.inner_outer(extent.rows, cols)
        dimensions = [(_WINDOW if self.ragged else outer, extent.pitch)]
        if panel.halves:
            dimensions.append(
                (2, cols * (extent.pitch if self._outer_halves else panel.item_bytes))
            )
        if self.ragged:
            dimensions.append((outer + 1, extent.pitch))
        if self.ragged == "load":
            dimensions.append((_WINDOW + 1, _WRAP - extent.pitch))
        else:
            dimensions.append((extent.groups, extent.group_pitch))
        if self.ragged == "store":
            address = address - extent.pitch * _WINDOW
        return create_tensor_map_tiled(
            address,
            DTYPES[panel.storage.dtype],
            [Int64(inner), *(Int64(size) for size, _ in dimensions)],
            [stride // 16 for _, stride in dimensions],
            [panel.line_items, panel.outer // self._slices] + [1] * (len(dimensions) - 1),
            swizzle=_SWIZZLES[panel.line_bytes],
            l2_promotion=TensorMapL2Promotion.l2_256b,
        )

    def _boxes(self, place: Place, share: Any) -> Iterator[tuple[Any, list[Any]]]:
        """The shared-memory offset and the coordinates of each box that this CTA moves."""
        panel = self.panel
        inner, outer = panel.inner_outer(place.row, place.col >> 1 if panel.halves else place.col)
        trailing = [_WINDOW if self.ragged == "load" else place.group]
        if self.ragged:
            valid = clamp(place.end - outer, 0, panel.outer)
            trailing.insert(0, outer + valid)
            outer = _WINDOW - valid
        mine = self._slices // self.sharers
        for strip in range(0, panel.inner, panel.line_items):
            for i in range(mine):
                line = (share * mine + i) * (panel.outer // self._slices)
                box = [strip, line]
                if panel.halves:
                    axis, size = (1, panel.outer) if self._outer_halves else (0, panel.inner)
                    box.append(box[axis] // (size // 2))
                    box[axis] = box[axis] - box[2] * (size // 2)
                coordinates = [inner + box[0], outer + box[1], *box[2:], *trailing]
                yield panel.unswizzled(strip, line), [Int32(x) for x in coordinates]

    def load(
        self, descriptor: Any, place: Place, base: Any, barrier: Any, share: Any = 0, mask: Any = 0
    ) -> None:
        """Loads this CTA's `share` into every CTA of `mask`. Each gets `panel.bytes` in all."""
        for offset, at in self._boxes(place, share):
            text = (
                f"cp.async.bulk.tensor.{len(at)}d.shared::cluster.global"
                ".mbarrier::complete_tx::bytes{} [$0], [$1, {}], [$2]{};"
            )
            inputs = [Int32(base + offset), descriptor, Int32(barrier), *at]
            multicast = ("", "")
            if self.sharers > 1:
                multicast = (".multicast::cluster", f", ${len(inputs)}")
                inputs.append(Int16(mask))
            ptx.asm(text.format(multicast[0], ptx.operands(3, len(at)), multicast[1]), *inputs)

    def prefetch(self, descriptor: Any, place: Place) -> None:
        """Brings the panel into L2."""
        for _, at in self._boxes(place, 0):
            text = f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global [$0, {{}}];"
            ptx.asm(text.format(ptx.operands(1, len(at))), descriptor, *at)

    def store(self, descriptor: Any, place: Place, base: Any) -> None:
        for offset, at in self._boxes(place, 0):
            text = (
                f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group [$0, {{}}], [$1];"
            )
            ptx.asm(text.format(ptx.operands(2, len(at))), descriptor, Int32(base + offset), *at)


class Descriptors(NamedTuple):
    """One entry per matrix, or None: its `Route`, its descriptor or that descriptor's address."""

    a: Any
    b: Any
    out: Any
    c: Any
    postact: Any
