"""The mixed-input mainloop: b is FP4, and is converted to bf16 in registers.

Only WGMMA's left operand can come from registers, and only its right one can be narrow. So this
swaps a and b and computes the transpose: each consumer takes half of the tile's columns, in blocks
of 64, and all of its rows. One chunk of K is converted while the one before it is multiplied.
"""

from functools import reduce
from itertools import chain, pairwise
from operator import or_
from typing import Any

from cutlass import BFloat16, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..dsl import ptx
from ..dsl.control_flow import Var, if_else, loop, when
from ..epilogue.fragment import Values
from ..formats import e2m1
from ..memory.barriers import PipelineState
from ..memory.columns import nearest_column
from ..memory.pipeline import MainloopPipeline
from ..params import Params
from ..schedulers.queue import WorkTile
from .fragments import SwappedFragments
from .mainloop import clear, operand
from .resources import BLOCK_ROWS, CONSUMERS, ctas_per_sm

Columns = list[list[Any]]  # words, for each of a thread's columns

_MMA_K = 16  # the K of one WGMMA
_PIECE = 32  # the elements of one 16-byte load


class MixedInputMainloop:
    def __init__(
        self,
        pipeline: MainloopPipeline,
        params: Params,
        consumer: Any,
        fragments: SwappedFragments,
    ) -> None:
        variant = pipeline.variant
        assert variant.mixed_input
        self._pipeline, self._params, self._fragments = pipeline, params, fragments
        self._mixed_input = variant.mixed_input
        self._state, self._scales = (
            PipelineState(pipeline.stages),
            PipelineState(pipeline.scale_stages),
        )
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
        watched = cute.arch.lane_idx() * (width // 32)  # see `_large_bits`
        self._watched = consumer * run + watched + (watched & run)
        self._picked = e2m1.selector(fragments.origin.row >> 1)
        self._skews: list[Any] = []
        shape = self._mma.partition_shape_C((BLOCK_ROWS, variant.tile_m))
        self._acc = [cute.make_rmem_tensor(shape, Float32) for _ in self._cols[::2]]
        self._chunk = 4 * _MMA_K // (len(self._acc) * ctas_per_sm(variant))
        words = variant.scale_words - self._mixed_input.skewed
        self._next_scales = [[Var(0) for _ in range(words)] for _ in self._lines]
        self._next_large = Var(0)
        self._next_pairs = [[Var(0) for _ in range(self._chunk // 8)] for _ in self._lines]

    def _find_skews(self, tile: WorkTile) -> None:
        """Finds how many bits into a word each column's scales start."""
        params = self._params
        origin = Int32(self._params.addresses.b_scales + params.strides.b_scales.group * tile.group)
        self._skews = []
        for line in self._lines if self._mixed_input.skewed else ():
            col = nearest_column(self._pipeline.variant, params.n, tile.n, self._first + line)
            self._skews.append((origin + Int32(params.strides.b_scales.col) * col) << 3)

    def run(self, tile: WorkTile) -> None:
        """No MMA is in flight across the loop's back edge, or ptxas would serialise them all."""
        pipeline, state, k_tiles = self._pipeline, self._state, self._pipeline.k_tiles(tile)
        self._find_skews(tile)
        for acc in self._acc:
            clear(acc)
        pipeline.wait_full(state)
        self._open_stage()
        for index in loop(k_tiles):
            scales = [[word.get() for word in words] for words in self._next_scales]
            if self._mixed_input.encoding == "e4m3":
                self._stage(scales, index + 1 < k_tiles, large=False)
                continue
            common, rare = if_else(cute.arch.vote_all_sync(self._next_large.get() == 0))
            with common:
                self._stage(scales, index + 1 < k_tiles, large=False)
            with rare:
                self._stage(scales, index + 1 < k_tiles, large=True)

    def _open_stage(self) -> None:
        """Loads a stage's scales, and converts its first chunk."""
        scales = self._load_scales()
        if self._mixed_input.encoding == "e8m0":
            self._next_large.set(self._large_bits())
        converted = self._convert(self._load_elements(0), scales, 0)
        for registers, words in zip(
            (*self._next_scales, *self._next_pairs), (*scales, *converted), strict=True
        ):
            for register, word in zip(registers, words, strict=True):
                register.set(word)

    def _stage(self, scales: Columns, more: Any, large: bool) -> None:
        """With `large`, some scale needs more than one multiplication, which weights seldom do."""
        pipeline, stage = self._pipeline, self._state.index
        pairs = [[word.get() for word in words] for words in self._next_pairs]
        for k in range(0, pipeline.variant.tile_k, self._chunk):
            following = k + self._chunk
            last = following == pipeline.variant.tile_k
            elements = [] if last else self._load_elements(following)
            self._multiply(self._enlarge(pairs, scales, k) if large else pairs, k)
            warpgroup.wait_group(1)  # the chunk before this one has left its registers
            if not last:
                pairs = self._convert(elements, scales, following)
        self._state.advance()
        self._scales.advance()
        with when(more):
            pipeline.wait_full(self._state)
            self._open_stage()
        warpgroup.wait_group(0)
        pipeline.release(stage)

    def _large_bits(self) -> Any:
        """Each warp looks at all of the consumer's columns, as all four must take one branch."""
        variant = self._pipeline.variant
        base = self._pipeline.scales(self._scales.index)[1] + 4 * self._watched
        planes = (base + 4 * word * variant.tile_n for word in range(variant.scale_words))
        words = chain(*(ptx.load_shared(plane, 8 * len(self._acc)) for plane in planes))
        return reduce(or_, words) & e2m1.LARGE_BITS

    def _load_scales(self) -> Columns:
        """The words of each column's scales in this stage."""
        variant, columns = self._pipeline.variant, []
        base = self._pipeline.scales(self._scales.index)[1] + 4 * self._first
        for i, line in enumerate(self._lines):
            offsets = (4 * (word * variant.tile_n + line) for word in range(variant.scale_words))
            words = [ptx.load_shared(base + offset, 4)[0] for offset in offsets]
            if self._skews:
                text = "shf.r.wrap.b32 $0, $1, $2, $3;"
                words = [
                    ptx.asm(text, low, high, self._skews[i], results=[Int32], pure=True)[0]
                    for low, high in pairwise(words)
                ]
            columns.append(words)
        return columns

    def _load_elements(self, k: int) -> Columns:
        """The words of each column's chunk. The four threads of a column all load the same."""
        pipeline, layout = self._pipeline, self._pipeline.b
        base = pipeline.base + self._state.index * pipeline.stage_bytes + pipeline.a.bytes
        thread = layout.offset(0, self._first)
        return [
            [
                word
                for piece in range(k, k + self._chunk, _PIECE)
                for word in ptx.load_shared(layout.address(base, thread, piece // 2, line), 16)
            ]
            for line in self._lines
        ]

    def _scale_of(self, k: int, pair: int) -> tuple[int, int]:
        """The word and the byte that scale one of a column's pairs in the chunk at `k`."""
        return divmod((k + pair // 2 * _MMA_K) // self._mixed_input.values, 4)

    def _convert(self, elements: Columns, scales: Columns, k: int) -> Columns:
        """Each column's pairs of bf16 in the chunk at `k`: two for each WGMMA."""
        factors = e2m1.e8m0_factors if self._mixed_input.encoding == "e8m0" else e2m1.e4m3_factors
        columns: Columns = []
        for words, its_scales in zip(elements, scales, strict=True):
            columns.append([])
            for i in range(0, len(words), 2):
                word, byte = self._scale_of(k, i)
                factor = factors(its_scales[word])[byte]
                raw = e2m1.pairs(words[i], words[i + 1], self._picked)
                columns[-1] += [e2m1.multiply(pair, factor) for pair in raw]
        return columns

    def _enlarge(self, pairs: Columns, scales: Columns, k: int) -> Columns:
        def enlarged(pair: Any, words: list[Any], word: int, byte: int) -> Any:
            root = e2m1.e8m0_root(words[word], byte)
            return e2m1.multiply(e2m1.multiply(pair, root), root)

        return [
            [enlarged(pair, words, *self._scale_of(k, i)) for i, pair in enumerate(column)]
            for column, words in zip(pairs, scales, strict=True)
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
            values[row, col] = (
                value * e2m1.E4M3_DEFICIT if self._mixed_input.encoding == "e4m3" else value
            )
        return values
