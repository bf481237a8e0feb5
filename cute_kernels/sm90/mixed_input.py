"""The mixed-input mainloops: a quantized b is converted to a's type in registers.

Only WGMMA's left operand can come from registers, and only its right one can be narrow. So this
swaps a and b and computes the transpose: each consumer takes half of the tile's columns, in blocks
of 64, and all of its rows.
"""

from itertools import chain
from typing import Any

from cutlass import Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..dsl import ptx
from ..dsl.control_flow import Var, if_else, loop, when
from ..epilogue.fragment import Values
from ..formats.mixed_input import Columns, MixedInput, ThreadColumns
from ..memory.barriers import PipelineState
from ..memory.pipeline import MainloopPipeline
from ..memory.tma import DTYPES
from ..params import Params
from ..schedulers.queue import WorkTile
from .fragments import SwappedFragments
from .mainloop import clear, operand
from .resources import BLOCK_ROWS, CONSUMERS, ctas_per_sm, uses_warp_mma

_MMA_K = 16  # the K of one WGMMA


def variables(columns: Columns) -> list[list[Var]]:
    return [[Var(word) for word in words] for words in columns]


def current(held: list[list[Var]]) -> Columns:
    return [[register.get() for register in registers] for registers in held]


def assign(held: list[list[Var]], columns: Columns) -> None:
    for register, word in zip(chain(*held), chain(*columns), strict=True):
        register.set(word)


