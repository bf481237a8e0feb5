"""What a benchmark is made of. Cases hold no tensors, and pickle, so workers can build them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16
MICROSECONDS = "µs"  # the unit of a case that is reported as a time instead of a rate

Inputs = dict[str, Any]  # our op's arguments, by name
Run = Callable[[], Any]
Bind = Callable[[Callable[..., Any], Inputs], Run]


def bind_plainly(function: Callable[..., Any], inputs: Inputs) -> Run:
    return partial(function, **inputs)


def _unchanged(result: Any, inputs: Inputs) -> Any:
    return result


@dataclass(frozen=True)
class Peer:
    """A rival in one config. Of the peers with one name, the fastest is timed against us.

    Attributes:
        function: takes what `prepare` returns.
        needs: the module that it imports; the peer is skipped where its package is missing.
        hopper: whether it is skipped on anything but a Hopper GPU.
        compiles: roughly, the seconds that its first call takes to fill a disk cache.
        kernel: names what it compiles, if that is the same at every size.
        prepare: turns our inputs into its own. This is not timed.
        restore: given its result and our inputs, that result in our layout. This is not timed.
            None marks a yardstick, which computes something else and so is not checked.
        bind: replaces the case's.
        moves: if set, it moves this many bytes, and its time is scaled to the case's bytes.
    """

    name: str
    function: Callable[..., Any]
    variant: str = ""
    needs: str = "torch"
    hopper: bool = False
    compiles: float = 0
    kernel: str | None = None
    prepare: Callable[[Inputs], Inputs] = dict
    restore: Callable[[Any, Inputs], Any] | None = _unchanged
    bind: Bind | None = None
    moves: int | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.variant}".strip()


@dataclass(frozen=True)
class Case:
    """One problem.

    Attributes:
        op: the public op, called with `inputs` and its default config.
        checker: given the inputs, returns a function that raises on a wrong result.
        work: given the inputs and our result, the operations or bytes needed, as `unit` says.
        bind: turns the op, or a peer, and the inputs into what is timed.
        backend: forced on the op; None leaves the choice to the dispatcher.
        burst: if set, the host's work is timed instead of the device's, over so many calls at once.
        goal: if set, we may take this multiple of the peer's time for a ratio of 1.
        recorded: a rival's seconds from an earlier run on an H100, which this run does not measure.
        kept: given the inputs, the bytes kept for backward over the preactivation's.
    """

    name: str
    op: Callable[..., Any]
    inputs: Callable[[], Inputs]
    checker: Callable[[Inputs], Callable[..., None]]
    work: Callable[[Inputs, Any], float]
    peers: tuple[Peer, ...]
    unit: str = "TFLOP/s"
    bind: Bind = bind_plainly
    backend: str | None = None
    burst: int = 0
    goal: float | None = None
    recorded: float | None = None
    kept: Callable[[Inputs], float] | None = None


@dataclass(frozen=True)
class Suite:
    """Its figure is the geometric mean, over its cases, of the fastest peer's time over ours."""

    floor: float | None
    target: float | None
    cases: list[Case]
    worst: float = 0.95  # no case may fall under this share of the floor
