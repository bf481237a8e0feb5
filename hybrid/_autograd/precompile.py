"""`precompile`: makes a dry run of each GEMM and layer that a function calls, and builds them."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hybrid._core import device as devices
from hybrid._core.architectures import architecture_of
from hybrid._core.checks import check_count
from hybrid._core.device import NeededKernels
from hybrid._core.settings import compile_jobs
from hybrid._core.torch_internals import TorchDispatchMode
from hybrid._plan.compiler import Metadata, cute_tasks, helped, running_dry
from hybrid._plan.layers.prebuild import run_between

from .library import PRODUCTS

_collecting = ContextVar("hybrid_precompiling", default=False)


def precompiling() -> bool:
    return not is_compiling() and _collecting.get()


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(each) for each in value]
    if not isinstance(value, Tensor):
        return value
    meta: Any = Metadata.of(value).tensor()
    if hasattr(value, "get_main_grad"):  # for fuse_wgrad_accumulation, as is the next
        meta.get_main_grad = lambda: _on_meta(value.get_main_grad())
    meta.main_grad = _on_meta(getattr(value, "main_grad", None))
    return meta


class _Collector(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.runs: dict[torch.device, NeededKernels] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in PRODUCTS:
            return op(*args, **kwargs or {})
        if types:  # a subclass calls the operator again, on what it wraps
            return NotImplemented
        device = next(each.device for each in args if isinstance(each, Tensor))
        gpu = devices.describe(device)
        if gpu.kind == "cpu" or "torch" in (each for each in args if isinstance(each, str)):
            return op(*args)  # the torch backend has no kernels
        with running_dry(self.runs.setdefault(device, NeededKernels(gpu))):
            results = PRODUCTS[op](*_on_meta(args))
        return type(results)(torch.zeros_like(result, device=device) for result in results)


def precompile(run: Callable[[int], object], sizes: Iterable[int]) -> None:
    """Builds, in parallel, every kernel that ``run(n)`` needs for each n in `sizes`.

    `run` is called once for each size, eagerly. Its GEMMs and layers launch nothing and return
    zeros, so keep none of its results. `linear`, `mlp` and `moe` are also built for every token
    count between the least and the most that they were called with, on contiguous rows. That takes
    two calls with the same `expected_m`, and does not vary the capacity under `masked_m`.
    """
    from tqdm import tqdm

    if not callable(run):
        raise TypeError(f"run is {run!r}; expected a function of one size")
    if not isinstance(sizes, Iterable):
        raise TypeError(f"sizes is {sizes!r}; expected several ints, such as [1, 8192]")
    sizes = list(sizes)
    for size in sizes:
        check_count("an entry of sizes", size, 0)
    token = _collecting.set(True)
    try:
        with torch.compiler.set_stance("force_eager"), _Collector() as collector:
            for size in tqdm(sizes, desc="finding kernels", unit="size", leave=False):
                run(size)
    finally:
        _collecting.reset(token)
    for device, found in collector.runs.items():
        run_between(found)
        with devices.on_device(device):
            _build(found)


def _build(found: NeededKernels) -> None:
    """Triton's compiler runs in threads. The DSL's is not thread-safe, and needs processes."""
    from tqdm import tqdm

    from hybrid.triton_kernels.loading import load_kernels

    architecture, jobs, variants = architecture_of(found.device), compile_jobs(), found.cute_kernels
    arch = architecture.name if architecture else ""
    loads: Iterable[object] = ()
    if variants:
        from hybrid.cute_kernels.cache import load_kernel

        loads = (load_kernel(variant, arch) for variant in variants)
    with helped(cute_tasks(variants, arch) if variants else [], arch, jobs):
        loads = chain(load_kernels(found.triton_kernels, found.device.index, jobs), loads)
        total = len(found.triton_kernels) + len(variants)
        list(tqdm(loads, desc="compiling", total=total, unit="kernel"))
