"""Run-time control flow for kernels that are traced as ordinary Python.

Kernels are traced without the DSL's source rewriting. Python's own ``if`` and ``for`` therefore act
at compile time, and only the constructs here branch or loop on the GPU. A value that must outlive a
branch or an iteration lives in a `Var`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cutlass import Boolean, Int32, LoopUnroll, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, scf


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


@contextmanager
def _inside(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.yield_([])


def when(condition: Any) -> AbstractContextManager[None]:
    """``with when(c):`` runs its body where c holds."""
    return _inside(scf.IfOp(Boolean(condition).ir_value()).then_block)


@contextmanager
def elect_one() -> Iterator[None]:
    """Runs its body on one lane of the warp, always the same one, and then reconverges."""
    with cute.arch.elect_one():
        yield
    # Without an explicit join, ptxas assumes that the warp stays diverged.
    cute.arch.sync_warp()


def if_else(condition: Any) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """The two arms of one branch, as context managers. Enter both."""
    branch = scf.IfOp(Boolean(condition).ir_value(), has_else=True)
    return _inside(branch.then_block), _inside(branch.else_block)


def loop(count: Any) -> Iterator[Any]:
    """``for i in loop(n):`` is a run-time loop that is not unrolled."""
    op = scf.ForOp(*(Int32(bound).ir_value() for bound in (0, count, 1)))
    op.attributes["loop_annotation"] = LoopUnroll(count=1)
    with _inside(op.body):
        yield Int32(op.induction_variable)


def while_loop(fetch: Callable[[], tuple[Any, Sequence[Any]]], count: int) -> Iterator[list[Any]]:
    """Loops over the `count` Int32 values that `fetch` returns, while its first result holds."""
    types = [Int32.mlir_type] * count
    op = scf.WhileOp(types, [])
    with ir.InsertionPoint(op.before.blocks.append()):
        more, values = fetch()
        scf.ConditionOp(Boolean(more).ir_value(), [Int32(value).ir_value() for value in values])
    body = op.after.blocks.append(*types)
    with _inside(body):
        yield [Int32(argument) for argument in body.arguments]


def where(condition: Any, if_true: Any, if_false: Any, dtype: Any = Int32) -> Any:
    values = (Boolean(condition), dtype(if_true), dtype(if_false))
    return dtype(arith.select(*(value.ir_value() for value in values)))


def clamp(x: Any, low: Any, high: Any) -> Any:
    return where(x < low, low, where(x > high, high, x))
