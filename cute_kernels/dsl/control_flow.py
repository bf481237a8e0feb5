"""Run-time control flow for kernels that are traced as ordinary Python.

Kernels are traced without the DSL's source rewriting. Python's own ``if`` and ``for`` therefore act
at compile time, and only the constructs here branch or loop on the GPU. A value that must outlive a
branch or an iteration lives in a `Var`.

Start a loop's generator in the ``for`` statement itself, and keep it in no variable. An exception
then closes it in order with the enclosing blocks, which leaves the DSL fit for another compile.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cutlass import (
    Boolean,
    Int32,
    LoopUnroll,
    cute,
    for_generate,
    select_,
    yield_out,
)

from . import private


class Var:
    """A mutable register."""

    def __init__(self, value: Any, dtype: Any = Int32) -> None:
        self._cell = cute.make_rmem_tensor(1, dtype)
        self._dtype = dtype
        self.set(value)

    def get(self) -> Any:
        return self._cell[0]

    def set(self, value: Any) -> None:
        self._cell[0] = self._dtype(value)


def when(condition: Any) -> AbstractContextManager[None]:
    """``with when(c):`` runs its body where c holds."""
    return private.branch(condition, has_else=False)[0]


@contextmanager
def elect_one() -> Iterator[None]:
    """Runs its body on one lane of the warp, always the same one, and then reconverges."""
    with cute.arch.elect_one():
        yield
    # Without an explicit join, ptxas assumes that the warp stays diverged.
    cute.arch.sync_warp()


def if_else(condition: Any) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The two arms of one branch, as context managers. Enter both."""
    then, otherwise = private.branch(condition, has_else=True)
    return then, otherwise


def loop(count: Any) -> Iterator[Any]:
    """``for i in loop(n):`` is a run-time loop that is not unrolled."""
    for i in for_generate(Int32(count), unroll=LoopUnroll(count=1)):
        yield Int32(i)
        yield_out()


def while_loop(fetch: Callable[[], tuple[Any, Sequence[Any]]], count: int) -> Iterator[list[Any]]:
    """Loops over the `count` Int32 values that `fetch` returns, while its first result holds."""
    with private.while_body(fetch, count) as values:
        yield values


def where(condition: Any, if_true: Any, if_false: Any, dtype: Any = Int32) -> Any:
    values = (Boolean(condition), dtype(if_true), dtype(if_false))
    return dtype(select_(*(value.ir_value() for value in values)))


def clamp(x: Any, low: Any, high: Any) -> Any:
    return where(x < low, low, where(x > high, high, x))
