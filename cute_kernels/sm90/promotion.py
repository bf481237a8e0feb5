"""The FP8 mainloops, which promote partial sums to fp32.

FP8 WGMMA accumulates with about 14 bits, and applies no scales. So each K tile is multiplied into a
scratch accumulator, which is then added to the real one in fp32. While one warpgroup promotes, the
other has the tensor cores.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from cutlass import Int32, cute
from cutlass.cute.nvgpu import warpgroup

from ..dsl import ptx
from ..dsl.control_flow import Var, loop
from ..epilogue.buffers import WARPGROUP_THREADS
from ..formats.fp8_blocks import SCALE_COLUMNS, Fp8Blocks
from ..formats.fp8_rowwise import Fp8Rowwise
from ..memory.barriers import PipelineState
from ..memory.group_edges import GroupEdges
from ..memory.pipeline import MainloopPipeline
from ..params import Params
from ..schedulers.queue import WorkTile
from .mainloop import Mainloop, clear
from .resources import BLOCK_ROWS, CONSUMERS

_FIRST_ORDER_BARRIER = 1 + CONSUMERS  # named barriers, after the epilogues'
_MAX_WITH_SCALES = 200  # registers for accumulators and column scales
_ROWS = (0, 8)  # a thread's rows of a block, from its first


def _floats(address: Any, count: int) -> list[Any]:
    return ptx.unpack(ptx.load_shared(address, 4 * count), "float32")


class _PromotingMainloop(Mainloop):
    def __init__(self, pipeline: MainloopPipeline, *rest: Any) -> None:
        super().__init__(pipeline, *rest)
        self._tile_scales = PipelineState(pipeline.scale_stages)  # at the next work tile's first
        self._partial = self._new_accumulator()
        pieces = len(self._a) * len(self._b)
        self._alternates = pieces == 1 and not pipeline.variant.pingpong
        self._order("arrive", 0, self._first_row > 0)  # the first consumer starts
        if pieces > 1:
            # False, but ptxas cannot tell. It would otherwise start the next piece in other
            # registers, of which there are too few.
            self._overwrite.set(warpgroup.Field.ACCUMULATE, cute.arch.grid_dim()[1] > 1)

    def begin(self, params: Params, tile: WorkTile) -> None:
        """Call it before `run`."""
        pipeline = self._pipeline
        self._edges = GroupEdges(pipeline, tile) if pipeline.variant.k_major_groups else None

    def run(self, k_tiles: Any, rows: Any, on_issued: Callable[[], None]) -> None:
        self._both_live = rows + self._first_row > BLOCK_ROWS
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
            if self._edges:
                self._edges.mask(self.state.index)
            for piece in others:
                self._start(*piece)
                self._promote(*piece, scales.index)
            self._order("sync", self._first_row, self._both_live)
            self._start(*last)
            self._order("arrive", self._first_row ^ BLOCK_ROWS, self._both_live)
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
        pipeline.release(previous_stage.get())

    def _order(self, action: str, first_row: Any, condition: Any) -> None:
        """Waits at, or arrives at, the order barrier of the consumer that has `first_row`.

        Left alone, two consumers with one piece each can fall into step, and promote at the same
        time. So each issues a stage's WGMMAs only after the other has issued its own.
        """
        if self._alternates:
            barrier = f"barrier.{action}.aligned $0, {CONSUMERS * WARPGROUP_THREADS};"
            text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p {barrier} }}"
            number = Int32(_FIRST_ORDER_BARRIER + (first_row >> 6))
            ptx.asm(text, number, Int32(condition))

    def _start(self, block: int, piece: int) -> None:
        warpgroup.fence()
        for k in range(self._k_blocks):
            self._mma(self._partial, block, piece, k, overwrite=k == 0)
        warpgroup.commit_group()

    def _promote(self, block: int, piece: int, scale_stage: Any) -> None:
        """Waits for the scratch accumulator, and adds it to a piece of the real one."""
        raise NotImplementedError


class RowwiseMainloop(_PromotingMainloop):
    """For scales that are the same all along K."""

    def begin(self, params: Params, tile: WorkTile) -> None:
        """Loads the scales. The mainloop hides the latency."""
        super().begin(params, tile)
        variant, self._row_scales = self._pipeline.variant, {}
        format = variant.format
        assert isinstance(format, Fp8Rowwise)
        self._column_scale = format.column_scales(variant, params, tile, cute.arch.lane_idx())
        top = tile.m * variant.tile_m + self._first_row + self._fragments.origin.row
        for block, r in product(range(len(self._a)), _ROWS):
            row = top + block * BLOCK_ROWS + r
            row, exists = tile.first_row + row, row < tile.rows
            self._row_scales[block, r] = format.row_scale(variant, params, tile, row, exists)

    def _multiply(self, blocks: int, k_tiles: Any, on_issued: Callable[[], None]) -> None:
        super()._multiply(blocks, k_tiles, on_issued)
        cells, origin = self._fragments.cells(self._cols), self._fragments.origin.col
        for piece in range(len(self._b)):
            first = piece * self._cols
            cols = {col: self._column_scale(first + col, origin) for row, col in cells if row == 0}
            for block, (i, (row, col)) in product(range(blocks), enumerate(cells)):
                acc = self._acc[block][piece]
                acc[i] = acc[i] * cols[col] * self._row_scales[block, row]

    def _promote(self, block: int, piece: int, scale_stage: Any) -> None:
        warpgroup.wait_group(0)
        acc = self._acc[block][piece]
        for i in range(cute.size(acc)):
            acc[i] = acc[i] + self._partial[i]


class BlockwiseMainloop(_PromotingMainloop):
    """For scales that the copy warps load with each K tile."""

    def _promote(self, block: int, piece: int, scale_stage: Any) -> None:
        format, partial, acc = self._pipeline.variant.format, self._partial, self._acc[block][piece]
        assert isinstance(format, Fp8Blocks)
        base = self._pipeline.scales(scale_stage)
        top = self._first_row + block * BLOCK_ROWS + self._fragments.origin.row
        rows = {r: _floats(base + 4 * (top + r), 1)[0] for r in _ROWS}
        cells = enumerate(self._fragments.cells(self._cols))
        base, first = base + format.b_offset(self._pipeline.variant), piece * self._cols
        if (span := format.cols_per_scale(self._pipeline.variant)) > 1:
            entries = range(first // span, (first + self._cols - 1) // span + 1)
            spans = {i: _floats(base + 4 * i, 1)[0] for i in entries}
            warpgroup.wait_group(0)
            for i, (row, col) in cells:  # the compiler forms each of these few products once
                acc[i] = cute.math.fma(partial[i], rows[row] * spans[(first + col) // span], acc[i])
            return
        base += 4 * first + 8 * self._fragments.origin.col
        cols: dict[int, Any] = {}

        def load(starts: range) -> None:
            for col in starts:
                mine = (col, col + 1, col + 8, col + 9)
                cols.update(zip(mine, _floats(base + 4 * col, 4), strict=True))

        # As many as there are registers for are loaded while the WGMMAs run.
        spare = _MAX_WITH_SCALES - (len(self._a) * len(self._b) + 1) * cute.size(partial)
        starts, early = range(0, self._cols, SCALE_COLUMNS), max(spare, 0) // 4
        load(starts[:early])
        warpgroup.wait_group(0)
        load(starts[early:])
        for i, (row, col) in cells:
            acc[i] = cute.math.fma(partial[i] * cols[col], rows[row], acc[i])
