"""Finds the CuTe kernels that some calls would need on a GPU that is not present."""

from collections.abc import Callable
from dataclasses import replace

import torch

from hybrid import GemmConfig, _backends, explain, use_backend
from hybrid._backends.global_scales import folded
from hybrid._core.architectures import Architecture
from hybrid._core.device import Device, NeededKernels
from hybrid._core.problem import Problem
from hybrid._plan.compiler import running_dry
from hybrid.cute_kernels.variant import Variant


def problems(calls: Callable[[], object], device: Device) -> list[Problem]:
    """The GEMMs of `calls`, backward included. It runs on fake tensors, which it makes itself."""
    with use_backend("torch"):  # which declines nothing
        steps = explain(torch.enable_grad()(calls)).steps
    return [replace(step.problem, sm_count=device.sm_count) for step in steps if step.problem]


def kernels(calls: Callable[[], object], target: Architecture, *, any_size: bool) -> list[Variant]:
    """What `calls` would compile on the target's example GPU, with alpha and beta of 1.

    With `any_size`, every kernel that the heuristic could choose if their sizes were different.
    Raises `ValueError` if the target's backend declines a call.
    """
    backend, device, variants = _backends.adapter(target.backend), target.example, []
    with running_dry(NeededKernels(device)), use_backend(target.backend):
        steps = explain(torch.enable_grad()(calls)).steps
    for problem, chosen in ((step.problem, step.config) for step in steps if step.problem):
        x = folded(problem).layouts
        for config in backend.candidates(problem, device, GemmConfig()) if any_size else [chosen]:
            variant = backend.variant(problem, config)
            scales = (x.alpha or x.beta) and not variant.split_k  # or else a later launch does
            variants.append(variant.with_alpha_beta() if scales else variant)
    return list(dict.fromkeys(variants))
