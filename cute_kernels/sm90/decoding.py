"""The mainloop for an FP4 b, which is decoded to bf16 in registers.

Only WGMMA's left operand can come from registers, and only its right one can be narrow. So this
computes the transpose: each consumer takes half of the tile's columns, in blocks of 64, and all of
its rows. One chunk of K is decoded while the one before it is multiplied.
"""

from functools import reduce
from itertools import chain, pairwise
from operator import or_
from typing import Any

from cutlass import BFloat16, Float32, Int32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from .. import ptx
from ..arguments import Arguments
from ..columns import nearest_column
from ..epilogue.fragment import Values
from ..load import Stages
from ..ring import Cursor
from ..schedulers.queue import Tile
from ..trace import Var, either, times, when
from . import e2m1
from .fragments import SwappedFragments
from .mainloop import clear, operand
from .resources import BLOCK_ROWS, CONSUMERS, residents

Columns = list[list[Any]]  # words, for each of a thread's columns

_STEP = 16  # the depth of one WGMMA
_PIECE = 32  # the elements of one 16-byte load


class DecodingMainloop:
    def __init__(
        self, stages: Stages, arguments: Arguments, consumer: Any, fragments: SwappedFragments
    ) -> None:
        variant = stages.variant
        assert variant.decoding
        self._stages, self._arguments, self._fragments = stages, arguments, fragments
        self._decoding = variant.decoding
        self._cursor, self._scales = Cursor(stages.count), Cursor(stages.scale_slots)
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
        a = operand(stages, stages.a, stages.base, variant.tile_m, k_major=True)
        self._a = self._mma.make_fragment_B(self._mma.get_slice(0).partition_B(a))

        # This thread's columns, two for each block, and where they lie in b's panel.
        width = variant.tile_n // CONSUMERS
        run = width // 2 if stages.b.halves else width
        self._cols = [c + i for c in range(0, width, BLOCK_ROWS) for i in (0, fragments.gap)]
        self._first = consumer * run + fragments.origin.col
        self._lines = [col + col // run * run for col in self._cols]
        watched = cute.arch.lane_idx() * (width // 32)  # see `_large_bits`
        self._watched = consumer * run + watched + (watched & run)
        self._picked = e2m1.selector(fragments.origin.row >> 1)
        self._skews: list[Any] = []
        shape = self._mma.partition_shape_C((BLOCK_ROWS, variant.tile_m))
        self._sums = [cute.make_rmem_tensor(shape, Float32) for _ in self._cols[::2]]
        self._chunk = 4 * _STEP // (len(self._sums) * residents(variant))
        words = variant.scale_words - self._decoding.skewed
        self._coming_scales = [[Var(0) for _ in range(words)] for _ in self._lines]
        self._coming_large = Var(0)
        self._coming = [[Var(0) for _ in range(self._chunk // 8)] for _ in self._lines]

    def _find_skews(self, tile: Tile) -> None:
        """Finds how many bits into a word each column's scales start."""
        geometry = self._arguments.geometry
        origin = Int32(self._arguments.at.b_scales + geometry.b_scales.group * tile.group)
        self._skews = []
        for line in self._lines if self._decoding.skewed else ():
            col = nearest_column(self._stages.variant, geometry.n, tile.n, self._first + line)
            self._skews.append((origin + Int32(geometry.b_scales.line) * col) << 3)

    def run(self, tile: Tile) -> None:
        """No MMA is in flight when the loop turns, or ptxas would serialise them all."""
        stages, cursor, count = self._stages, self._cursor, self._stages.blocks(tile)
        self._find_skews(tile)
        for sums in self._sums:
            clear(sums)
        stages.wait_filled(cursor)
        self._open_stage()
        for index in times(count):
            scales = [[word.get() for word in words] for words in self._coming_scales]
            if self._decoding.encoding == "e4m3":
                self._stage(scales, index + 1 < count, large=False)
                continue
            mostly, seldom = either(cute.arch.vote_all_sync(self._coming_large.get() == 0))
            with mostly:
                self._stage(scales, index + 1 < count, large=False)
            with seldom:
                self._stage(scales, index + 1 < count, large=True)

    def _open_stage(self) -> None:
        """Loads a stage's scales, and decodes its first chunk."""
        scales = self._load_scales()
        if self._decoding.encoding == "e8m0":
            self._coming_large.set(self._large_bits())
        decoded = self._decode(self._load_elements(0), scales, 0)
        for registers, words in zip(
            (*self._coming_scales, *self._coming), (*scales, *decoded), strict=True
        ):
            for register, word in zip(registers, words, strict=True):
                register.set(word)

    def _stage(self, scales: Columns, more: Any, large: bool) -> None:
        """With `large`, some scale needs more than one multiplication, which weights seldom do."""
        stages, slot = self._stages, self._cursor.slot
        pairs = [[word.get() for word in words] for words in self._coming]
        for k in range(0, stages.variant.tile_k, self._chunk):
            following = k + self._chunk
            last = following == stages.variant.tile_k
            elements = [] if last else self._load_elements(following)
            self._multiply(self._enlarge(pairs, scales, k) if large else pairs, k)
            warpgroup.wait_group(1)  # the chunk before this one has left its registers
            if not last:
                pairs = self._decode(elements, scales, following)
        self._cursor.advance()
        self._scales.advance()
        with when(more):
            stages.wait_filled(self._cursor)
            self._open_stage()
        warpgroup.wait_group(0)
        stages.release(slot)

    def _large_bits(self) -> Any:
        """Each warp looks at all of the consumer's columns, as all four must take one branch."""
        variant = self._stages.variant
        base = self._stages.scales(self._scales.slot)[1] + 4 * self._watched
        planes = (base + 4 * word * variant.tile_n for word in range(variant.scale_words))
        words = chain(*(ptx.load_shared(plane, 8 * len(self._sums)) for plane in planes))
        return reduce(or_, words) & e2m1.LARGE_BITS

    def _load_scales(self) -> Columns:
        """The words of each column's scales in this stage."""
        variant, columns = self._stages.variant, []
        base = self._stages.scales(self._scales.slot)[1] + 4 * self._first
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
        stages, panel = self._stages, self._stages.b
        base = stages.base + self._cursor.slot * stages.bytes + stages.a.bytes
        thread = panel.offset(0, self._first)
        return [
            [
                word
                for piece in range(k, k + self._chunk, _PIECE)
                for word in ptx.load_shared(panel.address(base, thread, piece // 2, line), 16)
            ]
            for line in self._lines
        ]

    def _scale_of(self, k: int, pair: int) -> tuple[int, int]:
        """The word and the byte that scale one of a column's pairs in the chunk at `k`."""
        return divmod((k + pair // 2 * _STEP) // self._decoding.values, 4)

    def _decode(self, elements: Columns, scales: Columns, k: int) -> Columns:
        """Each column's pairs of bf16 in the chunk at `k`: two for each WGMMA."""
        factors = e2m1.e8m0_factors if self._decoding.encoding == "e8m0" else e2m1.e4m3_factors
        columns: Columns = []
        for words, its_scales in zip(elements, scales, strict=True):
            columns.append([])
            for i in range(0, len(words), 2):
                word, byte = self._scale_of(k, i)
                factor = factors(its_scales[word])[byte]
                raw = e2m1.pairs(words[i], words[i + 1], self._picked)
                columns[-1] += [e2m1.times(pair, factor) for pair in raw]
        return columns

    def _enlarge(self, pairs: Columns, scales: Columns, k: int) -> Columns:
        def enlarged(pair: Any, words: list[Any], word: int, byte: int) -> Any:
            root = e2m1.e8m0_root(words[word], byte)
            return e2m1.times(e2m1.times(pair, root), root)

        return [
            [enlarged(pair, words, *self._scale_of(k, i)) for i, pair in enumerate(column)]
            for column, words in zip(pairs, scales, strict=True)
        ]

    def _multiply(self, pairs: Columns, k: int) -> None:
        layout = cute.make_layout(self._mma.partition_shape_A((BLOCK_ROWS, _STEP)))
        warpgroup.fence()
        for step in range(self._chunk // _STEP):
            a = self._a[None, None, k // _STEP + step, self._cursor.slot]
            for block, sums in enumerate(self._sums):
                registers = cute.make_rmem_tensor(4, Int32)
                for i in range(4):
                    registers[i] = pairs[2 * block + i % 2][2 * step + i // 2]
                b = cute.make_tensor(cute.recast_ptr(registers.iterator, dtype=BFloat16), layout)
                cute.gemm(self._mma, sums, b[None, None, 0], a, sums)
        warpgroup.commit_group()

    def read(self, block: int, first: int, cols: int) -> Values:
        """This thread's cells of some accumulator columns."""
        values = {}
        for row, col in self._fragments.cells(cols):
            piece, half = divmod(self._cols.index(first + col), 2)
            line = block * self._fragments.rows + row
            value = self._sums[piece][line // 8 * 4 + 2 * half + line % 2]
            values[row, col] = (
                value * e2m1.E4M3_DEFICIT if self._decoding.encoding == "e4m3" else value
            )
        return values
