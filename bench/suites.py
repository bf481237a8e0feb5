"""The suites, their cases and their goals. A new suite is one entry in `SUITES`."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hybrid import QuantizedTensor, ops

from . import checks, inputs, peers
from .case import GPU, Case, Inputs, Peer, Run, Suite
from .inputs import Model

DENSE = [
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (8192, 6144, 4096),
    (8192, 28672, 4096),
    (8192, 4096, 14336),
    (16384, 3072, 768),
]
SKINNY = [(128, 28672, 4096), (16, 28672, 4096), (16, 4096, 14336)]
ACT = [
    ("swiglu", 8192, 28672, 4096),
    ("swiglu", 16384, 6144, 1024),
    ("gelu_tanh", 16384, 3072, 768),
]
DACT = [(8192, 14336, 4096), (16384, 3072, 1024)]
SYMMETRIC = [(2048, 2048), (4096, 4096), (4096, 14336), (8192, 8192)]
MASKED = [(32, 4096, 7168), (192, 4096, 7168), (192, 7168, 2048)]
FP8 = [(4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192)]
DEEPSEEK = ("fp8_1x128", "fp8_128x128")
MX = ("mxfp8", "mxfp4", "nvfp4")
MODELS = {
    "Qwen3-30B-A3B": Model(16384, 128, 8, 2048, 768),
    "OLMoE": Model(16384, 64, 8, 2048, 1024),
    "Mixtral": Model(8192, 8, 2, 4096, 14336),
    "DeepSeek-V3 shard": Model(16384, 32, 2, 7168, 2048),
}
# How often each format must read its input: a scale for the whole matrix takes a pass of its own.
FORMAT_READS = {
    "fp8_tensor": 2,
    "fp8_row": 1,
    "fp8_1x128": 1,
    "fp8_128x128": 1,
    "mxfp8": 1,
    "mxfp8_e5m2": 1,
    "mxfp4": 1,
    "nvfp4": 2,
}


def _flops(x: Inputs, result: Any) -> float:
    """A symmetric product counts as a full one."""
    rows, depth = len(x["a_idx" if "a_idx" in x else "a"]), x["a"].shape[-1]
    return 2 * rows * depth * (x["b"].shape[-1] if "b" in x else rows)


def _size(value: Any) -> int:
    if isinstance(value, QuantizedTensor):
        return value.data.nbytes + value.scales.nbytes
    return sum(tensor.nbytes for tensor in checks.tensors(value))


def _bytes(x: Inputs, result: Any) -> float:
    return sum(map(_size, (*x.values(), result)))


def _masked_bytes(x: Inputs, result: Any) -> float:
    used = int(x["masked_m"].sum()) / result.shape[:2].numel()
    return _size(x["b"]) + used * (_size(x["a"]) + result.nbytes)


def _quantize_bytes(x: Inputs, result: Any) -> float:
    return FORMAT_READS[x["format"]] * x["x"].nbytes + _size(result)


def _moe_flops(x: Inputs, result: Any) -> float:
    return 18 * x["topk_ids"].numel() * x["w2"][0].numel()


def _expert_bytes(x: Inputs, result: Any) -> float:
    return len(x["topk_ids"].unique()) * (x["w1"][0].nbytes + x["w2"][0].nbytes)


def _leaves(x: Inputs) -> Inputs:
    return {key: t.detach().requires_grad_(t.is_floating_point()) for key, t in x.items()}


def _bind_in_order(function: Callable[..., Any], x: Inputs) -> Run:
    """With no Python between the timer and the function."""
    return partial(function, *x.values())


def _bind_training(function: Callable[..., Any], x: Inputs) -> Run:
    """Forward, then the gradient of every floating-point input."""
    x, grad = _leaves(x), x["x"].flip(0)
    leaves = [t for t in x.values() if t.requires_grad]

    def step() -> Any:
        y = function(**x)
        return y.detach(), *torch.autograd.grad(y, leaves, grad)

    return step


def _kept_for_backward(x: Inputs) -> float:
    def held() -> int:
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    gc.collect()  # or garbage freed meanwhile would hide what is kept
    before = held()
    y = ops.moe(**_leaves(x))
    preact = x["topk_ids"].numel() * x["w1"].shape[1] * y.itemsize
    return (held() - before - y.nbytes) / preact


def _name(*sizes: int) -> str:
    return "×".join(map(str, sizes))


def gemm_case(name: str, op: Any, make: Callable[[], Inputs], *rivals: Peer, **more: Any) -> Case:
    case = Case(name, op, make, partial(checks.gemm, op.__name__), _flops, rivals)
    return replace(case, **more)


def dense(shape: tuple[int, ...], *rivals: Peer, **more: Any) -> Case:
    rivals = rivals or (peers.CUBLAS, *peers.quack_gemm("dense"))
    return gemm_case(_name(*shape), ops.gemm, partial(inputs.dense, *shape), *rivals, **more)


def _act(activation: str, *shape: int) -> Case:
    make, rivals = partial(inputs.act, activation, *shape), peers.quack_act(activation)
    return gemm_case(
        f"{activation} {_name(*shape)}", ops.gemm_act, make, peers.COMPILED_ACT, *rivals
    )


def _dact(*shape: int) -> Case:
    make, rivals = partial(inputs.dact, *shape), (peers.COMPILED_DACT, *peers.QUACK_DACT)
    return gemm_case(f"swiglu {_name(*shape)}", ops.gemm_dact, make, *rivals)


def _grouped(model: str, projection: str) -> Case:
    make, rivals = partial(inputs.grouped, MODELS[model], projection), peers.quack_gemm("grouped")
    return gemm_case(f"{model} {projection}", ops.gemm, make, peers.GROUPED_MM, *rivals)


def _gather(model: str) -> Case:
    make, rivals = partial(inputs.gather, MODELS[model]), peers.quack_act("gather")
    return gemm_case(model, ops.gemm_act, make, peers.COMPILED_GATHER, *rivals)


def _wgrad(model: str) -> Case:
    return gemm_case(
        model, ops.gemm, partial(inputs.wgrad, MODELS[model]), *peers.quack_gemm("wgrad")
    )


def _symmetric(*shape: int) -> Case:
    make = partial(inputs.symmetric, *shape)
    return gemm_case(_name(*shape), ops.gemm_symmetric, make, peers.CUBLAS, peers.QUACK_SYMMETRIC)


def _masked(rows: int, n: int, k: int) -> Case:
    name, make = f"{rows} rows, {_name(n, k)}", partial(inputs.masked, rows, n, k)
    return gemm_case(name, ops.gemm, make, peers.COPY, work=_masked_bytes, unit="TB/s")


def quantized(case: Case, a_format: str | None, b_format: str, *rivals: Peer) -> Case:
    make = partial(inputs.quantized, case.inputs, a_format, b_format)
    return replace(case, name=f"{b_format} {case.name}", inputs=make, peers=rivals or case.peers)


def _skinny(shape: tuple[int, ...]) -> Case:
    return dense(shape, peers.CUBLAS, work=_bytes, unit="TB/s")


def _moe(model: str) -> Case:
    make, check = partial(inputs.moe, MODELS[model]), partial(checks.moe, _bind_training)
    case = Case(model, ops.moe, make, check, _moe_flops, (peers.TRANSFORMERS,))
    return replace(case, bind=_bind_training, kept=_kept_for_backward if GPU else None)


def _streaming(name: str, op: Any, make: Any, check: Any, work: Any = _bytes) -> Case:
    return Case(name, op, make, check, work, (peers.COPY,), "TB/s")


def _moe_decode(model: str) -> Case:
    make = partial(inputs.moe, MODELS[model]._replace(tokens=32))
    return _streaming(model, ops.moe, make, checks.moe_forward, _expert_bytes)


def _light() -> list[Case]:
    cases = []
    for name, narrowing in (("swiglu", 2), ("gelu_tanh", 1)):
        forward = partial(inputs.light, activation=name)
        backward = partial(inputs.light_backward, name, narrowing)
        cases += [
            _streaming(f"activation {name}", ops.activation, forward, checks.activation),
            _streaming(f"dactivation {name}", ops.dactivation, backward, checks.activation),
        ]
    for format, reads in FORMAT_READS.items():
        name = f"quantize {format}{' (two reads)' * (reads == 2)}"
        make = partial(inputs.light, format=format)
        cases.append(_streaming(name, ops.quantize, make, checks.quantize, _quantize_bytes))
    return cases


SUITES = {
    "dense": Suite(0.95, 1.02, [dense(shape) for shape in DENSE]),
    "skinny": Suite(0.85, 1.05, [_skinny(shape) for shape in SKINNY]),
    "act": Suite(0.95, 1.03, [_act(*case) for case in ACT]),
    "dact": Suite(0.95, 1.10, [_dact(*shape) for shape in DACT]),
    "grouped": Suite(0.95, 1.05, [_grouped(m, side) for m in MODELS for side in ("up", "down")]),
    "gather": Suite(0.95, 1.10, [_gather(model) for model in MODELS]),
    "wgrad": Suite(0.95, 1.02, [_wgrad(model) for model in MODELS]),
    "symmetric": Suite(0.95, 1.15, [_symmetric(*shape) for shape in SYMMETRIC]),
    "masked": Suite(0.75, 0.90, [_masked(*case) for case in MASKED]),
    "masked_fp8": Suite(0.75, 0.90, [quantized(_masked(*case), *DEEPSEEK) for case in MASKED]),
    "fp8": Suite(0.95, 1.15, [quantized(dense(s), *DEEPSEEK, peers.CUBLAS_FP8) for s in FP8]),
    "mx": Suite(
        0.80, 0.92, [quantized(dense(s), f, f, peers.CUBLAS_BF16) for f in MX for s in FP8]
    ),
    "mx_weights": Suite(
        1.3, 2.5, [quantized(_skinny(s), None, "mxfp4", peers.CUBLAS_BF16) for s in SKINNY]
    ),
    "moe": Suite(1.15, 1.35, [_moe(model) for model in MODELS]),
    "moe_decode": Suite(0.70, 0.88, [_moe_decode(model) for model in MODELS]),
    "light": Suite(0.75, 0.90, _light()),
    "fallback": Suite(0.75, 0.90, [dense(s, peers.CUBLAS, backend="triton") for s in DENSE]),
    "host": Suite(0.6, 1.0, [dense((128,) * 3, peers.MM, host=True, bind=_bind_in_order)]),
    # These are not timed against a peer: first_call.py holds their first calls to its limits.
    "compile": Suite(1.0, None, [dense(DENSE[1]), _gather("Qwen3-30B-A3B")], worst=1.0),
}
