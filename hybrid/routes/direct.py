"""What a route is, and the simplest one: a single backend's GEMM."""

from collections.abc import Callable
from typing import NamedTuple

from .. import dispatch
from ..backends import Launch
from ..config import GemmConfig
from ..device import Device
from ..dispatch import Decision
from ..problem import Problem


class Request(NamedTuple):
    """What a route depends on, apart from the problem."""

    op: str
    device: Device
    wanted: GemmConfig
    forced: str | None

    @property
    def tuned(self) -> str:
        return dispatch.tuned_backend(self.device, self.forced)


class Route(NamedTuple):
    steps: tuple[Decision, ...]  # as `explain` shows them
    plan: Callable[[], Launch]


def offers_tuned(request: Request) -> bool:
    allowed = request.forced in (None, request.tuned)
    return allowed and dispatch.unavailable(request.tuned, request.device, request.forced) is None


def tuned_flaw(request: Request, problem: Problem) -> str | None:
    return dispatch.adapter(request.tuned).decline(problem, request.device, request.wanted)


def direct(request: Request, problem: Problem) -> Route:
    op, device, wanted, forced = request
    decision = dispatch.decide(op, problem, device, wanted, forced)

    def plan() -> Launch:
        if forced is None:
            dispatch.warn_if_slow(decision, problem, device)
        return dispatch.adapter(decision.backend).plan(problem, device, decision.config or wanted)

    return Route((decision,), plan)
