"""The rivals. Each takes our op's arguments, and imports its library only when it is called."""

from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid import QuantizedTensor

from .case import DEVICE, DTYPE, GPU, Inputs, Peer


def unavailable(peer: Peer) -> str | None:
    if find_spec(peer.needs) is None:
        return f"{peer.needs} is not installed"
    hopper = GPU and torch.cuda.get_device_capability() == (9, 0)
    if peer.needs == "quack" and not hopper:
        return "its configs here are for Hopper GPUs"
    if peer.function is torch._scaled_mm and not hopper:
        return "PyTorch takes 128-wide block scales only on Hopper GPUs"
    return None


def _mm(a: Tensor, b: Tensor | None = None) -> Tensor:
    return torch.mm(a, a.T if b is None else b)


def _grouped_mm(a: Tensor, b: Tensor, cu_seqlens_m: Tensor) -> Tensor:
    return F.grouped_mm(a, b, offs=cu_seqlens_m[1:])


CUBLAS = Peer("cuBLAS", _mm)
MM = Peer("torch.mm", torch.mm)  # takes its arguments in order
GROUPED_MM = Peer("grouped_mm", _grouped_mm)


def _dequantized(x: Inputs) -> Inputs:
    return {
        key: t.dequantize(DTYPE) if isinstance(t, QuantizedTensor) else t for key, t in x.items()
    }


def _scaled_mm_arguments(x: Inputs) -> Inputs:
    """cuBLAS reads both operands' scales column-major, which b's already are."""
    a, b = x["a"], x["b"]
    scales = {"scale_a": a.scales.T.contiguous().T, "scale_b": b.scales}
    return {"input": a.data, "mat2": b.data, **scales, "out_dtype": DTYPE}


CUBLAS_BF16 = Peer("cuBLAS bf16", _mm, prepare=_dequantized)
CUBLAS_FP8 = Peer("cuBLAS fp8", torch._scaled_mm, prepare=_scaled_mm_arguments)

_COPIED = 2**30 if GPU else 2**20


@cache
def _copy_buffers() -> tuple[Tensor, Tensor]:
    source = torch.randn(_COPIED // 4, device=DEVICE)
    return torch.empty_like(source), source


def _copy(**_: Any) -> Tensor:
    return Tensor.copy_(*_copy_buffers())


COPY = Peer("copy", _copy, moves=2 * _COPIED)


# torch.compile


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    backend = "inductor" if GPU else "aot_eager"  # a CPU run is not worth a C++ build
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _call_compiled(function: Callable[..., Any], **inputs: Any) -> Any:
    return _compiled(function)(**inputs)


def _activate(x: Tensor, activation: str) -> Tensor:
    if activation == "gelu_tanh":
        return F.gelu(x, approximate="tanh")
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def _act(a: Tensor, b: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    preact = a @ b
    return preact, _activate(preact, activation)


def _dact(a: Tensor, b: Tensor, preact: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    postact, backward, *_ = torch.func.vjp(lambda x: _activate(x, activation), preact)
    return backward(a @ b)[0], postact


def _gather(
    a: Tensor, b: Tensor, activation: str, cu_seqlens_m: Tensor, a_idx: Tensor
) -> tuple[Tensor, Tensor]:
    preact = _grouped_mm(a.index_select(0, a_idx), b, cu_seqlens_m)
    return preact, _compiled(_activate)(preact, activation)


COMPILED_ACT = Peer("torch.compile", partial(_call_compiled, _act), compiles=True)
COMPILED_DACT = Peer("torch.compile", partial(_call_compiled, _dact), compiles=True)
COMPILED_GATHER = Peer("grouped_mm", _gather, compiles=True)


# transformers


@cache
def _experts_module(experts: int, hidden: int, intermediate: int) -> torch.nn.Module:
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    config = Qwen3MoeConfig(
        num_experts=experts, hidden_size=hidden, moe_intermediate_size=intermediate
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        return Qwen3MoeExperts(config)


def _experts(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    module, weights = _experts_module(*w2.shape), {"gate_up_proj": w1, "down_proj": w2}
    return _compiled(_with_weights)(module, weights, x, topk_ids, topk_weights)


def _with_weights(module: torch.nn.Module, weights: dict[str, Tensor], *args: Tensor) -> Tensor:
    return torch.func.functional_call(module, weights, args)


TRANSFORMERS = Peer("transformers", _experts, "compiled", "transformers", compiles=True)


# quack. Its autotuner takes minutes, so it gets the best of the configs that usually win there.

Tile = tuple[int, int, bool]  # (m, n, ping-pong)
_TILES = [
    (128, 192, True),
    (128, 128, True),
    (128, 256, False),
    (256, 128, False),
    (256, 192, False),
]


@cache
def _quack_config(tile: Tile) -> Any:
    from quack.gemm_config import GemmConfig

    m, n, pingpong = tile
    return GemmConfig(
        tile_m=m, tile_n=n, pingpong=pingpong, cluster_m=2, cluster_n=1, is_dynamic_persistent=False
    )


def _quack_gemm(tile: Tile, a: Tensor, b: Tensor, **groups: Tensor) -> Tensor:
    from quack.gemm_interface import gemm_tuned

    batch = [len(groups["cu_seqlens_k"]) - 1] if "cu_seqlens_k" in groups else []
    out = a.new_empty(*batch, len(a), b.shape[-1])
    gemm_tuned.fn(a, b, out, config=_quack_config(tile), **groups)
    return out


def _quack_act(
    tile: Tile, a: Tensor, b: Tensor, activation: str, a_idx: Tensor | None = None, **groups: Tensor
) -> Any:
    """It reads gate and up as alternating columns, which is the same work on random weights."""
    from quack.gemm_interface import gemm_act

    name = "gelu_tanh_approx" if activation == "gelu_tanh" else activation
    config = _quack_config(tile)
    return gemm_act(a, b, activation=name, A_idx=a_idx, tuned=False, config=config, **groups)


def _quack_dact(
    tile: Tile, a: Tensor, b: Tensor, preact: Tensor, activation: str, dynamic: bool
) -> Any:
    from quack.gemm_interface import gemm_dact

    config = _quack_config(tile)
    return gemm_dact(
        a, b, preact, activation, dynamic_scheduler=dynamic, tuned=False, config=config
    )


def _quack_symmetric(a: Tensor) -> Tensor:
    from quack.gemm_interface import gemm_symmetric

    return gemm_symmetric(a, a.T)


def _quack(function: Callable[..., Any], kernel: str, note: str = "") -> tuple[Peer, ...]:
    variants = {f"{m}×{n}{' ping-pong' * pp}{note}": (m, n, pp) for m, n, pp in _TILES}
    return tuple(
        Peer("quack", partial(function, tile), variant, "quack", kernel, compiles=True)
        for variant, tile in variants.items()
    )


quack_gemm = partial(_quack, _quack_gemm)
quack_act = partial(_quack, _quack_act)
QUACK_DACT = (  # here alone its default schedule is the dynamic one, so it gets both
    *_quack(partial(_quack_dact, dynamic=False), "dact"),
    *_quack(partial(_quack_dact, dynamic=True), "dact", " dynamic"),
)
QUACK_SYMMETRIC = Peer("quack", _quack_symmetric, "", "quack", "symmetric", compiles=True)
