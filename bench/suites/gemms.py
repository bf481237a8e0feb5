"""Cases of the GEMM ops, on fixed shapes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from hybrid import ops

from .. import binds, checks, inputs, work
from ..case import MICROSECONDS, Case, Inputs, Peer
from ..models import MODELS
from ..peers import deep_gemm, pytorch, quack

FP8_BLOCKS = ("fp8_1x128", "fp8_128x128")  # the formats of a and b


def shape_name(*sizes: int) -> str:
    return "×".join(map(str, sizes))


def gemm_case(name: str, op: Any, make: Callable[[], Inputs], *rivals: Peer, **more: Any) -> Case:
    case = Case(name, op, make, partial(checks.gemm, op.__name__), work.flops, rivals)
    return replace(case, **more)


def dense(shape: tuple[int, ...], *rivals: Peer, **more: Any) -> Case:
    rivals = rivals or (pytorch.CUBLAS, *quack.gemm("dense"))
    return gemm_case(shape_name(*shape), ops.gemm, partial(inputs.dense, *shape), *rivals, **more)


def quantized(case: Case, a_format: str | None, b_format: str, *rivals: Peer) -> Case:
    make = partial(inputs.quantized, case.inputs, a_format, b_format)
    return replace(case, name=f"{b_format} {case.name}", inputs=make, peers=rivals or case.peers)


def skinny(shape: tuple[int, ...]) -> Case:
    return dense(shape, pytorch.CUBLAS, work=work.all_bytes, unit="TB/s")


def act(activation: str, *shape: int) -> Case:
    name, make = f"{activation} {shape_name(*shape)}", partial(inputs.act, activation, *shape)
    rivals = quack.act(activation, gated=activation == "swiglu")
    return gemm_case(name, ops.gemm_act, make, pytorch.COMPILED_ACT, *rivals)


def dact(*shape: int) -> Case:
    make, rivals = partial(inputs.dact, *shape), (pytorch.COMPILED_DACT, *quack.DACT)
    return gemm_case(f"swiglu {shape_name(*shape)}", ops.gemm_dact, make, *rivals)


def grouped(model: str, projection: str) -> Case:
    make, rivals = partial(inputs.grouped, MODELS[model], projection), quack.gemm("grouped")
    return gemm_case(f"{model} {projection}", ops.gemm, make, pytorch.GROUPED_MM, *rivals)


def gather(model: str) -> Case:
    make, rivals = partial(inputs.gather, MODELS[model]), quack.act("gather", gated=True)
    return gemm_case(model, ops.gemm_act, make, pytorch.COMPILED_GATHER, *rivals)


def wgrad(model: str) -> Case:
    return gemm_case(model, ops.gemm, partial(inputs.wgrad, MODELS[model]), *quack.gemm("wgrad"))


def fp8_wgrad(model: str) -> Case:
    make = partial(inputs.fp8_wgrad, MODELS[model])
    return gemm_case(model, ops.gemm, make, deep_gemm.K_GROUPED, bind=binds.accumulating)


def symmetric(*shape: int) -> Case:
    make, rivals = partial(inputs.symmetric, *shape), (pytorch.CUBLAS, quack.SYMMETRIC)
    return gemm_case(shape_name(*shape), ops.gemm_symmetric, make, *rivals)


def masked(rows: int, n: int, k: int) -> Case:
    name, make = f"{rows} rows, {shape_name(n, k)}", partial(inputs.masked, rows, n, k)
    return gemm_case(name, ops.gemm, make, pytorch.COPY, work=work.masked_bytes, unit="TB/s")


def masked_groups(groups: int, rows: int, capacity: int, n: int, k: int) -> Case:
    """It has no peer yet."""
    name = f"masked, {groups} of about {rows} rows in {capacity}, {shape_name(n, k)}"
    make = partial(inputs.masked, rows, n, k, groups, capacity)
    return gemm_case(name, ops.gemm, make, work=work.masked_bytes, unit=MICROSECONDS)


def fp8_grouped() -> list[Case]:
    contiguous = [
        quantized(grouped(model, projection), *FP8_BLOCKS, deep_gemm.CONTIGUOUS)
        for model in ("Qwen3-30B-A3B", "DeepSeek-V3 shard")
        for projection in ("up", "down")
    ]
    return contiguous + [
        quantized(masked_groups(*groups, *shape), *FP8_BLOCKS, deep_gemm.MASKED)
        for groups in ((32, 32, 512), (4, 256, 4096), (1, 1024, 4096))
        for shape in ((4096, 7168), (7168, 2048))
    ]
