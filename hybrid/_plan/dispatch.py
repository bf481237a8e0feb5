"""Chooses the backend of a call, and says why the better ones were passed over."""

import sys
import traceback
import warnings
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile

import torch

from hybrid import _backends
from hybrid._core import device as devices
from hybrid._core.architectures import CUTE_BACKENDS, architecture_of
from hybrid._core.device import Device
from hybrid._core.problem import Grouping, Problem
from hybrid._core.settings import forced_backend
from hybrid.config import GemmConfig

from . import selftest_record

_LARGE = 1024**3  # multiply-adds, from which losing the CuTe kernel is worth a warning
_warned: set[str] = set()


@dataclass(frozen=True)
class Decision:
    """Where one launch runs.

    Attributes:
        what: the launch, in words.
        backend: the backend that runs it.
        config: how that backend runs a GEMM; None for a light op.
        declined: for each better backend, why it does not run it.
        problem: the GEMM as the backend sees it (private).
    """

    what: str
    backend: str
    config: GemmConfig | None = None
    declined: dict[str, str] = field(default_factory=dict)
    problem: Problem | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        lines = [f"{self.what}: {self.backend}"]
        settings = [
            (knob.name, getattr(self.config, knob.name, None)) for knob in fields(GemmConfig)
        ]
        if chosen := [f"{name}={value}" for name, value in settings if value is not None]:
            lines.append(f"  config: {', '.join(chosen)}")
        lines += [f"  not {name}: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def cute_backend(device: Device, forced: str | None = None) -> str:
    """The one CuTe backend that a call considers. No GPU has a use for two."""
    if forced and forced in CUTE_BACKENDS:
        return forced
    architecture = architecture_of(device)
    return architecture.backend if architecture else CUTE_BACKENDS[0]


def unavailable(name: str, device: Device, forced: str | None) -> str | None:
    if device.kind == "cpu" and name != "torch" and name != forced:
        return "the tensors are not on a GPU"
    if device.kind != "cpu" and name == "torch" and name != forced:
        return "it runs on a GPU only when asked for"
    reason = _backends.adapter(name).unavailable(device)
    architecture = architecture_of(device)
    unproven = architecture and architecture.backend == name and not architecture.proven
    if unproven and not (reason or forced or selftest_record.passed(device)):
        return "it is switched on once `python -m hybrid selftest` has passed on this machine"
    return reason


def _inaccurate(problem: Problem, device: Device) -> str | None:
    architecture = architecture_of(device)
    if architecture and not architecture.long_sums and problem.long_sum:
        return "one accumulator would lose accuracy over so long a K"
    return None


def slower(problem: Problem, device: Device, forced: str | None) -> str | None:
    """An unproven kernel is not the default where the selftest timed it behind Triton."""
    architecture = architecture_of(device)
    unproven = architecture and not (architecture.proven or forced)
    return selftest_record.slower_reason(device, problem) if unproven else None


def decide(
    op: str, problem: Problem, device: Device, wanted: GemmConfig, forced: str | None
) -> Decision:
    """The best backend that takes `problem`. Needs no GPU, and compiles and launches nothing."""
    what = f"{op} {problem.m}×{problem.n}×{problem.k}"
    if problem.b_format:
        a = problem.a_format.name if problem.a_format else problem.layouts.a.dtype
        what += f" of {str(a).removeprefix('torch.')} by {problem.b_format.name}"
    if problem.quantize_to:
        what += f" to {problem.quantize_to.name}"
    if problem.grouping is not Grouping.BATCH or problem.groups != 1:
        what += f" ({problem.grouping.value}, {problem.groups} groups)"
    if problem.sm_count < device.sm_count:
        wanted = replace(wanted, persistent=True)  # a CTA for each tile would take every SM
    declined = {}
    for name in (cute_backend(device, forced), "triton", "torch"):
        if forced not in (None, name):
            declined[name] = f"{forced} is forced"
            continue
        reason = unavailable(name, device, forced)
        if not (reason or forced) and name in CUTE_BACKENDS:
            reason = _inaccurate(problem, device) or slower(problem, device, forced)
        reason = reason or _backends.adapter(name).decline(problem, device, wanted)
        if reason is None:
            config = next(_backends.adapter(name).candidates(problem, device, wanted))
            return Decision(what, name, config, declined, problem)
        if forced:
            raise ValueError(f"backend {name!r} is forced, but cannot run {what}: {reason}")
        declined[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"no backend can run {what}. {reasons}")


def warn_if_slow(decision: Decision, problem: Problem, device: Device) -> None:
    """Warns, once for each reason, that a large problem has lost the GPU's CuTe kernel."""
    cute = cute_backend(device)
    reason = architecture_of(device) and decision.declined.get(cute)
    # Triton is fp32's own path, so there is nothing to lose.
    if reason is None or problem.layouts.a.dtype is torch.float32 or slower(problem, device, None):
        return
    batch = problem.groups if problem.grouping in (Grouping.BATCH, Grouping.MASKED) else 1
    # Reasons quote sizes, which must not make one cause warn again for every token count.
    cause = "".join(letter for letter in reason if not letter.isdigit())
    if batch * problem.m * problem.n * problem.k >= _LARGE and cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"hybrid: {decision.what} runs on {decision.backend}, not on {cute}: "
            f"{reason}. Pass backend={decision.backend!r} if that is intended.",
            stacklevel=_stacklevel_of_user(),
        )


def _stacklevel_of_user() -> int:
    """As `warnings.warn` in our caller counts it, the first frame outside hybrid and torch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames]
    return 1 + len(list(takewhile({"hybrid", "torch"}.__contains__, packages)))


def light_backend(device: torch.device, backend: str | None) -> str:
    """Where a light op runs: "triton" under any GPU backend, else "torch"."""
    forced = forced_backend(backend)
    if device.type == "meta":  # nothing is launched, but a dry run notes Triton's kernels
        dry = not torch.compiler.is_compiling() and devices.dry_run.get()
        return "triton" if dry and forced != "torch" else "torch"
    on_gpu = device.type == "cuda"
    name = "torch" if forced == "torch" or not (forced or on_gpu) else "triton"
    doubtful = forced and not (on_gpu or torch.compiler.is_compiling())
    if doubtful and (reason := _backends.adapter(forced).unavailable(devices.describe(device))):
        raise ValueError(f"backend {forced!r} is forced, but cannot run on {device}: {reason}")
    return name


def light_decision(what: str, backend: str, device: torch.device) -> Decision:
    declined = {cute_backend(devices.describe(device)): "light ops are Triton kernels"}
    if backend == "torch":
        on_gpu = device.type == "cuda"
        declined["triton"] = "torch is forced" if on_gpu else "the tensors are not on a GPU"
    return Decision(what, backend, None, declined)
