"""Runs a layer's pass on fake tensors, and records what it would launch."""

from collections.abc import Callable
from typing import Any

import torch

from hybrid import _backends
from hybrid._core.operands import Operands
from hybrid._plan.dispatch import Decision, light_decision

from .layer import LayerInputs, LayerOptions, Planner


class DryRun(Planner):
    def __init__(self, options: LayerOptions, inputs: LayerInputs, first: torch.Tensor) -> None:
        super().__init__(options, inputs, first)
        self.steps: list[Decision] = []
        self.light = _LightOps(self.steps, self.light_backend, inputs.w1.device)

    def gemm(self, *args: Any, **options: Any) -> Callable[[Operands], None]:
        gemm = self._gemm(*args, **options)
        return lambda operands: self.steps.extend(gemm.steps(operands))

    def launch(self, what: str, run: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *_: self.steps.append(Decision(what, "triton"))


class _LightOps:
    """The torch backend's, which give results of the right shapes."""

    def __init__(self, steps: list[Decision], backend: str, device: torch.device) -> None:
        self._steps, self._backend, self._device = steps, backend, device

    def __getattr__(self, name: str) -> Any:
        self._steps.append(light_decision(name, self._backend, self._device))
        return getattr(_backends.adapter("torch"), name)
