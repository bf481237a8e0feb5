"""The mixed-input mainloop: a quantized b is converted to bf16 in registers.

Only WGMMA's left operand can come from registers, and only its right one can be narrow. So this
swaps a and b and computes the transpose: each consumer takes half of the tile's columns, in blocks
of 64, and all of its rows. One chunk of K is converted while the one before it is multiplied.
"""

from typing import Any

from cutlass import BFloat16, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..dsl import ptx
from ..dsl.control_flow import Var, if_else, loop, when
from ..epilogue.fragment import Values
from ..formats.base import Columns, MixedInput, ThreadColumns
from ..memory.barriers import PipelineState
from ..memory.pipeline import MainloopPipeline
from ..params import Params
from ..schedulers.queue import WorkTile
from .fragments import SwappedFragments
from .mainloop import clear, operand
from .resources import BLOCK_ROWS, CONSUMERS, ctas_per_sm

_MMA_K = 16  # the K of one WGMMA


class MixedInputMainloop:
    def __init__(
        self, pipeline: MainloopPipeline, params: Params, consumer: Any, fragments: SwappedFragments
    ) -> None:
        variant = pipeline.variant
        assert isinstance(variant.format, MixedInput)
        self._pipeline, self._fragments = pipeline, fragments
        self._state = PipelineState(pipeline.stages)
        self._scale_state = PipelineState(pipeline.scale_stages)
        self._mma = hopper_helpers.make_trivial_tiled_mma(
            BFloat16,
            BFloat16,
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

        # This thread's columns, two for each block, and where they lie in b's tile.
        width = variant.tile_n // CONSUMERS
        run = width // 2 if pipeline.b.halves else width
        self._cols = [c + i for c in range(0, width, BLOCK_ROWS) for i in (0, fragments.gap)]
        self._first = consumer * run + fragments.origin.col
        self._lines = [col + col // run * run for col in self._cols]
        watched = cute.arch.lane_idx() * (width // 32)
        watched = consumer * run + watched + (watched & run)
        columns = ThreadColumns(self._first, self._lines, watched, fragments.origin.row >> 1)
        self._converter = variant.format.converter(variant, params, columns)
        shape = self._mma.partition_shape_C((BLOCK_ROWS, variant.tile_m))
        self._acc = [cute.make_rmem_tensor(shape, Float32) for _ in self._cols[::2]]
        self._chunk = 4 * _MMA_K // (len(self._acc) * ctas_per_sm(variant))
        words = self._converter.scale_words
        self._next_scales = [[Var(0) for _ in range(words)] for _ in self._lines]
        self._next_slow = Var(0)
        self._next_pairs = [[Var(0) for _ in range(self._chunk // 8)] for _ in self._lines]

    def run(self, tile: WorkTile) -> None:
        """No MMA is in flight across the loop's back edge, or ptxas would serialise them all."""
        pipeline, state, k_tiles = self._pipeline, self._state, self._pipeline.k_tiles(tile)
        self._converter.begin(tile)
        for acc in self._acc:
            clear(acc)
        pipeline.wait_full(state)
        self._open_stage()
        for index in loop(k_tiles):
            scales = [[word.get() for word in words] for words in self._next_scales]
            if not self._converter.has_slow_path:
                self._stage(scales, index + 1 < k_tiles, slow=False)
                continue
            # All four warps must take the same branch.
            common, rare = if_else(cute.arch.vote_all_sync(self._next_slow.get() == 0))
            with common:
                self._stage(scales, index + 1 < k_tiles, slow=False)
            with rare:
                self._stage(scales, index + 1 < k_tiles, slow=True)

    def _open_stage(self) -> None:
        """Loads a stage's scales, and converts its first chunk."""
        address = self._pipeline.scales(self._scale_state.index)
        scales = self._converter.load_scales(address)
        if self._converter.has_slow_path:
            self._next_slow.set(self._converter.needs_slow_path(address))
        converted = self._converter.convert(self._load_elements(0), scales, 0)
        for registers, words in zip(
            (*self._next_scales, *self._next_pairs), (*scales, *converted), strict=True
        ):
            for register, word in zip(registers, words, strict=True):
                register.set(word)

    def _stage(self, scales: Columns, more: Any, slow: bool) -> None:
        """Multiplies one K tile, and opens the next if there is `more`."""
        pipeline, stage = self._pipeline, self._state.index
        pairs = [[word.get() for word in words] for words in self._next_pairs]
        for k in range(0, pipeline.variant.tile_k, self._chunk):
            following = k + self._chunk
            last = following == pipeline.variant.tile_k
            elements = [] if last else self._load_elements(following)
            self._multiply(self._converter.finish(pairs, scales, k) if slow else pairs, k)
            warpgroup.wait_group(1)  # the chunk before this one has left its registers
            if not last:
                pairs = self._converter.convert(elements, scales, following)
        self._state.advance()
        self._scale_state.advance()
        with when(more):
            pipeline.wait_full(self._state)
            self._open_stage()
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
                b = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=BFloat16), layout)
                cute.gemm(self._mma, acc, b[None, None, 0], a, acc)
        warpgroup.commit_group()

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