class MixedInputMainloop:
    """A consumer's columns and accumulators. A subclass has the loop, as `run(tile)`."""

    def __init__(
        self, pipeline: MainloopPipeline, params: Params, consumer: Any, fragments: SwappedFragments
    ) -> None:
        variant = pipeline.variant
        assert isinstance(variant.format, MixedInput)
        self._pipeline, self._fragments = pipeline, fragments
        self._state = PipelineState(pipeline.stages)
        self._scale_state = PipelineState(pipeline.scale_stages)

        # This thread's columns, two for each block, and where they lie in b's tile.
        width = variant.tile_n // CONSUMERS
        run = width // 2 if pipeline.b.halves else width
        self._cols = [c + i for c in range(0, width, BLOCK_ROWS) for i in (0, fragments.gap)]
        self._first = consumer * run + fragments.origin.col
        self._lines = [col + col // run * run for col in self._cols]
        watched = cute.arch.lane_idx() * (width // 32)
        watched = consumer * run + watched + (watched & run)
        quad_lane, in_runs = fragments.origin.row >> 1, uses_warp_mma(variant)
        columns = ThreadColumns(self._first, self._lines, watched, quad_lane, in_runs)
        self._converter = variant.format.converter(variant, params, columns)
        self._acc = [cute.make_rmem_tensor(variant.tile_m // 2, Float32) for _ in self._cols[::2]]

    def accumulators(self, rows: Any) -> list[tuple[Any, Any]]:
        """Each, with whether this thread holds any of the first `rows` rows in it."""
        return [(acc, self._fragments.origin.row < rows) for acc in self._acc]

    def read(self, block: int, first: int, cols: int) -> Values:
        """This thread's cells of some accumulator columns."""
        values = {}
        for row, col in self._fragments.cells(cols):
            piece, half = divmod(self._cols.index(first + col), 2)
            line = block * self._fragments.rows + row
            value = self._acc[piece][line // 8 * 4 + 2 * half + line % 2]
            factor = self._converter.accumulator_factor
            values[row, col] = value if factor == 1 else value * factor
        return values


class WgmmaMixedInputMainloop(MixedInputMainloop):
    """One chunk of K is converted while the one before it is multiplied."""

    def __init__(self, pipeline: MainloopPipeline, *rest: Any) -> None:
        super().__init__(pipeline, *rest)
        variant, columns = pipeline.variant, len(self._lines)
        self._dtype = DTYPES[variant.operands.a.dtype]
        self._mma = hopper_helpers.make_trivial_tiled_mma(
            self._dtype,
            self._dtype,
            OperandMajorMode.K,
            OperandMajorMode.K,
            Float32,
            (1, 1, 1),
            (BLOCK_ROWS, variant.tile_m),
            warpgroup.OperandSource.RMEM,
        )
        self._mma.set(warpgroup.Field.ACCUMULATE, True)
        a = operand(pipeline, pipeline.a, pipeline.base, variant.tile_m, k_major=True)
        self._a = self._mma.make_fragment_B(self._mma.get_slice(0).partition_B(a))
        shape = self._mma.partition_shape_C((BLOCK_ROWS, variant.tile_m))
        self._acc = [cute.make_tensor(acc.iterator, cute.make_layout(shape)) for acc in self._acc]
        fits = 4 * _MMA_K // (len(self._acc) * ctas_per_sm(variant))
        self._chunk = min(fits, variant.tile_k // 2)
        self._next_scales = variables([[0] * self._converter.scale_words] * columns)
        self._next_slow = Var(0)
        self._next_pairs = variables([[0] * (self._chunk // 8)] * columns)

    def run(self, tile: WorkTile) -> None:
        """No MMA is in flight across the loop's back edge, or ptxas might serialise them all."""
        pipeline, k_tiles = self._pipeline, self._pipeline.k_tiles(tile)
        self._converter.begin(tile)
        for acc in self._acc:
            clear(acc)
        pipeline.wait_full(self._state)
        self._open_stage(tile.first_k)
        for index in loop(k_tiles):
            next_k, more = tile.first_k + (index + 1) * pipeline.variant.tile_k, index + 1 < k_tiles
            scales = current(self._next_scales)
            if not self._converter.has_slow_path:
                self._stage(scales, next_k, more, slow=False)
                continue
            # All four warps must take the same branch.
            common, rare = if_else(cute.arch.vote_all_sync(self._next_slow.get() == 0))
            with common:
                self._stage(scales, next_k, more, slow=False)
            with rare:
                self._stage(scales, next_k, more, slow=True)

    def _open_stage(self, k: Any) -> None:
        """Loads a stage's scales, and converts its first chunk."""
        address = self._pipeline.scales(self._scale_state.index)
        scales = self._converter.load_scales(address, k)
        if self._converter.has_slow_path:
            self._next_slow.set(self._converter.needs_slow_path(address))
        assign(self._next_scales, scales)
        assign(self._next_pairs, self._converter.convert(self._load_elements(0), scales, 0))

    def _stage(self, scales: Columns, next_k: Any, more: Any, slow: bool) -> None:
        """Multiplies one K tile, and opens the one at `next_k` if there is `more`."""
        pipeline, stage = self._pipeline, self._state.index
        pairs = current(self._next_pairs)
        for k in range(0, pipeline.variant.tile_k, self._chunk):
            following = k + self._chunk
            last = following == pipeline.variant.tile_k
            elements = [] if last else self._load_elements(following)
            for _ in range(2 if slow else 0):
                pairs = self._converter.enlarge(pairs, scales, k)
            self._multiply(pairs, k)
            warpgroup.wait_group(1)  # the chunk before this one has left its registers
            if not last:
                pairs = self._converter.convert(elements, scales, following)
        self._state.advance()
        self._scale_state.advance()
        with when(more):
            pipeline.wait_full(self._state)
            self._open_stage(next_k)
        warpgroup.wait_group(0)
        pipeline.release(stage)

    def _load_elements(self, k: int) -> Columns:
        """The words of each column's chunk. The four threads of a column all load the same."""
        pipeline, layout = self._pipeline, self._pipeline.b
        base = pipeline.base + self._state.index * pipeline.stage_bytes + pipeline.a.bytes
        thread, packing = layout.offset(0, self._first), pipeline.variant.format.b_packing
        return [
            [
                word
                for piece in range(k // packing, (k + self._chunk) // packing, 16)
                for word in ptx.load_shared(layout.address(base, thread, piece, line), 16)
            ]
            for line in self._lines
        ]

    def _multiply(self, pairs: Columns, k: int) -> None:
        layout = cute.make_layout(self._mma.partition_shape_A((BLOCK_ROWS, _MMA_K)))
        warpgroup.fence()
        for k_block in range(self._chunk // _MMA_K):
            a = self._a[None, None, k // _MMA_K + k_block, self._state.index]
            for block, acc in enumerate(self._acc):
                registers = cute.make_rmem_tensor(4, Int32)
                for i in range(4):
                    registers[i] = pairs[2 * block + i % 2][2 * k_block + i // 2]
                b = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=self._dtype), layout)
                cute.gemm(self._mma, acc, b[None, None, 0], a, acc)
        warpgroup.commit_group()
