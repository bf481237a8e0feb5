"""PyTorch's own ops, eager and compiled, and the yardsticks that are made of them."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid import QuantizedTensor

from ..case import DEVICE, DTYPE, GPU, Inputs, Peer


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
    a, b = x["a"], x["b"]
    scales = {"scale_a": a.scales.flatten()[:, None], "scale_b": b.scales.flatten()[None]}
    return {"input": a.data, "mat2": b.data, **scales, "out_dtype": DTYPE, "use_fast_accum": False}


CUBLAS_BF16 = Peer("cuBLAS bf16", _mm, prepare=_dequantized)
SCALED_MM = Peer("_scaled_mm", torch._scaled_mm, prepare=_scaled_mm_arguments)

_COPIED = 2**30 if GPU else 2**20


@cache
def _copy_buffers() -> tuple[Tensor, Tensor]:
    source = torch.randn(_COPIED // 4, device=DEVICE)
    return torch.empty_like(source), source


def _copy(**_: Any) -> Tensor:
    return Tensor.copy_(*_copy_buffers())


COPY = Peer("copy", _copy, restore=None, moves=2 * _COPIED)


# torch.compile


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    backend = "inductor" if GPU else "aot_eager"  # a CPU run is not worth a C++ build
    return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


def _call_compiled(function: Callable[..., Any], **inputs: Any) -> Any:
    return compiled(function)(**inputs)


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
    return preact, compiled(_activate)(preact, activation)


_compiling = partial(Peer, needs="torch._inductor.compile_fx", compiles=15)
COMPILED_ACT = _compiling("torch.compile", partial(_call_compiled, _act))
COMPILED_DACT = _compiling("torch.compile", partial(_call_compiled, _dact))
COMPILED_GATHER = _compiling("grouped_mm", _gather)
