"""A call of each kernel family, beside the same maths in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid import Activation, QuantizedTensor, ops


class Sizes(NamedTuple):
    lengths: tuple[int, ...]  # of the groups
    n: int
    k: int
    whole_n: int  # these two make whole blocks in every format
    whole_k: int

    @property
    def m(self) -> int:
        return sum(self.lengths)

    @property
    def groups(self) -> int:
        return len(self.lengths)


# No size is a multiple of every tile, and K outlasts the deepest pipeline.
CHECKED = Sizes((0, 1, 333, 128, 0, 257, 89), 648, 1224, 640, 2304)
TIMED = Sizes((700, 1100, 1332, 1024, 900, 1028, 1060, 1048), 4096, 4096, 4096, 4096)


class Trial(NamedTuple):
    """Two ways to the same tensors."""

    call: Callable[..., Sequence[Any]]  # takes the op's backend, config and sm_count
    expect: Callable[[torch.dtype], Sequence[Tensor]]  # takes the dtype to compute in
    read: Callable[[Any], Tensor] = lambda result: result  # the values in one of `call`'s results


def _randn(*shape: int, k: int = 1) -> Tensor:
    return (torch.randn(shape) * k**-0.5).bfloat16()


def _boundaries(s: Sizes) -> Tensor:
    return torch.tensor([0, *accumulate(s.lengths)], dtype=torch.int32)


def _swiglu(preact: Tensor) -> Tensor:
    gate, up = preact.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class _Rows:
    """Operands whose rows are dense, or else gathered and grouped."""

    def __init__(self, s: Sizes, grouped: bool, n: int) -> None:
        self._lengths = s.lengths
        self.a = _randn(s.m, s.k)
        self.b = _randn(*([s.groups] if grouped else []), s.k, n, k=s.k)
        index = torch.randint(s.m, (s.m,), dtype=torch.int32)
        self.groups: Any = {"cu_seqlens_m": _boundaries(s), "a_idx": index} if grouped else {}

    def product(self, dtype: torch.dtype) -> Tensor:
        a, b = self.a.to(dtype), self.b.to(dtype)
        if not self.groups:
            return a @ b
        pieces = a[self.groups["a_idx"]].split(self._lengths)
        return torch.cat([rows @ weight for rows, weight in zip(pieces, b, strict=True)])


def _dense(s: Sizes) -> Trial:
    a, b, c, bias = _randn(s.m, s.k), _randn(s.n, s.k, k=s.k).T, _randn(s.m, s.n), _randn(s.n)
    return Trial(
        lambda **how: [ops.gemm(a, b, c=c, bias=bias, alpha=0.5, beta=-2.0, **how)],
        lambda dtype: [0.5 * (a.to(dtype) @ b.to(dtype)) - 2 * c.to(dtype) + bias.to(dtype)],
    )


def _column_major(s: Sizes) -> Trial:
    a, b = _randn(3, s.k, s.m).mT.half(), _randn(3, s.k, s.n, k=s.k).half()
    return Trial(
        lambda **how: [ops.gemm(a, b, out=a.new_full((3, s.n, s.m), torch.nan).mT, **how)],
        lambda dtype: [a.double() @ b.double() if dtype is torch.float64 else a @ b],
    )


def _few_rows(s: Sizes) -> Trial:
    a, b = _randn(5, 8 * s.k), _randn(s.n, 8 * s.k, k=8 * s.k).T
    return Trial(lambda **how: [ops.gemm(a, b, **how)], lambda dtype: [a.to(dtype) @ b.to(dtype)])


def _symmetric(s: Sizes) -> Trial:
    a = _randn(2, s.m, s.k, k=s.k)
    return Trial(
        lambda **how: [ops.gemm_symmetric(a, **how)], lambda dtype: [a.to(dtype) @ a.to(dtype).mT]
    )


def _gated_forward(grouped: bool, s: Sizes) -> Trial:
    x = _Rows(s, grouped, 2 * s.n)
    x.b = x.b.mT.contiguous().mT  # as a layer's weight lies
    return Trial(
        lambda **how: ops.gemm_act(x.a, x.b, "swiglu", **x.groups, **how),
        lambda dtype: [preact := x.product(dtype), _swiglu(preact)],
    )


def _gated_backward(grouped: bool, s: Sizes) -> Trial:
    x, preact, scale = _Rows(s, grouped, s.n), _randn(s.m, 2 * s.n), torch.rand(s.m) + 0.5

    def expect(dtype: torch.dtype) -> list[Tensor]:
        z, weight = (t.to(dtype, copy=True).requires_grad_() for t in (preact, scale))
        postact = weight[:, None] * _swiglu(z)
        dpreact, dscale = torch.autograd.grad(postact, (z, weight), x.product(dtype))
        return [dpreact, postact.detach(), dscale]

    call = partial(ops.gemm_dact, x.a, x.b, preact, "swiglu", row_scale=scale, **x.groups)
    return Trial(call, expect)


def _traced(s: Sizes) -> Trial:
    """A user's activation, with each maths function that the named ones lack."""

    def function(x: Tensor) -> Tensor:
        return (1 + x * x).log() / (1 + x.abs()).sqrt() + (x.clamp(0, 0.5).floor() + x).tanh()

    x, activation = _Rows(s, False, s.n), Activation(function)
    return Trial(
        lambda **how: ops.gemm_act(x.a, x.b, activation, **how),
        lambda dtype: [preact := x.product(dtype), function(preact)],
    )


