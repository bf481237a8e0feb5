"""The FP8 mainloop.

FP8 WGMMA accumulates with about 14 bits, and knows nothing of scales. So each stage is multiplied
into a scratch accumulator, which is then scaled and added to the real one in fp32. While one
warpgroup does that, the other has the tensor cores.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from cutlass import cute
from cutlass.cute.nvgpu import warpgroup

from .. import ptx
from ..load import Stages
from ..ring import Cursor
from ..trace import Var, times
from .mainloop import Mainloop, clear
from .resources import BLOCK_ROWS


def _floats(address: Any, count: int) -> list[Any]:
    return ptx.unpack(ptx.load_shared(address, 4 * count), "float32")


class PromotingMainloop(Mainloop):
    def __init__(self, stages: Stages, *layout: Any) -> None:
        super().__init__(stages, *layout)
        self._tile_scales = Cursor(stages.scale_slots)  # at the first of the next tile's
        self._partial = self._new_accumulator()
        if len(self._a) * len(self._b) > 1:
            # False, but ptxas cannot tell. It would otherwise start the next piece in other
            # registers, of which there are too few.
            self._overwrite.set(warpgroup.Field.ACCUMULATE, cute.arch.grid_dim()[1] > 1)

    def run(self, count: Any, rows: Any, issued: Callable[[], None]) -> None:
        super().run(count, rows, issued)
        self._tile_scales.skip(count)

    def skip(self, count: Any) -> None:
        super().skip(count)
        self._tile_scales.skip(count)

    def _multiply(self, blocks: int, count: Any, issued: Callable[[], None]) -> None:
        """The loop turns while a stage's last piece is in flight, which hides its overhead."""
        stages, in_use = self._stages, Var(0)
        scales = Cursor(stages.scale_slots, self._tile_scales.slot)
        *others, last = product(range(blocks), range(len(self._b)))

        def start_stage() -> None:
            for piece in others:
                self._start(*piece)
                self._promote(*piece, scales.slot)
            self._start(*last)
            in_use.set(self.cursor.slot)
            self.cursor.advance()

        clear(self._partial)
        stages.wait_filled(self.cursor)
        start_stage()
        for _ in times(count - 1):
            self._promote(*last, scales.slot)
            stages.release(in_use.get())
            stages.wait_filled(self.cursor)
            scales.advance()
            start_stage()
        issued()
        self._promote(*last, scales.slot)
        if stages.variant.b_scales == "fixed":
            self._scale_columns(blocks, scales.slot)
        stages.release(in_use.get())

    def _scale_columns(self, blocks: int, slot: Any) -> None:
        """Applies scales that are the same in every stage, once."""
        for piece in range(len(self._b)):
            scales = self._column_scales(slot, piece)
            for sums in (self._sums[block][piece] for block in range(blocks)):
                for i, (_, col) in enumerate(self._fragments.cells(self._cols)):
                    sums[i] = sums[i] * scales[col]

    def _column_scales(self, slot: Any, piece: int) -> dict[int, Any]:
        """b's scale for each of this thread's columns of a piece."""
        base, span = self._stages.scales(slot)[1], self._stages.variant.cols_per_scale
        first, cols = piece * self._cols, {col for _, col in self._fragments.cells(self._cols)}
        if span > 1:
            entries = {col: (first + col) // span for col in cols}
            loaded = {i: _floats(base + 4 * i, 1)[0] for i in sorted(set(entries.values()))}
            return {col: loaded[entry] for col, entry in entries.items()}
        base, scales = base + 4 * (first + self._fragments.origin.col), {}
        for col in range(0, self._cols, 8):
            scales[col], scales[col + 1] = _floats(base + 4 * col, 2)
        return scales

    def _start(self, block: int, piece: int) -> None:
        warpgroup.fence()
        for k in range(self._steps):
            self._mma(self._partial, block, piece, k, overwrite=k == 0)
        warpgroup.commit_group()

    def _promote(self, block: int, piece: int, slot: Any) -> None:
        mode, partial, sums = self._stages.variant.b_scales, self._partial, self._sums[block][piece]
        top = self._first_row + block * BLOCK_ROWS + self._fragments.origin.row
        rows = {r: _floats(self._stages.scales(slot)[0] + 4 * (top + r), 1)[0] for r in (0, 8)}
        cols = self._column_scales(slot, piece) if mode == "block" else {}
        warpgroup.wait_group(0)
        if mode == "column":
            cols = self._column_scales(slot, piece)
        for i, (row, col) in enumerate(self._fragments.cells(self._cols)):
            if mode == "block":  # the compiler forms each of these few products once
                sums[i] = cute.math.fma(partial[i], rows[row] * cols[col], sums[i])
            else:
                value = partial[i] * cols[col] if cols else partial[i]
                sums[i] = cute.math.fma(value, rows[row], sums[i])
