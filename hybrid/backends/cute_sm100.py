"""The CuTe DSL kernel for Blackwell."""

from ..config import GemmConfig
from ..cute_kernels.variant import Variant
from ..device import Device
from ..problem import Problem
from . import Launch, cute_problem, cute_sm100_heuristic, cute_sm100_operands
from .cute_sm100_operands import lowered

_ARCHES = {(10, 0): "sm_100a", (10, 3): "sm_103a"}


def unavailable(device: Device) -> str | None:
    if device.kind != "cuda" or device.capability not in _ARCHES:
        return f"it needs compute capability 10.0 or 10.3, which {device.name} does not have"
    return cute_problem.toolchain_flaw()


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    if reason := cute_sm100_operands.flaw(problem):
        return reason
    if problem.quantize_to and problem.quantize_to.format.name != "mxfp8":
        return f"the epilogue does not quantize to {problem.quantize_to.format.name}"
    problem = lowered(problem)
    return cute_problem.layout_flaw(problem) or cute_sm100_heuristic.flaw(problem, wanted)


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> list[GemmConfig]:
    return cute_sm100_heuristic.ranked(lowered(problem), wanted)


def configure(problem: Problem, device: Device, wanted: GemmConfig) -> GemmConfig:
    return candidates(problem, device, wanted)[0]


def variant(problem: Problem, config: GemmConfig) -> Variant:
    return cute_sm100_heuristic.variant(lowered(problem), config)


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    from . import cute_plan  # imports the DSL

    kernel, arch = variant(problem, config), _ARCHES[device.capability]
    launch = cute_plan.plan(lowered(problem), kernel, config, device, arch)
    return cute_sm100_operands.with_lowering(problem, launch)