def _grouped(s: Sizes) -> Trial:
    x = _Rows(s, True, s.n)
    a, boundaries = x.a[x.groups["a_idx"]], _boundaries(s)
    return Trial(
        lambda **how: [ops.gemm(a, x.b, cu_seqlens_m=boundaries, **how)],
        lambda dtype: [x.product(dtype)],
    )


def _weight_gradient(gathered: bool, s: Sizes) -> Trial:
    a, b, boundaries = _randn(s.m, s.k).T, _randn(s.m, s.n), _boundaries(s)
    index = torch.randint(s.m, (s.m,), dtype=torch.int32) if gathered else None

    def expect(dtype: torch.dtype) -> list[Tensor]:
        columns = (a if index is None else a[:, index]).to(dtype).split(s.lengths, dim=1)
        return [torch.stack(list(map(torch.matmul, columns, b.to(dtype).split(s.lengths))))]

    return Trial(
        lambda **how: [ops.gemm(a, b, cu_seqlens_k=boundaries, a_idx=index, **how)], expect
    )


def _masked(a: Any, b: Any, a_values: Tensor, b_values: Tensor, s: Sizes) -> Trial:
    lengths = torch.tensor(s.lengths, dtype=torch.int32)
    used = torch.arange(a.shape[1])[:, None] < lengths[:, None, None]

    def call(sm_count: int, **how: Any) -> list[Tensor]:
        signals = torch.zeros_like(lengths)
        out = ops.gemm(a, b, masked_m=lengths, signals=signals, sm_count=sm_count, **how)
        return [out, signals == sm_count]

    return Trial(
        call,
        lambda dtype: [used * (a_values.to(dtype) @ b_values.to(dtype)), torch.ones(s.groups)],
        Tensor.float,
    )


def _masked_16_bit(s: Sizes) -> Trial:
    a, b = _randn(s.groups, max(s.lengths), s.k), _randn(s.groups, s.n, s.k, k=s.k).mT
    return _masked(a, b, a, b, s)


def _quantized(a_format: str, b_format: str, s: Sizes, masked: bool = False) -> Trial:
    batch, rows = ([s.groups], max(s.lengths)) if masked else ([], s.m)
    a = ops.quantize(_randn(*batch, rows, s.whole_k), a_format)
    b = ops.quantize(_randn(*batch, s.whole_n, s.whole_k, k=s.k), b_format).mT
    a_values, b_values = a.dequantize(torch.float32), b.dequantize(torch.float32)
    if masked:
        return _masked(a, b, a_values, b_values, s)
    return Trial(
        lambda **how: [ops.gemm(a, b, **how)],
        lambda dtype: [a_values.to(dtype) @ b_values.to(dtype)],
    )


def _int4(grouped: bool, s: Sizes) -> Trial:
    """Dense as compressed-tensors has it, and grouped as AWQ does, with zero points."""
    x = _Rows(s._replace(k=s.whole_k), grouped, s.n)
    b = ops.quantize(
        x.b.half() if grouped else x.b, "int4", dim=-2, group_size=64 if grouped else 128
    )
    if grouped:
        zeros = torch.randint_like(b.scales, 16, dtype=torch.uint8)
        b = QuantizedTensor(b.data, b.scales, "int4", dim=-2, zero_points=zeros)
    x.b = b.dequantize(torch.float32)
    return Trial(
        lambda **how: [ops.gemm(x.a, b, **x.groups, **how)], lambda dtype: [x.product(dtype)]
    )


