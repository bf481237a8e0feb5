"""Finds the CuTe kernels that some calls would need on a GPU that is not present."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

import torch

from hybrid import GemmConfig, _backends, explain, use_backend
from hybrid._core.architectures import Architecture
from hybrid._core.device import Device
from hybrid._core.problem import Problem
from hybrid._plan.passes.padding import temporaries
from hybrid.cute_kernels.variant import Variant


def problems(calls: Callable[[], object], device: Device) -> list[Problem]:
    """The GEMMs of `calls`, backward included. It runs on fake tensors, which it makes itself."""
    with use_backend("torch"):  # which declines nothing
        steps = explain(torch.enable_grad()(calls)).steps
    return [replace(step.problem, sm_count=device.sm_count) for step in steps if step.problem]


def kernels(calls: Callable[[], object], target: Architecture, *, any_size: bool) -> list[Variant]:
    """What `calls` would compile on the target's example GPU, with alpha and beta of 1.

    With `any_size`, every kernel that the heuristic could choose if their sizes were different.
    """
    backend, device, wanted = _backends.adapter(target.backend), target.example, GemmConfig()
    padded = (each.with_layouts(**temporaries(each)) for each in problems(calls, device))
    variants = [
        backend.variant(problem, config)
        for problem in padded
        if backend.decline(problem, device, wanted) is None
        for config in islice(backend.candidates(problem, device, wanted), None if any_size else 1)
    ]
    return list(dict.fromkeys(variants))
