"""Finds the CuTe kernels that some calls would need on a GPU that is not present."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from . import dispatch
from ._explain import explain
from ._settings import use_backend
from .config import GemmConfig
from .cute_kernels.variant import Variant
from .device import Device
from .problem import Problem


class Target(NamedTuple):
    backend: str
    device: Device

    def with_sms(self, count: int | None) -> "Target":
        return self._replace(device=replace(self.device, sm_count=count or self.device.sm_count))


_SHARED_MEMORY = 227 << 10
TARGETS = {
    "sm_90a": Target("cute_sm90", Device("cuda", "H100", 0, (9, 0), 132, _SHARED_MEMORY, 50 << 20)),
    "sm_100a": Target(
        "cute_sm100", Device("cuda", "B200", 0, (10, 0), 148, _SHARED_MEMORY, 126 << 20)
    ),
    "sm_103a": Target(
        "cute_sm100", Device("cuda", "B300", 0, (10, 3), 148, _SHARED_MEMORY, 126 << 20)
    ),
}


def problems(calls: Callable[[], object], device: Device) -> list[Problem]:
    """The GEMMs of `calls`, backward included. It runs on fake tensors, which it makes itself."""
    with use_backend("torch"):  # which declines nothing
        steps = explain(torch.enable_grad()(calls)).steps
    return [replace(step.problem, sm_count=device.sm_count) for step in steps if step.problem]


def kernels(calls: Callable[[], object], target: Target, *, any_size: bool) -> list[Variant]:
    """What `calls` would compile, with alpha and beta of 1.

    With `any_size`, every kernel that the heuristic could choose if their sizes were different.
    """
    backend: Any = dispatch.adapter(target.backend)
    device, wanted = target.device, GemmConfig()
    variants = [
        backend.variant(problem, config)
        for problem in problems(calls, device)
        if backend.decline(problem, device, wanted) is None
        for config in backend.candidates(problem, device, wanted)[: None if any_size else 1]
    ]
    return list(dict.fromkeys(variants))
