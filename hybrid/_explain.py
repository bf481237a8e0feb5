"""`explain`: runs an op on fake tensors and collects the dispatcher's decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses import FakeTensorMode

from .config import GemmConfig
from .dispatch import Decision, recording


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


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Says where ``op(*args, **kwargs)`` would run and why, without launching anything.

    `op` is one of `hybrid.ops`, or a function that calls them. Bad arguments raise as in the call,
    except for those that take memory to see: overlaps, and bad index values.
    """
    steps: list[Decision] = []
    token = recording.set(steps)
    try:
        with torch.no_grad(), FakeTensorMode(allow_non_fake_inputs=True):
            op(*args, **kwargs)
    finally:
        recording.reset(token)
    if not steps:
        raise ValueError(f"op is {op!r}, which runs no hybrid kernel; expected one of hybrid.ops")
    main = next((step for step in steps if step.config is not None), steps[0])
    return Explanation(main.backend, main.config, main.declined, tuple(steps))
