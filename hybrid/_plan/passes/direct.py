"""What a plan is, and the simplest ones: a single backend's GEMM, and no GEMM at all."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from hybrid import _backends
from hybrid._backends import Launch
from hybrid._core.device import Device
from hybrid._core.operands import Operands
from hybrid._core.problem import Problem, Sizes
from hybrid._plan import dispatch
from hybrid._plan.dispatch import Decision
from hybrid.config import GemmConfig


class Request(NamedTuple):
    """What a plan depends on, apart from the problem."""

    op: str
    device: Device
    wanted: GemmConfig
    forced: str | None


class Plan(NamedTuple):
    steps: tuple[Decision, ...]  # as `explain` shows them
    build: Callable[[], Launch]


def usable_cute_backend(request: Request) -> str | None:
    """The CuTe backend that the call may use on its device, if there is one."""
    _, device, _, forced = request
    name = dispatch.cute_backend(device, forced)
    usable = forced in (None, name) and dispatch.unavailable(name, device, forced) is None
    return name if usable else None


def declined_by(cute: str | None, request: Request, problem: Problem) -> dict[str, str]:
    """As `Decision.declined`: the reason, if there is a CuTe backend and it has one."""
    if cute is None:
        return {}
    reason = _backends.adapter(cute).decline(problem, request.device, request.wanted)
    return {cute: reason} if reason else {}


def direct(request: Request, problem: Problem) -> Plan:
    op, device, wanted, forced = request
    decision = dispatch.decide(op, problem, device, wanted, forced)

    def build() -> Launch:
        if forced is None:
            dispatch.warn_if_slow(decision, problem, device)
        return _backends.adapter(decision.backend).plan(problem, device, decision.config)

    return Plan((decision,), build)


def empty(request: Request, problem: Problem) -> Plan:
    """For a call with no product to compute. Its results can still have elements."""

    def launch(operands: Operands, sizes: Sizes) -> None:
        for name in (*problem.zero_padding, "drow_scale", "out_scales", "out_global"):
            if (result := getattr(operands, name)) is not None:
                result.zero_()

    backend = request.forced or ("torch" if request.device.kind == "cpu" else "triton")
    step = Decision(f"{request.op} with an empty result, which launches nothing", backend)
    return Plan((step,), lambda: launch)


def light_step(what: str, gemm: Plan, declined: dict[str, str]) -> Decision:
    """A pass of the quantizer beside `gemm`, which is Triton's under any GPU backend."""
    backend = next((step for step in gemm.steps if step.config), gemm.steps[0]).backend
    return Decision(what, "torch" if backend == "torch" else "triton", None, declined)


def signal_all(problem: Problem, operands: Operands) -> None:
    """For a plan whose groups are complete only after its last pass."""
    if operands.signals is not None:
        operands.signals.view(torch.int32).add_(problem.sm_count)
