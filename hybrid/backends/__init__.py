"""Backend adapters. Each is a module that satisfies `Backend`, named after its backend."""

from collections.abc import Callable
from typing import Protocol

from ..config import GemmConfig
from ..device import Device
from ..problem import Operands, Problem

# Runs on the current stream. The caller has made the operands' device the current one.
Launch = Callable[[Operands], None]


def resident_ctas(problem: Problem, device: Device, per_sm: int) -> int:
    """How many CTAs a persistent launch has, if `per_sm` of them fit in an SM."""
    # A GPU spreads CTAs out before it doubles them up, so only `sm_count` CTAs leave SMs free.
    return problem.sm_count * (per_sm if problem.sm_count >= device.sm_count else 1)


class Backend(Protocol):
    def unavailable(self, device: Device) -> str | None:
        """Why this backend runs nothing on `device`, or None."""

    def decline(self, problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
        """Why this available backend cannot run `problem` as `wanted`, or None."""

    def configure(self, problem: Problem, device: Device, wanted: GemmConfig) -> GemmConfig:
        """`wanted`, completed by the heuristic. Compiles and launches nothing."""

    def candidates(self, problem: Problem, device: Device, wanted: GemmConfig) -> list[GemmConfig]:
        """The complete configs that `configure` chooses among, from its choice to the worst."""

    def plan(self, problem: Problem, device: Device, config: GemmConfig) -> Launch:
        """Does all that depends on metadata alone. A plan owns no device memory."""
