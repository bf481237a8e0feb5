"""The FP8 mainloop, which promotes partial sums to fp32.

FP8 WGMMA accumulates with about 14 bits, and applies no scales. So each K tile is multiplied into a
scratch accumulator, which is then scaled and added to the real one in fp32. While one warpgroup
promotes, the other has the tensor cores.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from cutlass import cute
from cutlass.cute.nvgpu import warpgroup

from ..dsl import ptx
from ..dsl.control_flow import Var, loop
from ..formats.fp8_blocks import Fp8Blocks
from ..memory.barriers import PipelineState
from ..memory.pipeline import MainloopPipeline
from .mainloop import Mainloop, clear
from .resources import BLOCK_ROWS


def _floats(address: Any, k_tiles: int) -> list[Any]:
    return ptx.unpack(ptx.load_shared(address, 4 * k_tiles), "float32")


class PromotingMainloop(Mainloop):
    def __init__(self, pipeline: MainloopPipeline, *rest: Any) -> None:
        super().__init__(pipeline, *rest)
        assert isinstance(pipeline.variant.format, Fp8Blocks)
        self._format = pipeline.variant.format
        self._tile_scales = PipelineState(pipeline.scale_stages)  # at the next work tile's first
        self._partial = self._new_accumulator()
        if len(self._a) * len(self._b) > 1:
            # False, but ptxas cannot tell. It would otherwise start the next piece in other
            # registers, of which there are too few.
            self._overwrite.set(warpgroup.Field.ACCUMULATE, cute.arch.grid_dim()[1] > 1)

    def run(self, k_tiles: Any, rows: Any, on_issued: Callable[[], None]) -> None:
        super().run(k_tiles, rows, on_issued)
        self._tile_scales.skip(k_tiles)

    def skip(self, k_tiles: Any) -> None:
        super().skip(k_tiles)
        self._tile_scales.skip(k_tiles)

    def _multiply(self, blocks: int, k_tiles: Any, on_issued: Callable[[], None]) -> None:
        """A stage's last WGMMA is in flight across the back edge, hiding the loop's overhead."""
        pipeline, previous_stage = self._pipeline, Var(0)
        scales = PipelineState(pipeline.scale_stages, self._tile_scales.index)
        *others, last = product(range(blocks), range(len(self._b)))

        def start_stage() -> None:
            for piece in others:
                self._start(*piece)
                self._promote(*piece, scales.index)
            self._start(*last)
            previous_stage.set(self.state.index)
            self.state.advance()

        clear(self._partial)
        pipeline.wait_full(self.state)
        start_stage()
        for _ in loop(k_tiles - 1):
            self._promote(*last, scales.index)
            pipeline.release(previous_stage.get())
            pipeline.wait_full(self.state)
            scales.advance()
            start_stage()
        on_issued()
        self._promote(*last, scales.index)
        if self._format.b_scales == "fixed":
            self._scale_columns(blocks, scales.index)
        pipeline.release(previous_stage.get())

    def _scale_columns(self, blocks: int, stage: Any) -> None:
        """Applies scales that are the same in every stage, once."""
        for piece in range(len(self._b)):
            scales = self._column_scales(stage, piece)
            for acc in (self._acc[block][piece] for block in range(blocks)):
                for i, (_, col) in enumerate(self._fragments.cells(self._cols)):
                    acc[i] = acc[i] * scales[col]

    def _column_scales(self, stage: Any, piece: int) -> dict[int, Any]:
        """b's scale for each of this thread's columns of a piece."""
        variant = self._pipeline.variant
        base = self._pipeline.scales(stage) + self._format.b_offset(variant)
        span = self._format.cols_per_scale(variant)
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
        for k in range(self._k_blocks):
            self._mma(self._partial, block, piece, k, overwrite=k == 0)
        warpgroup.commit_group()

    def _promote(self, block: int, piece: int, stage: Any) -> None:
        mode, partial, acc = self._format.b_scales, self._partial, self._acc[block][piece]
        top = self._first_row + block * BLOCK_ROWS + self._fragments.origin.row
        rows = {r: _floats(self._pipeline.scales(stage) + 4 * (top + r), 1)[0] for r in (0, 8)}
        cols = self._column_scales(stage, piece) if mode == "block" else {}
        warpgroup.wait_group(0)
        if mode == "column":
            cols = self._column_scales(stage, piece)
        for i, (row, col) in enumerate(self._fragments.cells(self._cols)):
            if mode == "block":  # the compiler forms each of these few products once
                acc[i] = cute.math.fma(partial[i], rows[row] * cols[col], acc[i])
            else:
                value = partial[i] * cols[col] if cols else partial[i]
                acc[i] = cute.math.fma(value, rows[row], acc[i])
