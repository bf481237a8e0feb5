"""The adapter of the Hopper kernel."""

from collections.abc import Iterator

from hybrid._backends import Launch
from hybrid._backends.cute import support, unavailable_reason
from hybrid._backends.global_scales import folded, with_folding
from hybrid._core.device import Device
from hybrid._core.problem import Problem
from hybrid.config import GemmConfig

from . import cost, heuristic, swap
from .formats import kernel_format
from .heuristic import variant

__all__ = ["candidates", "decline", "nanoseconds", "plan", "unavailable", "variant"]


def unavailable(device: Device) -> str | None:
    return unavailable_reason("cute_sm90", device)


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    if isinstance(format := kernel_format(problem), str):
        return format
    return support.unsupported_reason(problem) or heuristic.no_config_reason(problem, wanted)


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> Iterator[GemmConfig]:
    return heuristic.ranked(problem, wanted)


def nanoseconds(problem: Problem, config: GemmConfig) -> float:
    likely = swap.oriented(problem, config).likely
    return cost.nanoseconds(likely, variant(problem, config), config.split_k or 1)


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    from hybrid._backends.cute import launch  # imports the DSL

    kernel = variant(problem, config)

    def plan_kernel(seen: Problem) -> Launch:
        return with_folding(seen, launch.plan(folded(seen), kernel, config, device, "sm_90a"))

    return swap.plan(problem, plan_kernel) if config.swap_ab else plan_kernel(problem)
