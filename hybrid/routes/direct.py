"""What a route is, and the simplest one: a single backend's GEMM."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .. import dispatch
from ..backends import Launch
from ..config import GemmConfig
from ..device import Device
from ..dispatch import Decision
from ..problem import Operands, Problem


class Request(NamedTuple):
    """What a route depends on, apart from the problem."""

    op: str
    device: Device
    wanted: GemmConfig
    forced: str | None


class Route(NamedTuple):
    steps: tuple[Decision, ...]  # as `explain` shows them
    plan: Callable[[], Launch]


def usable_tuned_backend(request: Request) -> str | None:
    """The CuTe backend that the call may use on its device, if there is one."""
    _, device, _, forced = request
    name = dispatch.tuned_backend(device, forced)
    usable = forced in (None, name) and dispatch.unavailable(name, device, forced) is None
    return name if usable else None


def declined_by(tuned: str | None, request: Request, problem: Problem) -> dict[str, str]:
    """As `Decision.declined`: the reason, if there is a tuned backend and it has one."""
    if tuned is None:
        return {}
    reason = dispatch.adapter(tuned).decline(problem, request.device, request.wanted)
    return {tuned: reason} if reason else {}


def direct(request: Request, problem: Problem) -> Route:
    op, device, wanted, forced = request
    decision = dispatch.decide(op, problem, device, wanted, forced)

    def plan() -> Launch:
        if forced is None:
            dispatch.warn_if_slow(decision, problem, device)
        return dispatch.adapter(decision.backend).plan(problem, device, decision.config or wanted)

    return Route((decision,), plan)


def light_step(what: str, gemm: Route, declined: dict[str, str]) -> Decision:
    """A pass of the quantizer beside `gemm`, which is Triton's under any GPU backend."""
    backend = next(step.backend for step in gemm.steps if step.config)
    return Decision(what, "torch" if backend == "torch" else "triton", None, declined)


def signal_all(problem: Problem, operands: Operands) -> None:
    """For a route whose groups are complete only after its last pass."""
    if operands.signals is not None:
        operands.signals.view(torch.int32).add_(problem.sm_count)
