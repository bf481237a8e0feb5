"""``python -m hybrid compile``: fills the cache of CuTe kernels, with no GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from hybrid import QuantizedTensor, _backends, ops
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.architectures import ARCHITECTURES
from hybrid._plan.compiler import cute_tasks, helped
from hybrid.cute_kernels.footprint import folder

from .dry_run import kernels

OPS = ("linear", "mlp", "moe")
PASSES = ("inference", "training")
_BLOCK_SCALED = ("mxfp8:mxfp8", "mxfp4:mxfp4", "nvfp4:nvfp4")


class Size(NamedTuple):
    """`linear` takes `hidden` to `intermediate`, and the other layers go there and back."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int = 8
    top_k: int = 2


class _Precision(NamedTuple):
    weights: str = "none"
    activation_format: str | None = None
    recipe: str | None = None


def default_formats(arch: str) -> tuple[str, ...]:
    return ("none", *(_BLOCK_SCALED if ARCHITECTURES[arch].backend == "cute_sm100" else ()))


@dataclass(frozen=True)
class Workload:
    """Layers with contiguous tensors, named as the command's options are. No sizes means any."""

    ops: list[str]
    passes: list[str]
    dtypes: list[str]
    activations: list[str]
    bias: bool
    sizes: list[Size] | None
    formats: Sequence[str] = ("none",)
    recipes: Sequence[str] = ()
    pairs: bool = False
    group_size: int = 128
    zero_points: bool = False

    def __call__(self) -> None:
        """Runs each layer, on the default device."""
        precisions = [_Precision(*formats.split(":")) for formats in self.formats]
        precisions += [_Precision(recipe=recipe) for recipe in self.recipes]
        for layer in product(self.ops, self.passes, self.dtypes, self.activations, precisions):
            op, _, _, activation, precision = layer
            for size in self.sizes or self._typical_sizes(precision):
                self._run(*layer, size, gpt_oss=False)
                if (op, activation) == ("moe", "swiglu_oai"):
                    self._run(*layer, size, gpt_oss=True)

    def _typical_sizes(self, precision: _Precision) -> list[Size]:
        if precision == _Precision():
            return [Size(4096, 4096, 4096)]
        # Quantized layers take other passes, and so other kernels, as their rows grow.
        sizes = [Size(tokens, 4096, 4096) for tokens in (16, 1024, 32768)]
        if precision.activation_format or precision.recipe:
            return sizes
        # Mixed input has kernels for rows of scales or zero points that are not whole words.
        block = max(self.group_size, 32) if precision.weights == "int4" else 32
        return sizes + [Size(16, width, width) for width in (4096 + block, 4096 + 2 * block)]

    def _quantized(self, weight: torch.Tensor, format: str) -> QuantizedTensor:
        if format != "int4":
            return ops.quantize(weight, format)
        q = ops.quantize(weight, format, group_size=self.group_size)
        zeros = torch.zeros_like(q.scales, dtype=torch.uint8) if self.zero_points else None
        return QuantizedTensor(q.data, q.scales, format, zero_points=zeros)

    def _run(
        self,
        op: str,
        name: str,
        dtype: str,
        act: str,
        how: _Precision,
        size: Size,
        *,
        gpt_oss: bool,
    ) -> None:
        """gpt-oss has biases and alternating gates, and transformers stores it as (in, out)."""
        zeros = partial(torch.zeros, dtype=getattr(torch, dtype))
        leaf = partial(zeros, requires_grad=name == "training")
        tokens, hidden, inner, experts, top_k = size
        batch = (experts,) if op == "moe" else ()

        def projection(n: int, k: int) -> tuple[Any, Any]:
            bias = zeros(*batch, n) if self.bias or gpt_oss else None  # its gradient takes no GEMM
            if how.weights != "none":
                return self._quantized(zeros(*batch, n, k), how.weights), bias
            return leaf(*batch, k, n).mT if gpt_oss else leaf(*batch, n, k), bias

        w1: Any
        b1: Any
        gated = op != "linear" and ACTIVATIONS[act].gated
        x, (w2, b2) = leaf(tokens, hidden), projection(hidden, inner)
        if gated and self.pairs and not gpt_oss:
            w1, b1 = zip(projection(inner, hidden), projection(inner, hidden), strict=True)
            b1 = b1 if self.bias else None
        else:
            w1, b1 = projection(inner * (1 + gated), hidden)
        options: dict[str, Any] = {"activation_format": how.activation_format, "recipe": how.recipe}
        if op == "linear":
            y = ops.linear(x, w1, b1, **options)
        elif op == "mlp":
            y = ops.mlp(x, w1, w2, activation=act, b1=b1, b2=b2, **options)
        else:
            routing = zeros(tokens, top_k, dtype=torch.int32), leaf(tokens, top_k)
            options["gate_interleave"] = 1 if gpt_oss else None
            y = ops.moe(x, *routing, w1, w2, activation=act, b1=b1, b2=b2, **options)
        if name == "training":
            y.backward(torch.zeros_like(y))


def run(arch: str, workload: Workload, sm_count: int | None, jobs: int, ptx: Path | None) -> None:
    target = ARCHITECTURES[arch]
    target = (
        target._replace(example=replace(target.example, sm_count=sm_count)) if sm_count else target
    )
    if reason := _backends.adapter(target.backend).unavailable(target.example):
        raise SystemExit(f"Cannot compile for {arch}: {reason}")
    try:
        variants = kernels(workload, target, any_size=not workload.sizes)
    except ValueError as error:
        raise SystemExit(f"Cannot compile for {arch}: {error}") from None
    from hybrid.cute_kernels.cache import entry, load_kernel, write_ptx

    dumps = []
    if ptx:
        ptx.mkdir(parents=True, exist_ok=True)
        dumps = [partial(write_ptx, variant, arch, ptx.absolute()) for variant in variants]
    tasks = [*(partial(load_kernel, variant, arch) for variant in variants), *dumps]
    with helped([*cute_tasks(variants, arch), *dumps], arch, jobs):
        for task in tqdm(tasks, desc=f"compiling for {arch}", unit="kernel"):
            task()
    if not all(entry(variant, arch).exists() for variant in variants):
        raise SystemExit(f"Cannot write to {folder()}. Set HYBRID_CACHE_DIR to another folder.")
    print(f"{len(variants)} kernels for {arch} are in {folder()}.")
