"""The adapter of the Blackwell kernel."""

from collections.abc import Iterator
from dataclasses import replace

from hybrid._backends import Launch, cute
from hybrid._backends.cute import support
from hybrid._backends.global_scales import folded, with_folding
from hybrid._core.device import Device
from hybrid._core.problem import Grouping, Problem
from hybrid.config import GemmConfig
from hybrid.cute_kernels.variant import Variant

from . import formats, heuristic
from .formats import lowered
from .power_of_two import as_mxfp8, with_repeating

_GIGAHERTZ = 1.9


def unavailable(device: Device) -> str | None:
    return cute.unavailable_reason("cute_sm100", device)


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    if reason := formats.unsupported_reason(problem):
        return reason
    problem = lowered(problem)
    return support.unsupported_reason(problem) or heuristic.no_config_reason(problem, wanted)


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> Iterator[GemmConfig]:
    return heuristic.ranked(lowered(problem), wanted)


def variant(problem: Problem, config: GemmConfig) -> Variant:
    return heuristic.variant(lowered(problem), config)


def nanoseconds(problem: Problem, config: GemmConfig) -> float:
    kernel = variant(problem, config)
    return heuristic.cycles(lowered(problem).likely, kernel, config.split_k or 1) / _GIGAHERTZ


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    from hybrid._backends.cute import launch  # imports the DSL

    architecture = cute.target("cute_sm100", device)
    assert architecture
    kernel, plain = variant(problem, config), folded(problem)
    # Launch control cannot leave SMs free, and ragged rows would pad its grid.
    whole_gpu = problem.sm_count >= device.sm_count
    if config.dynamic and whole_gpu and problem.grouping is Grouping.BATCH:
        kernel = replace(kernel, launch_control=True)
        config = replace(config, persistent=False, dynamic=False)
    multiply = launch.plan(lowered(plain), kernel, config, device, architecture.name)
    multiply = with_repeating(plain, formats.with_lowering(as_mxfp8(plain), multiply))
    return with_folding(problem, multiply)
