"""The mixed-input mainloop for the fewest rows, where converting b is all that takes time.

WGMMA reads a from shared memory, which fixes the order of K: each thread needs two of every eight
elements of b, and has to pick them out. `mma.sync` takes both operands from registers, so any order
will do. Here each of a column's four threads takes 16 consecutive elements of every 64, of a and b
alike. The accumulator's layout is the same.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from ..dsl import ptx
from ..dsl.control_flow import loop, where
from ..formats.mixed_input import Columns
from ..schedulers.queue import WorkTile
from .mixed_input import MixedInputMainloop, assign, current, variables

_MMA_ROWS = 8  # of a
_RUN = 16  # consecutive elements in each thread
_CHUNK = 4 * _RUN


class WarpMmaMainloop(MixedInputMainloop):
    def run(self, tile: WorkTile) -> None:
        pipeline, converter = self._pipeline, self._converter
        converter.begin(tile)
        for acc in self._acc:
            acc.fill(0.0)
        for index in loop(pipeline.k_tiles(tile)):
            self._state.wait_full(pipeline.full)  # nothing here reads in the async proxy
            address = pipeline.scales(self._scale_state.index)
            scales = converter.load_scales(address, tile.first_k + index * pipeline.variant.tile_k)
            slow = None
            if converter.has_slow_path:
                slow = cute.arch.vote_any_sync(converter.needs_slow_path(address) != 0)
            self._multiply_stage(scales, slow)
            pipeline.release(self._state.index, after=self._zero_once_loaded())
            self._state.advance()
            self._scale_state.advance()

    def _zero_once_loaded(self) -> Any:
        """An arrival can overtake a queued load, and TMA then overwrites what that has yet to read.

        Every load feeds an accumulator, so depending on those does the work of a proxy fence.
        """
        zero = Int32(cute.arch.grid_dim()[1] >> 1)  # ptxas cannot tell
        for acc in self._acc:
            for first in range(0, cute.size(acc), 4):
                zero &= ptx.as_word(acc[first])
        return zero

    def _multiply_stage(self, scales: Columns, slow: Any) -> None:
        pipeline, lane = self._pipeline, cute.arch.lane_idx()
        a, b, packing = pipeline.a, pipeline.b, pipeline.variant.format.b_packing
        base, run = pipeline.base + self._state.index * pipeline.stage_bytes, (lane & 3) * _RUN
        in_a = a.offset(lane >> 2, run)
        in_b = b.offset(run >> (packing.bit_length() - 1), self._first)

        def load_b(k: int) -> Columns:
            addresses = (b.address(base + a.bytes, in_b, k // packing, at) for at in self._lines)
            return [ptx.load_shared(address, _RUN // packing) for address in addresses]

        def load_a(row: int, k: int) -> list[Any]:
            addresses = (a.address(base, in_a, row, k + i) for i in range(0, _RUN, 8))
            return [word for address in addresses for word in ptx.load_shared(address, 16)]

        elements = load_b(0)
        for k in range(0, a.cols, _CHUNK):
            following = load_b(k + _CHUNK) if k + _CHUNK < a.cols else []
            rows = {row: load_a(row, k) for row in range(0, a.rows, _MMA_ROWS)}
            pairs, elements = self._converter.convert(elements, scales, k), following
            if slow is not None:
                held = variables(pairs)
                for _ in loop(where(slow, 2, 0)):  # ptxas would predicate a branch, not take it
                    assign(held, self._converter.enlarge(current(held), scales, k))
                pairs = current(held)
            for row, words in rows.items():
                self._mma_sync(pairs, words, row)

    def _mma_sync(self, pairs: Columns, a: list[Any], row: int) -> None:
        """Multiplies one chunk of K, for eight rows of a."""
        dtype = "f16" if self._pipeline.variant.operands.a.dtype == "float16" else "bf16"
        text = f"mma.sync.aligned.m16n8k16.row.col.f32.{dtype}.{dtype}.f32 " + ", ".join(
            ptx.operands(*each) for each in ((0, 4), (4, 4), (8, 2), (10, 4))
        )
        registers = range(row // 2, row // 2 + 4)
        for acc, left, right in zip(self._acc, pairs[::2], pairs[1::2], strict=True):
            sums = [acc[i] for i in registers]
            for i in range(0, len(a), 2):
                inputs = (left[i], right[i], left[i + 1], right[i + 1], a[i], a[i + 1], *sums)
                sums = ptx.asm(text + ";", *inputs, results=[Float32] * 4)
            for i, value in zip(registers, sums, strict=True):
                acc[i] = value
