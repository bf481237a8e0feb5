"""What a benchmark is made of. Cases hold no tensors, and pickle, so workers can build them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
DTYPE = torch.bfloat16

Inputs = dict[str, Any]  # our op's arguments, by name
Run = Callable[[], Any]


def bind_plainly(function: Callable[..., Any], inputs: Inputs) -> Run:
    return partial(function, **inputs)


@dataclass(frozen=True)
class Peer:
    """A rival in one config. Of the peers with one name, the fastest is timed against us.

    Attributes:
        function: takes the same arguments as our op.
        needs: the module that it imports; the peer is skipped where that is missing.
        kernel: names what it compiles, if that is the same at every size.
        compiles: whether its first call is slow, and fills a disk cache.
        prepare: turns our inputs into its own, before it is timed.
        moves: if set, it moves this many bytes, and its time is scaled to the case's bytes.
    """

    name: str
    function: Callable[..., Any]
    variant: str = ""
    needs: str = "torch"
    kernel: str | None = None
    compiles: bool = False
    moves: int | None = None
    prepare: Callable[[Inputs], Inputs] = dict


@dataclass(frozen=True)
class Case:
    """One problem.

    Attributes:
        op: the public op, called with `inputs` and its default config.
        checker: given the inputs, returns a function that raises on a wrong result.
        work: given the inputs and our result, the operations or bytes needed, as `unit` says.
        bind: turns the op, or a peer, and the inputs into what is timed.
        backend: forced on the op; None leaves the choice to the dispatcher.
        host: whether to time the host's work instead of the device's.
        kept: given the inputs, the bytes kept for backward over the preactivation's.
    """

    name: str
    op: Callable[..., Any]
    inputs: Callable[[], Inputs]
    checker: Callable[[Inputs], Callable[[Any], None]]
    work: Callable[[Inputs, Any], float]
    peers: tuple[Peer, ...]
    unit: str = "TFLOP/s"
    bind: Callable[[Callable[..., Any], Inputs], Run] = bind_plainly
    backend: str | None = None
    host: bool = False
    kept: Callable[[Inputs], float] | None = None


@dataclass(frozen=True)
class Suite:
    """Its figure is the geometric mean, over its cases, of the fastest peer's time over ours."""

    floor: float
    target: float | None
    cases: list[Case]
    worst: float = 0.9  # no case may fall under this share of the floor
