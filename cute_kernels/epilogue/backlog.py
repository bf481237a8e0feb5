"""Results that wait in registers, and are stored while the next tile is multiplied.

Cooperative consumers leave the tensor cores idle during their epilogue, most of which is waiting
for a slot. Rounded to 16 bits, most steps fit beside the next tile's accumulator instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..tma import Place
from ..trace import Var, times, when, where
from .buffers import Buffers
from .fragment import Packed
from .part import Part
from .staging import Staging

Panels = dict[int, Packed]  # by offset in an output slot


class Backlog:
    """Holds `buffers.held` steps of a part that has one block of rows.

    Each step must be emitted exactly once between two calls of `open`.
    """

    def __init__(
        self,
        buffers: Buffers,
        staging: Staging,
        blank: Panels,
        store: Callable[[Place, Any], None],
    ) -> None:
        self._buffers, self._staging, self._blank, self._store = buffers, staging, blank, store
        self.steps = buffers.held
        # Steps that are not held are the first and the last, which finds the slot free again.
        self._first = (buffers.variant.tile_cols // buffers.cols - self.steps + 1) // 2
        self._words = [
            {at: [[Var(w) for w in run] for run in panel.words] for at, panel in blank.items()}
            for _ in range(self.steps)
        ]
        self._place = [Var(0) for _ in range(4)]  # of the first held step, up to its `end`

    def holds(self, col: int) -> bool:
        return 0 <= col // self._buffers.cols - self._first < self.steps

    def keep(self, col: int, panels: Panels) -> None:
        held = self._words[col // self._buffers.cols - self._first]
        for at, panel in panels.items():
            for registers, words in zip(held[at], panel.words, strict=True):
                for register, word in zip(registers, words, strict=True):
                    register.set(word)

    def open(self, part: Part) -> None:
        """Names the part whose steps have just been kept."""
        place = part.place(0, self._first * self._buffers.cols)
        place = place._replace(end=where(part.has_rows(0), place.end, 0))
        for register, value in zip(self._place, place, strict=False):
            register.set(value)

    def emit(self, step: Any) -> None:
        place = Place(*(register.get() for register in self._place))
        place = place._replace(col=place.col + step * self._buffers.cols)

        def write(base: Any) -> None:
            for i, held in enumerate(self._words):
                with when(step == i):
                    for at, panel in self._blank.items():
                        panel.put(base + at, [[word.get() for word in run] for run in held[at]])

        with when(place.row < place.end):
            self._staging.emit(write, partial(self._store, place))

    def flush(self) -> None:
        for step in times(self.steps):
            self.emit(step)
