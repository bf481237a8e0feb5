"""Backend adapters. Each satisfies `Backend`, and the portable two also have the light ops."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, Protocol

from hybrid._core.device import Device
from hybrid._core.operands import Operands
from hybrid._core.problem import Problem, Sizes
from hybrid.config import GemmConfig

# Runs on the current stream, at the planned sizes or smaller ones. The operands' device is current.
Launch = Callable[[Operands, Sizes], None]
FixedLaunch = Callable[[Operands], None]  # at one size

_SIZES_PER_PLAN = 64


class Backend(Protocol):
    def unavailable(self, device: Device) -> str | None:
        """Why this backend runs nothing on `device`, or None."""

    def decline(self, problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
        """Why this available backend cannot run `problem` as `wanted`, or None."""

    def candidates(
        self, problem: Problem, device: Device, wanted: GemmConfig
    ) -> Iterator[GemmConfig]:
        """The complete configs that agree with `wanted`, the heuristic's choice first."""

    def plan(self, problem: Problem, device: Device, config: GemmConfig) -> Launch:
        """Does all that depends on metadata alone. A plan owns no device memory."""


@cache
def adapter(backend: str) -> Any:
    """A backend's package, imported on first use: "cute_sm90" is in cute/sm90."""
    return import_module(f".{backend.replace('_', '.')}", __package__)


def for_each_size(problem: Problem, plan: Callable[[Problem], FixedLaunch]) -> Launch:
    """For launches that have their sizes built in: plans each new size when it first comes."""
    planned = lru_cache(_SIZES_PER_PLAN)(lambda sizes: plan(problem.resized(sizes)))
    return lambda operands, sizes: planned(sizes)(operands)


def persistent_ctas(problem: Problem, device: Device, per_sm: int) -> int:
    """How many CTAs a persistent launch has, if `per_sm` of them fit in an SM."""
    # A GPU spreads CTAs out before it doubles them up, so only `sm_count` CTAs leave SMs free.
    return problem.sm_count * (per_sm if problem.sm_count >= device.sm_count else 1)
