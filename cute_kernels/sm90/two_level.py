"""The 16-bit mainloop for long sums.

The tensor cores truncate as they accumulate, so their error grows in proportion to K. Here they sum
only a chunk of K at a time, and ordinary fp32 additions, which round, sum the chunks.
"""

from collections.abc import Callable
from typing import Any

from cutlass import cute

from ..dsl.control_flow import Var, when, while_loop
from ..schedulers.maps import minimum
from .mainloop import Mainloop

_CHUNK_K = 512


class TwoLevelMainloop(Mainloop):
    def _multiply(self, blocks: int, k_tiles: Any, on_issued: Callable[[], None]) -> None:
        per_chunk = _CHUNK_K // self._pipeline.variant.tile_k
        sums = [(self._new_accumulator(), acc) for (acc,) in self._acc[:blocks]]
        for total, _ in sums:
            total.fill(0.0)
        remaining = Var(k_tiles)

        def after_chunk() -> None:
            with when(remaining.get() <= 0):
                on_issued()

        for (left,) in while_loop(lambda: (remaining.get() > 0, [remaining.get()]), 1):
            remaining.set(left - per_chunk)
            super()._multiply(blocks, minimum(left, per_chunk), after_chunk)
            for total, acc in sums:
                total.store(total.load() + acc.load())
        for total, acc in sums:
            cute.basic_copy(total, acc)
