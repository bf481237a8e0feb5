"""The CuTe DSL kernel for Hopper."""

from functools import cache
from importlib import import_module

from ..config import GemmConfig
from ..device import Device
from ..problem import Problem
from . import Launch, cute_problem, cute_sm90_heuristic


@cache
def _toolchain_flaw() -> str | None:
    try:
        import_module(f"{__package__}.cute_plan")
    except Exception as error:  # a broken installation can raise anything
        return f"the CuTe DSL cannot be imported ({type(error).__name__}: {error})"
    return None


def unavailable(device: Device) -> str | None:
    if (device.kind, device.capability) != ("cuda", (9, 0)):
        return f"it needs compute capability 9.0, which {device.name} does not have"
    return _toolchain_flaw()


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    return cute_problem.flaw(problem) or cute_sm90_heuristic.flaw(problem, wanted)


def configure(problem: Problem, device: Device, wanted: GemmConfig) -> GemmConfig:
    return cute_sm90_heuristic.choose(problem, device, wanted)


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> list[GemmConfig]:
    return cute_sm90_heuristic.ranked(problem, device, wanted)


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    from . import cute_plan  # imports the DSL

    return cute_plan.plan(problem, device, config, "sm_90a")
