"""A call of each kernel family, beside the same maths in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import ops

# No size is a multiple of every tile, and K outlasts the deepest pipeline.
_LENGTHS = (0, 1, 333, 128, 0, 257, 89)
_M, _N, _K, _GROUPS = sum(_LENGTHS), 648, 1224, len(_LENGTHS)
_QUANTIZED_N, _QUANTIZED_K = 640, 2304  # whole blocks in every format


class Trial(NamedTuple):
    """Two ways to the same tensors."""

    call: Callable[..., Sequence[Any]]  # takes the op's backend, config and sm_count
    expect: Callable[[torch.dtype], Sequence[Tensor]]  # takes the dtype to compute in


def _randn(*shape: int, k: int = 1) -> Tensor:
    return (torch.randn(shape) * k**-0.5).bfloat16()


def _boundaries() -> Tensor:
    return torch.tensor([0, *accumulate(_LENGTHS)], dtype=torch.int32)


def _swiglu(preact: Tensor) -> Tensor:
    gate, up = preact.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class _Rows:
    """Operands whose rows are dense, or else gathered and grouped."""

    def __init__(self, grouped: bool, n: int) -> None:
        self.a = _randn(_M, _K)
        self.b = _randn(*([_GROUPS] if grouped else []), _K, n, k=_K)
        index = torch.randint(_M, (_M,), dtype=torch.int32)
        self.groups: Any = {"cu_seqlens_m": _boundaries(), "a_idx": index} if grouped else {}

    def product(self, dtype: torch.dtype) -> Tensor:
        a, b = self.a.to(dtype), self.b.to(dtype)
        if not self.groups:
            return a @ b
        pieces = a[self.groups["a_idx"]].split(_LENGTHS)
        return torch.cat([rows @ weight for rows, weight in zip(pieces, b, strict=True)])


def _dense() -> Trial:
    a, b, c, bias = _randn(_M, _K), _randn(_N, _K, k=_K).T, _randn(_M, _N), _randn(_N)
    return Trial(
        lambda **how: [ops.gemm(a, b, c=c, bias=bias, alpha=0.5, beta=-2.0, **how)],
        lambda dtype: [0.5 * (a.to(dtype) @ b.to(dtype)) - 2 * c.to(dtype) + bias.to(dtype)],
    )


def _column_major() -> Trial:
    a, b = _randn(3, _K, _M).mT.half(), _randn(3, _K, _N, k=_K).half()
    return Trial(
        lambda **how: [ops.gemm(a, b, out=a.new_full((3, _N, _M), torch.nan).mT, **how)],
        lambda dtype: [a.double() @ b.double() if dtype is torch.float64 else a @ b],
    )


def _few_rows() -> Trial:
    a, b = _randn(5, 8 * _K), _randn(_N, 8 * _K, k=8 * _K).T
    return Trial(lambda **how: [ops.gemm(a, b, **how)], lambda dtype: [a.to(dtype) @ b.to(dtype)])


def _symmetric() -> Trial:
    a = _randn(2, _M, _K, k=_K)
    return Trial(
        lambda **how: [ops.gemm_symmetric(a, **how)], lambda dtype: [a.to(dtype) @ a.to(dtype).mT]
    )


def _gated_forward(grouped: bool) -> Trial:
    x = _Rows(grouped, 2 * _N)
    x.b = x.b.mT.contiguous().mT  # as a layer's weight lies
    return Trial(
        lambda **how: ops.gemm_act(x.a, x.b, "swiglu", **x.groups, **how),
        lambda dtype: [preact := x.product(dtype), _swiglu(preact)],
    )


def _gated_backward(grouped: bool) -> Trial:
    x, preact, scale = _Rows(grouped, _N), _randn(_M, 2 * _N), torch.rand(_M) + 0.5

    def expect(dtype: torch.dtype) -> list[Tensor]:
        z, weight = (t.to(dtype, copy=True).requires_grad_() for t in (preact, scale))
        postact = weight[:, None] * _swiglu(z)
        dpreact, dscale = torch.autograd.grad(postact, (z, weight), x.product(dtype))
        return [dpreact, postact.detach(), dscale]

    call = partial(ops.gemm_dact, x.a, x.b, preact, "swiglu", row_scale=scale, **x.groups)
    return Trial(call, expect)


def _grouped() -> Trial:
    x = _Rows(True, _N)
    a, boundaries = x.a[x.groups["a_idx"]], _boundaries()
    return Trial(
        lambda **how: [ops.gemm(a, x.b, cu_seqlens_m=boundaries, **how)],
        lambda dtype: [x.product(dtype)],
    )


def _weight_gradient(gathered: bool) -> Trial:
    a, b, boundaries = _randn(_M, _K).T, _randn(_M, _N), _boundaries()
    index = torch.randint(_M, (_M,), dtype=torch.int32) if gathered else None

    def expect(dtype: torch.dtype) -> list[Tensor]:
        columns = (a if index is None else a[:, index]).to(dtype).split(_LENGTHS, dim=1)
        return [torch.stack(list(map(torch.matmul, columns, b.to(dtype).split(_LENGTHS))))]

    return Trial(
        lambda **how: [ops.gemm(a, b, cu_seqlens_k=boundaries, a_idx=index, **how)], expect
    )


def _masked(a: Any, b: Any, a_values: Tensor, b_values: Tensor) -> Trial:
    lengths = torch.tensor(_LENGTHS, dtype=torch.int32)
    used = torch.arange(a.shape[1])[:, None] < lengths[:, None, None]

    def call(sm_count: int, **how: Any) -> list[Tensor]:
        signals = torch.zeros_like(lengths)
        out = ops.gemm(a, b, masked_m=lengths, signals=signals, sm_count=sm_count, **how)
        return [out, signals == sm_count]

    return Trial(
        lambda **how: [t.float() for t in call(**how)],
        lambda dtype: [used * (a_values.to(dtype) @ b_values.to(dtype)), torch.ones(_GROUPS)],
    )


def _masked_16_bit() -> Trial:
    a, b = _randn(_GROUPS, max(_LENGTHS), _K), _randn(_GROUPS, _N, _K, k=_K).mT
    return _masked(a, b, a, b)


def _quantized(a_format: str, b_format: str, masked: bool = False) -> Trial:
    batch, rows = ([_GROUPS], max(_LENGTHS)) if masked else ([], _M)
    a = ops.quantize(_randn(*batch, rows, _QUANTIZED_K), a_format)
    b = ops.quantize(_randn(*batch, _QUANTIZED_N, _QUANTIZED_K, k=_K), b_format).mT
    a_values, b_values = a.dequantize(torch.float32), b.dequantize(torch.float32)
    if masked:
        return _masked(a, b, a_values, b_values)
    return Trial(
        lambda **how: [ops.gemm(a, b, **how)],
        lambda dtype: [a_values.to(dtype) @ b_values.to(dtype)],
    )


def _quantized_output(format: str) -> Trial:
    x = _Rows(False, 2 * _QUANTIZED_N)

    def call(**how: Any) -> list[Tensor]:
        postact: Any = ops.gemm_act(x.a, x.b, "swiglu", quantize_to=format, **how)[1]
        return [postact.dequantize(torch.float32)]

    def expect(dtype: torch.dtype) -> list[Tensor]:
        postact = _swiglu(x.product(dtype))
        if dtype is torch.float64:
            return [postact]
        return [ops.quantize(postact, format, backend="torch").dequantize(torch.float32)]

    return Trial(call, expect)


# Each makes its tensors on the default device. A CuTe backend must run all of these ...
PLAIN: dict[str, Callable[[], Trial]] = {
    "dense": _dense,
    "column_major": _column_major,
    "few_rows": _few_rows,
    "symmetric": _symmetric,
    "act": partial(_gated_forward, False),
    "dact": partial(_gated_backward, False),
    "grouped": _grouped,
    "gather_act": partial(_gated_forward, True),
    "gather_dact": partial(_gated_backward, True),
    "wgrad": partial(_weight_gradient, False),
    "gather_wgrad": partial(_weight_gradient, True),
    "masked": _masked_16_bit,
}
# ... and may leave some of these to Triton.
QUANTIZED: dict[str, Callable[[], Trial]] = {
    "fp8_tensor": partial(_quantized, "fp8_tensor", "fp8_tensor"),
    "fp8_blocks": partial(_quantized, "fp8_1x128", "fp8_128x128"),
    "mxfp8": partial(_quantized, "mxfp8", "mxfp8"),
    "mxfp4": partial(_quantized, "mxfp4", "mxfp4"),
    "nvfp4": partial(_quantized, "nvfp4", "nvfp4"),
    "masked_nvfp4": partial(_quantized, "nvfp4", "nvfp4", masked=True),
    "to_fp8_1x128": partial(_quantized_output, "fp8_1x128"),
    "to_mxfp8": partial(_quantized_output, "mxfp8"),
}
FAMILIES = PLAIN | QUANTIZED
