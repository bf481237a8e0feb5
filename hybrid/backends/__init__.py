"""Backend adapters. Each is a module that satisfies `Backend`, named after its backend."""

from collections.abc import Callable
from typing import Protocol

from ..config import GemmConfig
from ..device import Device
from ..problem import Operands, Problem

# Runs on the current stream. The caller has made the operands' device the current one.
Launch = Callable[[Operands], None]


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
