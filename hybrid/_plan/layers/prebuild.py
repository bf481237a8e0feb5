"""Has an MoE layer's CuTe kernels built ahead of need, in parallel, by a helper process.

Otherwise they are compiled one by one, at each token count that is the first to want a tile. The
helper only fills the disk cache, so no result depends on how far it gets, or on whether it runs.
"""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import torch

from hybrid._backends.cute import target
from hybrid._core import device as devices
from hybrid._core.architectures import Architecture
from hybrid._core.device import Device
from hybrid._core.records import record_path
from hybrid._core.settings import compile_jobs
from hybrid._plan.passes.direct import Request, usable_cute_backend
from hybrid.config import GemmConfig
from hybrid.cute_kernels.footprint import folder

SMALLEST_WEIGHT = 2**24  # elements of w1. A smaller layer is a toy, and not worth the processes

# A new interpreter, unlike multiprocessing's, neither forks this process nor runs its script again.
_HELPER = "import sys; sys.path[:] = sys.argv[2:]; from hybrid._cli.prebuild import main; main()"
_seen: set[tuple[Any, ...]] = set()


class Job(NamedTuple):
    """`tensors` has the (shape, strides, dtype) of each input, for a single token."""

    layer: Any
    options: Any
    tensors: Any
    training: bool
    tokens: int
    device: Device
    architecture: Architecture
    processes: int
    parent: int


def start(layer: Any, options: Any, inputs: Any, training: bool) -> None:
    """Returns at once. Of all processes that share a cache folder, one starts a layer's helper."""
    if inputs.topk_ids is None or inputs.w1.numel() < SMALLEST_WEIGHT:
        return
    per_token = {name: getattr(inputs, name) for name in ("x", "topk_ids", "topk_weights")}
    tensors = type(inputs)._make(t if t is None else (t.shape, t.stride(), t.dtype) for t in inputs)
    tensors = tensors._replace(
        **{name: ((1, t.shape[1]), (t.shape[1], 1), t.dtype) for name, t in per_token.items()}
    )
    kind = (options._replace(sorted_rows=None), tensors, training)
    if kind in _seen:
        return
    _seen.add(kind)
    device = devices.describe(inputs.w1.device)
    backend = usable_cute_backend(Request(layer.name, device, GemmConfig(), options.backend))
    architecture = target(backend, device) if backend else None
    if architecture and inputs.x.dtype is not torch.float32 and (processes := compile_jobs()) > 1:
        job = Job(layer, *kind, inputs.x.shape[0], device, architecture, processes, os.getpid())
        with suppress(OSError):  # the job has been claimed, or the folder is read-only
            _spawn(job, record_path("layers", device, repr(kind)).absolute())


def _spawn(job: Job, claim: Path) -> None:
    claim.parent.mkdir(parents=True, exist_ok=True)
    with claim.open("xb") as file:
        pickle.dump(job, file)
    # CUDA's driver crashes in the child of a process that has initialised it, even with no GPU.
    settings = {
        "HYBRID_CACHE_DIR": str(folder().absolute()),
        "CUDA_VISIBLE_DEVICES": "",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or torch.cuda.is_available() would do that,
        "CUTE_DSL_ARCH": job.architecture.name,  # and so would the DSL's compiler
    }
    helper = subprocess.Popen(
        [sys.executable, "-c", _HELPER, str(claim), *map(str, sys.path)],
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # so that it can end its workers, as it does when this process ends
    )
    Thread(target=helper.wait, daemon=True).start()
