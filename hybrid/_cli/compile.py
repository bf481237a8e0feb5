"""``python -m hybrid compile``: fills the cache of CuTe kernels, with no GPU."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from hybrid import _backends, ops
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.architectures import ARCHITECTURES
from hybrid.cute_kernels.footprint import folder
from hybrid.cute_kernels.variant import Variant

from .dry_run import kernels

OPS = ("linear", "mlp", "moe")
PASSES = ("inference", "training")


class Size(NamedTuple):
    """`linear` takes `hidden` to `intermediate`, and the other layers go there and back."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int = 8
    top_k: int = 2


@dataclass(frozen=True)
class Workload:
    """Layers with contiguous tensors, named as the command's options are. No sizes means any."""

    ops: list[str]
    passes: list[str]
    dtypes: list[str]
    activations: list[str]
    bias: bool
    sizes: list[Size] | None

    def __call__(self) -> None:
        """Runs each layer, on the default device."""
        sizes = self.sizes or [Size(4096, 4096, 4096)]
        for *layer, name in product(self.ops, self.dtypes, self.activations, sizes, self.passes):
            self._run(*layer, training=name == "training")  # type: ignore[arg-type]

    def _run(self, op: str, dtype: str, activation: str, size: Size, *, training: bool) -> None:
        zeros = partial(torch.zeros, dtype=getattr(torch, dtype))
        leaf = partial(zeros, requires_grad=training)
        tokens, hidden, inner, experts, top_k = size
        wide = inner * (2 if op != "linear" and ACTIVATIONS[activation].gated else 1)
        batch = (experts,) if op == "moe" else ()
        x, w1, w2 = leaf(tokens, hidden), leaf(*batch, wide, hidden), leaf(*batch, hidden, inner)
        # A bias's gradient takes no GEMM.
        b1, b2 = (zeros(*batch, n) if self.bias else None for n in (wide, hidden))
        if op == "linear":
            y = ops.linear(x, w1, b1)
        elif op == "mlp":
            y = ops.mlp(x, w1, w2, activation=activation, b1=b1, b2=b2)
        else:
            ids, weights = zeros(tokens, top_k, dtype=torch.int32), leaf(tokens, top_k)
            y = ops.moe(x, ids, weights, w1, w2, activation=activation, b1=b1, b2=b2)
        if training:
            y.backward(torch.zeros_like(y))


def run(arch: str, workload: Workload, sm_count: int | None, jobs: int, ptx: Path | None) -> None:
    target = ARCHITECTURES[arch]
    target = (
        target._replace(example=replace(target.example, sm_count=sm_count)) if sm_count else target
    )
    if reason := _backends.adapter(target.backend).unavailable(target.example):
        raise SystemExit(f"Cannot compile for {arch}: {reason}")
    variants = kernels(workload, target, any_size=not workload.sizes)
    if not variants:
        raise SystemExit(
            f"{target.backend} takes none of these calls. Are the sizes multiples of 8?"
        )
    from hybrid.cute_kernels.cache import entry

    if ptx:
        ptx.mkdir(parents=True, exist_ok=True)
    # The DSL's compiler is not thread-safe, and a process that has used autograd cannot fork.
    with ProcessPoolExecutor(min(jobs, len(variants)), get_context("spawn")) as pool:
        built = pool.map(partial(_build, arch, ptx), variants)
        list(tqdm(built, desc=f"compiling for {arch}", total=len(variants), unit="kernel"))
    if not all(entry(variant, arch).exists() for variant in variants):
        raise SystemExit(f"Cannot write to {folder()}. Set HYBRID_CACHE_DIR to another folder.")
    print(f"{len(variants)} kernels for {arch} are in {folder()}.")


def _build(arch: str, ptx: Path | None, variant: Variant) -> None:
    from hybrid.cute_kernels.cache import entry, load_kernel
    from hybrid.cute_kernels.launch import compile_kernel

    load_kernel(variant, arch)
    if ptx is None:
        return
    shape = f"{variant.tile_m}x{variant.tile_n}x{variant.tile_k}"
    name = f"{variant.epilogue}-{variant.grouping}-{shape}-{entry(variant, arch).stem[:20]}.ptx"
    with tempfile.TemporaryDirectory() as scratch:
        compile_kernel(variant, arch, f"--keep-ptx --dump-dir {scratch}")
        (dumped,) = Path(scratch).glob("*.ptx")
        (ptx / name).write_text(f"// {variant}\n{dumped.read_text().rstrip(chr(0))}")
