"""Chooses the backend of a call, and says why the better ones were passed over."""

import sys
import traceback
import warnings
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import Any, cast

import torch

from . import _selftest_record
from ._settings import forced_backend
from .backends import Backend
from .config import GemmConfig
from .device import Device, describe
from .problem import Grouping, Problem

# Losing the tuned kernel is worth a warning from this many multiply-adds.
_LARGE = 1024**3
_TUNED = {(9, 0): "cute_sm90", (10, 0): "cute_sm100", (10, 3): "cute_sm100"}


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


# While `explain` runs an op, the list that collects its decisions.
recording: ContextVar[list[Decision] | None] = ContextVar("hybrid_recording", default=None)
_warned: set[str] = set()


@cache
def adapter(name: str) -> Backend:
    return cast(Backend, import_module(f"{__package__}.backends.{name}"))


@cache
def quantizer(backend: str) -> Any:
    """The module that quantizes, dequantizes and swizzles on a light backend."""
    return import_module(f"{__package__}.backends.{backend}_quantize")


def written_for(device: Device) -> str | None:
    return _TUNED.get(device.capability) if device.kind == "cuda" else None


def tuned_backend(device: Device, forced: str | None) -> str:
    """The one CuTe backend that a call considers. No GPU has a use for both."""
    return forced if forced and forced in _TUNED.values() else written_for(device) or "cute_sm90"


def unavailable(name: str, device: Device, forced: str | None) -> str | None:
    if device.kind == "cpu" and name != "torch" and name != forced:
        return "the tensors are not on a GPU"
    if device.kind != "cpu" and name == "torch" and name != forced:
        return "it runs on a GPU only when asked for"
    reason = adapter(name).unavailable(device)
    if name == "cute_sm100" and not (reason or forced or _selftest_record.passed(device)):
        return "it is switched on once `python -m hybrid selftest` has passed on this machine"
    return reason


def decide(
    op: str, problem: Problem, device: Device, wanted: GemmConfig, forced: str | None
) -> Decision:
    """The best backend that takes `problem`. Needs no GPU, and compiles and launches nothing."""
    what = f"{op} {problem.m}×{problem.n}×{problem.k}"
    if problem.b_scales:
        a = problem.a_scales.format.name if problem.a_scales else problem.a.dtype
        what += f" of {str(a).removeprefix('torch.')} by {problem.b_scales.format.name}"
    if problem.quantize_to:
        what += f" to {problem.quantize_to.format.name}"
    if problem.grouping is not Grouping.BATCH or problem.groups != 1:
        what += f" ({problem.grouping.value}, {problem.groups} groups)"
    if problem.sm_count < device.sm_count:
        wanted = replace(wanted, persistent=True)  # a CTA for each tile would take every SM
    declined = {}
    for name in (tuned_backend(device, forced), "triton", "torch"):
        if forced not in (None, name):
            declined[name] = f"{forced} is forced"
            continue
        reason = unavailable(name, device, forced) or adapter(name).decline(problem, device, wanted)
        if reason is None:
            config = adapter(name).configure(problem, device, wanted)
            return Decision(what, name, config, declined, problem)
        if forced:
            raise ValueError(f"backend {name!r} is forced, but cannot run {what}: {reason}")
        declined[name] = reason
    reasons = "; ".join(f"{name}: {reason}" for name, reason in declined.items())
    raise ValueError(f"no backend can run {what}. {reasons}")


def warn_if_slow(decision: Decision, problem: Problem, device: Device) -> None:
    """Warns, once for each reason, that a large problem has lost the GPU's tuned kernel."""
    tuned = written_for(device)
    reason = tuned and decision.declined.get(tuned)
    # Triton is fp32's own path, so there is nothing to lose.
    if reason is None or problem.a.dtype is torch.float32:
        return
    batch = problem.groups if problem.grouping in (Grouping.BATCH, Grouping.MASKED) else 1
    # Reasons quote sizes, which must not make one cause warn again for every token count.
    cause = "".join(letter for letter in reason if not letter.isdigit())
    if batch * problem.m * problem.n * problem.k >= _LARGE and cause not in _warned:
        _warned.add(cause)
        warnings.warn(
            f"hybrid: {decision.what} runs on {decision.backend}, not on {tuned}: "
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
    if device.type == "meta":  # nothing is launched, whichever backend is forced
        forced = None
    on_gpu = device.type == "cuda"
    name = "torch" if forced == "torch" or not (forced or on_gpu) else "triton"
    if torch.compiler.is_compiling():
        return name
    if forced and not on_gpu and (reason := adapter(forced).unavailable(describe(device))):
        raise ValueError(f"backend {forced!r} is forced, but cannot run on {device}: {reason}")
    if (decisions := recording.get()) is not None:
        declined = {tuned_backend(describe(device), forced): "light ops are Triton kernels"}
        if name == "torch":
            declined["triton"] = "torch is forced" if forced else "the tensors are not on a GPU"
        decisions.append(Decision("light op", name, None, declined))
    return name
