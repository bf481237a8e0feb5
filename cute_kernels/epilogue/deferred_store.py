"""Deferred stores: results wait in registers, and are stored during the next tile's mainloop.

Cooperative consumers leave the tensor cores idle during their epilogue, most of which is spent
waiting for a free store stage. Rounded to 16 bits, most subtiles fit in registers beside the next
tile's accumulator instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..dsl.control_flow import Var, loop, when, where
from ..memory.tma import Coord
from .buffers import EpilogueBuffers
from .fragment import Packed
from .part import TilePart
from .pipeline import EpiloguePipeline

PackedOutputs = dict[int, Packed]  # by offset in a store stage


class DeferredStore:
    """Holds `buffers.deferred` subtiles of a part that has one block of rows.

    Each subtile must be emitted exactly once between two calls of `open`.
    """

    def __init__(
        self,
        buffers: EpilogueBuffers,
        pipeline: EpiloguePipeline,
        blank: PackedOutputs,
        store: Callable[[Coord, Any], None],
    ) -> None:
        self._buffers, self._pipeline, self._blank, self._store = buffers, pipeline, blank, store
        self.subtiles = buffers.deferred
        # The first and last subtiles are stored at once: by the last, the stage is free again.
        self._first = (buffers.variant.tile_cols // buffers.cols - self.subtiles + 1) // 2
        self._words = [
            {at: [[Var(w) for w in run] for run in layout.words] for at, layout in blank.items()}
            for _ in range(self.subtiles)
        ]
        self._coord = [Var(0) for _ in range(4)]  # of the first deferred subtile, up to its `end`

    def holds(self, col: int) -> bool:
        return 0 <= col // self._buffers.cols - self._first < self.subtiles

    def keep(self, col: int, outputs: PackedOutputs) -> None:
        held = self._words[col // self._buffers.cols - self._first]
        for at, layout in outputs.items():
            for registers, words in zip(held[at], layout.words, strict=True):
                for register, word in zip(registers, words, strict=True):
                    register.set(word)

    def open(self, part: TilePart) -> None:
        """Records where the subtiles that have just been kept belong."""
        coord = part.coord(0, self._first * self._buffers.cols)
        coord = coord._replace(end=where(part.has_rows(0), coord.end, 0))
        for register, value in zip(self._coord, coord, strict=False):
            register.set(value)

    def emit(self, subtile: Any) -> None:
        coord = Coord(*(register.get() for register in self._coord))
        coord = coord._replace(col=coord.col + subtile * self._buffers.cols)

        def write(base: Any) -> None:
            for i, held in enumerate(self._words):
                with when(subtile == i):
                    for at, layout in self._blank.items():
                        layout.put(base + at, [[word.get() for word in run] for run in held[at]])

        with when(coord.row < coord.end):
            self._pipeline.emit(write, partial(self._store, coord))

    def flush(self) -> None:
        for subtile in loop(self.subtiles):
            self.emit(subtile)
