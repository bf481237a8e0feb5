"""The properties of a device that dispatch and the heuristics read."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

import torch

from .torch_internals import current_gpu


@dataclass(frozen=True, slots=True)
class Device:
    """Plain data, so that decisions can be made and tested for a GPU that is not present."""

    kind: Literal["cpu", "cuda", "hip"]
    name: str = "CPU"
    index: int = 0
    capability: tuple[int, int] = (0, 0)
    sm_count: int = 1
    shared_memory: int = 0  # the most bytes that one CTA may use


@dataclass(eq=False)
class NeededKernels:
    """What a dry run finds: ops on tensors with no memory, which are planned for `device`.

    Attributes:
        cute_kernels, triton_kernels: ordered sets.
        layers: for each kind of layer, its token counts.
    """

    device: Device
    cute_kernels: dict[Any, None] = field(default_factory=dict)
    triton_kernels: dict[Any, None] = field(default_factory=dict)
    layers: dict[Any, set[int]] = field(default_factory=dict)


dry_run: ContextVar[NeededKernels | None] = ContextVar("hybrid_dry_run", default=None)


def describe(device: torch.device) -> Device:
    """The `Device` that a tensor's ``.device`` stands for."""
    if device.type == "cuda":
        return _describe_gpu(device)
    return run.device if (run := dry_run.get()) else Device("cpu")


@cache
def _describe_gpu(device: torch.device) -> Device:
    gpu: Any = torch.cuda.get_device_properties(device)
    return Device(
        kind="hip" if torch.version.hip else "cuda",
        name=gpu.name,
        index=device.index,
        capability=(gpu.major, gpu.minor),
        sm_count=gpu.multi_processor_count,
        shared_memory=(
            gpu.shared_memory_per_block if torch.version.hip else gpu.shared_memory_per_block_optin
        ),
    )


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` the current one, which is where kernels launch."""
    if device.type == "cuda" and device.index != current_gpu():
        return torch.cuda.device(device)
    return nullcontext()
