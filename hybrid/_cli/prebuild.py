"""The helper process that `_plan.layers.prebuild` starts. It has no GPU, and no user to tell."""

import os
import pickle
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from math import log
from multiprocessing import get_context
from pathlib import Path

import torch

from hybrid import _backends
from hybrid._backends.global_scales import folded
from hybrid._core import device as devices
from hybrid._plan.cache import round_up
from hybrid._plan.layers.dry_run import DryRun
from hybrid._plan.layers.layer import PER_TOKEN, LayerInputs
from hybrid._plan.layers.prebuild import Job
from hybrid.cute_kernels.cache import load_kernel
from hybrid.cute_kernels.variant import Variant

_MOST_TOKENS = 16384
_FEWEST_IN_TRAINING = 64
_NEEDS = LayerInputs(x=True, topk_weights=True, w1=True, w2=True)


def _variants(job: Job, tokens: int) -> Iterator[Variant]:
    inputs = LayerInputs._make(
        t and torch.empty_strided(t[0], t[1], dtype=t[2], device="meta") for t in job.tensors
    )
    per_token = [t.new_empty(tokens, t.shape[1]) for t in inputs[:PER_TOKEN]]
    inputs = LayerInputs._make([*per_token, *inputs[PER_TOKEN:]])
    planner = DryRun(job.options, inputs, tokens)
    out, *kept = job.layer.plan_forward(planner, inputs, job.training)(job.options, inputs)
    if job.training:
        job.layer.plan_backward(planner, inputs, out, _NEEDS)(out, inputs, kept)
    for step in planner.steps:
        if step.problem and step.backend == job.architecture.backend:
            variant = _backends.adapter(job.architecture.backend).variant(step.problem, step.config)
            yield variant.with_alpha_beta() if folded(step.problem).layouts.alpha else variant


def kernels(job: Job) -> Iterator[Variant]:
    """Each of the layer's kernels once, beginning with those of the nearest token counts."""
    first, seen = max(job.tokens, 1), set()
    counts = range(_FEWEST_IN_TRAINING if job.training else 1, _MOST_TOKENS + 1)
    buckets = {first, *(round_up(tokens, 3) for tokens in counts)}
    for tokens in sorted(buckets, key=lambda tokens: abs(log(tokens / first))):
        for variant in _variants(job, tokens):
            if variant not in seen:
                seen.add(variant)
                yield variant


def _build(variant: Variant, arch: str) -> None:
    load_kernel(variant, arch)


def main() -> None:
    claim = Path(sys.argv[1])
    job: Job = pickle.loads(claim.read_bytes())
    devices.STAND_INS["meta"] = job.device
    # This process has used neither threads nor CUDA, so its workers can inherit its imports.
    with ProcessPoolExecutor(job.processes, get_context("fork")) as pool:
        builds = [pool.submit(_build, variant, job.architecture.name) for variant in kernels(job)]
        while wait(builds, timeout=0.1).not_done:
            if os.getppid() != job.parent:
                claim.unlink(missing_ok=True)  # the layer's next user finishes the job
                os.killpg(os.getpid(), signal.SIGKILL)