def _quantized_weight_gradient(format: str, s: Sizes) -> Trial:
    tokens, boundaries = -(-s.m // 128) * 128, _boundaries(s)
    a, b = (ops.quantize(_randn(s.whole_n, tokens), format) for _ in range(2))

    def expect(dtype: torch.dtype) -> list[Tensor]:
        x, y = (q.dequantize(torch.float32)[:, : s.m].to(dtype).split(s.lengths, 1) for q in (a, b))
        return [torch.stack([rows @ columns.T for rows, columns in zip(x, y, strict=True)])]

    return Trial(lambda **how: [ops.gemm(a, b.T, cu_seqlens_k=boundaries, **how)], expect)


def _quantized_output(format: str, s: Sizes) -> Trial:
    x = _Rows(s, False, 2 * s.whole_n)

    def call(**how: Any) -> list[Any]:
        return [ops.gemm_act(x.a, x.b, "swiglu", quantize_to=format, **how)[1]]

    def expect(dtype: torch.dtype) -> list[Tensor]:
        postact = _swiglu(x.product(dtype))
        if dtype is torch.float64:
            return [postact]
        return [ops.quantize(postact, format, backend="torch").dequantize(torch.float32)]

    return Trial(call, expect, lambda postact: postact.dequantize(torch.float32))


def _unaligned(s: Sizes) -> Trial:
    """No row starts on a 16-byte boundary, so each matrix is copied to or from a padded pitch."""
    a, b = _randn(s.m, s.k + 1), _randn(s.k + 1, s.n + 1, k=s.k)
    return Trial(lambda **how: [ops.gemm(a, b, **how)], lambda dtype: [a.to(dtype) @ b.to(dtype)])


def _few_tokens(s: Sizes) -> Trial:
    """Matrix-vector products, which are Triton's on every GPU and take no config."""
    x, ids = _randn(2, s.k), torch.tensor([[2, 0], [1, 2]])
    weights, w1, w2 = torch.rand(2, 2), _randn(3, 2 * s.n, s.k, k=s.k), _randn(3, s.k, s.n, k=s.n)

    def expect(dtype: torch.dtype) -> list[Tensor]:
        hidden = _swiglu(torch.einsum("th,tcnh->tcn", x.to(dtype), w1[ids].to(dtype)))
        y = torch.einsum("tcn,tchn->tch", hidden, w2[ids].to(dtype))
        return [(y * weights[..., None]).sum(1).to(dtype)]

    return Trial(lambda **_: [ops.moe(x, ids, weights, w1, w2)], expect)


# Each makes its tensors on the default device. A CuTe backend must run all of these ...
PLAIN: dict[str, Callable[[Sizes], Trial]] = {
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
QUANTIZED: dict[str, Callable[[Sizes], Trial]] = {
    "fp8_tensor": partial(_quantized, "fp8_tensor", "fp8_tensor"),
    "fp8_blocks": partial(_quantized, "fp8_1x128", "fp8_128x128"),
    "mxfp8": partial(_quantized, "mxfp8", "mxfp8"),
    "mxfp4": partial(_quantized, "mxfp4", "mxfp4"),
    "nvfp4": partial(_quantized, "nvfp4", "nvfp4"),
    "masked_nvfp4": partial(_quantized, "nvfp4", "nvfp4", masked=True),
    "int4": partial(_int4, False),
    "gather_int4": partial(_int4, True),
    "fp8_wgrad": partial(_quantized_weight_gradient, "fp8_1x128"),
    "mxfp8_wgrad": partial(_quantized_weight_gradient, "mxfp8"),
    "to_fp8_1x128": partial(_quantized_output, "fp8_1x128"),
    "to_mxfp8": partial(_quantized_output, "mxfp8"),
}
# These have no kernel of the CuTe backend's to themselves, so no timing decides for them.
UNTIMED: dict[str, Callable[[Sizes], Trial]] = {
    "unaligned": _unaligned,
    "few_tokens": _few_tokens,
    "traced": _traced,
}
FAMILIES = PLAIN | QUANTIZED | UNTIMED
