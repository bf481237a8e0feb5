"""Finds and builds the kernels that a layer needs at other token counts than that of its call.

An MoE layer's first call starts that in a helper process. Otherwise its many kernels are compiled
one by one, at each count that is the first to want a tile. The helper only fills the disk cache,
so no result depends on how far it gets, or on whether it runs.
"""

from collections.abc import Iterable
from contextlib import suppress
from math import log
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hybrid._backends.cute import target
from hybrid._core import device as devices
from hybrid._core.device import NeededKernels
from hybrid._core.formats import FORMATS
from hybrid._core.records import record_path
from hybrid._core.settings import compile_jobs
from hybrid._plan.compiler import Helper, Metadata, cute_tasks, running_dry
from hybrid._plan.passes.direct import Request, usable_cute_backend
from hybrid.config import GemmConfig

from .layer import (
    PER_TOKEN,
    WEIGHTS,
    Layer,
    LayerInputs,
    LayerOptions,
    Planner,
    bucket,
    compute_dtype,
)

SMALLEST_WEIGHT = 2**24  # elements of w1. A smaller layer is a toy, and not worth the processes
_MOST_TOKENS = 16384
_FEWEST_IN_TRAINING = 64
_seen: set["Kind"] = set()


class Kind(NamedTuple):
    """A layer's call, less its token count.

    Attributes:
        tensors: the inputs' `Metadata`. Those in PER_TOKEN are contiguous, and have no rows.
    """

    layer: Layer
    options: LayerOptions
    tensors: Any
    training: bool

    def _inputs(self, tokens: int) -> LayerInputs:
        rows = dict.fromkeys(PER_TOKEN, tokens)
        if self.options.x_format:
            rows["x_scales"] = FORMATS[self.options.x_format].scale_shape(tokens, 1)[0]
        named = self.tensors._asdict().items()
        return LayerInputs._make(t and t.tensor(rows.get(name)) for name, t in named)

    def run(self, found: NeededKernels, counts: Iterable[int]) -> None:
        """A dry run of each bucket that holds one of `counts`."""
        grouped = self.tensors.topk_ids is not None or self.options.grouping != "batch"
        needs = LayerInputs._make(bool(t and t.requires_grad) for t in self.tensors)
        with running_dry(found):
            for tokens in dict.fromkeys(bucket(count, grouped) for count in counts):
                t = self._inputs(tokens)
                forward = self.layer.plan_forward(Planner(self.options, t, t.x), t, self.training)
                out, *kept = forward(self.options, t)
                if self.training:
                    grad = out.to(compute_dtype(self.options, t.x))
                    planner = Planner(self.options, t, grad)
                    self.layer.plan_backward(planner, t, grad, needs)(grad, t, kept)


def run_between(found: NeededKernels) -> None:
    """Adds the kernels of all token counts between those that each layer has had."""
    for kind, counts in list(found.layers.items()):
        kind.run(found, range(min(counts), max(counts)))


def _metadata(inputs: LayerInputs) -> LayerInputs:
    """For `Kind`. Where forward has a parameter, backward has its main_grad."""
    found = {name: Metadata.of(t) for name, t in inputs._asdict().items() if t is not None}
    found |= {name: found[name].rowless() for name in PER_TOKEN if name in found}
    for name in WEIGHTS:
        if (parameter := getattr(inputs, f"{name}_main")) is not None:
            dtype = getattr(getattr(parameter, "main_grad", None), "dtype", torch.float32)
            found[f"{name}_main"] = found[name]._replace(dtype=dtype, offset=0)
    return LayerInputs(**found)


def start(layer: Layer, options: LayerOptions, inputs: LayerInputs, training: bool) -> None:
    """Call it when a layer is planned."""
    found, tokens = devices.dry_run.get(), inputs.x.shape[0]
    large_moe = inputs.topk_ids is not None and inputs.w1.numel() >= SMALLEST_WEIGHT
    if not (found or large_moe) or inputs.x.ndim != 2:
        return
    kind = Kind(layer, options._replace(sorted_rows=None), _metadata(inputs), training)
    if found:
        found.layers.setdefault(kind, set()).add(tokens)
    elif kind not in _seen:
        _seen.add(kind)
        _start_helper(kind, devices.describe(inputs.w1.device), max(tokens, 1))


def _start_helper(kind: Kind, device: devices.Device, tokens: int) -> None:
    """Of all processes that share a cache folder, one does. Others wait for what they need."""
    request = Request(kind.layer.name, device, GemmConfig(), kind.options.backend)
    backend = usable_cute_backend(request)
    architecture = target(backend, device) if backend else None
    if not architecture or kind.tensors.x.dtype.itemsize > 2 or (jobs := compile_jobs()) < 2:
        return
    claim = record_path("layers", device, repr(kind[1:4])).absolute()
    # The job may have been claimed, or the folder be read-only. The call reports its own errors.
    with suppress(Exception):
        claim.parent.mkdir(parents=True, exist_ok=True)
        claim.touch(exist_ok=False)
        _build(kind, NeededKernels(device), tokens, architecture.name, jobs, claim)


def _build(kind: Kind, now: NeededKernels, tokens: int, arch: str, jobs: int, claim: Path) -> None:
    """This call's kernels come first, and then those of the nearest counts."""
    from hybrid.triton_kernels.loading import load_kernels

    helper, later = Helper(arch, jobs, claim), NeededKernels(now.device)
    try:
        kind.run(now, [tokens])
        helper.submit(cute_tasks(now.cute_kernels, arch))
        # While the helper starts. The call would otherwise build these one by one.
        list(load_kernels(now.triton_kernels, now.device.index, jobs))
        counts = range(_FEWEST_IN_TRAINING if kind.training else 1, _MOST_TOKENS + 1)
        kind.run(later, sorted(counts, key=lambda count: abs(log(count / tokens))))
        others = (variant for variant in later.cute_kernels if variant not in now.cute_kernels)
        helper.submit(cute_tasks(others, arch))
    finally:
        helper.detach()
