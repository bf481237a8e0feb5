"""`explain`: runs an op on fake tensors, and collects the decisions of its operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hybrid._core.torch_internals import FakeTensorMode, TorchDispatchMode
from hybrid._plan.dispatch import Decision
from hybrid.config import GemmConfig

from .library import STEPS


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call would run.

    Attributes:
        backend, config, declined: the decision for the op's first GEMM, if it has one.
        steps: the decision for each of its launches, in order.
    """

    backend: str
    config: GemmConfig | None
    declined: dict[str, str]
    steps: tuple[Decision, ...]

    def __repr__(self) -> str:
        return "\n".join(map(str, self.steps))


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Decision] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in STEPS:
            self.steps += STEPS[op](*args)
        return op(*args, **kwargs or {})


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says where ``op(*args, **kwargs)`` would run and why, without launching anything.

    `op` is one of `hybrid.ops`, or a function that calls them. Bad arguments raise as in the call,
    except for those that take memory to see: overlaps, and bad index values.
    """
    with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True), _Recorder() as recorder:
        op(*args, **kwargs)
    if not (steps := tuple(recorder.steps)):
        raise ValueError(f"op is {op!r}, which runs no hybrid kernel; expected one of hybrid.ops")
    main = next((step for step in steps if step.config is not None), steps[0])
    return Explanation(main.backend, main.config, main.declined, steps)
