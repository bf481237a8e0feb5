"""The CuTe DSL kernel for Hopper."""

from dataclasses import replace

from ..config import GemmConfig
from ..cute_kernels.variant import Variant
from ..device import Device
from ..problem import Problem
from . import Launch, cute_problem, cute_sm90_heuristic
from .global_scales import folded_alpha, folded_vector


def unavailable(device: Device) -> str | None:
    if (device.kind, device.capability) != ("cuda", (9, 0)):
        return f"it needs compute capability 9.0, which {device.name} does not have"
    return cute_problem.toolchain_flaw()


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    return cute_problem.flaw(problem) or cute_sm90_heuristic.flaw(problem, wanted)


def configure(problem: Problem, device: Device, wanted: GemmConfig) -> GemmConfig:
    return next(cute_sm90_heuristic.ranked(problem, wanted))


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> list[GemmConfig]:
    return list(cute_sm90_heuristic.ranked(problem, wanted))


def variant(problem: Problem, config: GemmConfig) -> Variant:
    return cute_problem.configured(cute_problem.features(problem), config)


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    from . import cute_plan  # imports the DSL

    kernel = variant(problem, config)
    if not (problem.b_scales and problem.b_scales.global_scale):
        return cute_plan.plan(problem, kernel, config, device, "sm_90a")
    folded = replace(problem, alpha=folded_vector(problem))
    launch = cute_plan.plan(folded, kernel, config, device, "sm_90a")
    return lambda operands: launch(operands._replace(alpha=folded_alpha(operands, problem.groups)))
