"""`grouped_mm`: PyTorch's grouped matrix product, in terms of `gemm`."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hybrid._autograd.autocast import autocast, autocast_disabled
from hybrid._autograd.modes import first_order_only, traced
from hybrid._core.checks import check_offsets, check_shape, check_tensor
from hybrid._core.formats import check_blocks
from hybrid._core.memory import check_memory
from hybrid._core.operands import FLOATS, INDICES
from hybrid._core.recipes import check_recipe
from hybrid._core.settings import checking_indices, forced_backend
from hybrid._core.subclasses import is_dtensor
from hybrid._plan.layers.layer import LayerOptions

from ._gemm import gemm
from ._linear import grouped_linear


def grouped_mm(
    a: Tensor,
    b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    recipe: str | None = None,
    sm_count: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """A differentiable `torch.nn.functional.grouped_mm`, for any sizes and strides.

    ========= ========= ================= =========
    a         b         `offs` divides    result
    ========= ========= ================= =========
    (M, K)    (G, K, N) M                 (M, N)
    (M, K)    (K, N)    K                 (G, M, N)
    (G, M, K) (K, N)    N                 (M, N)
    (G, M, K) (G, K, N) nothing; is None  (G, M, N)
    ========= ========= ================= =========

    What lies past ``offs[-1]`` is never read, and is zero in the result and the gradients.

    Args:
        offs: (G,), int32 or int64: where each group ends.
        bias: (N,), or (G, N) unless `offs` divides N.
        recipe: as in `linear`. The weight is b, or a if only that has 3 dimensions.
        sm_count: how many SMs the GEMMs use, in backward too; by default all.
    """
    if type(a) is not Tensor and is_dtensor(a):
        from ._sharding import sharded_grouped_mm  # it imports the slow torch.distributed.tensor

        run = partial(
            grouped_mm, out_dtype=out_dtype, recipe=recipe, sm_count=sm_count, backend=backend
        )
        return sharded_grouped_mm(run, a=a, b=b, offs=offs, bias=bias)
    if recipe is not None:
        _check(a, b, offs, bias, mixed=True)
        _check_weight(a, b, recipe)
        if (b if b.ndim == 3 else a).shape[0]:
            options = LayerOptions(
                None, None, forced_backend(backend), None, sm_count, recipe, out_dtype
            )
            return _with_recipe(options, a, b, offs, bias)
        # No group, as in a rank's shard of few: there is nothing to quantize.
        a, b = (a, b.to(a.dtype)) if b.ndim == 3 else (a.to(b.dtype), b)
    a, b, bias = autocast(a, b, bias)
    _check(a, b, offs, bias, mixed=False)
    how: dict[str, Any] = {"backend": forced_backend(backend), "sm_count": sm_count}
    if offs is None:
        return gemm(a, b, bias=bias, out_dtype=out_dtype, **how)
    cu_seqlens = F.pad(offs, (1, 0))
    if b.ndim == 3:
        return gemm(_by_rows(a), b, bias=bias, out_dtype=out_dtype, cu_seqlens_m=cu_seqlens, **how)
    if a.ndim == 2:
        a, b = _by_rows(a.T).T, _by_rows(b)
        return _GroupedAlongK.apply(a, b, bias, cu_seqlens, out_dtype, how["backend"], sm_count)

    # Groups of columns are groups of rows of the transposed product.
    out = gemm(_by_rows(b.T), a.mT, out_dtype=out_dtype, cu_seqlens_m=cu_seqlens, **how)
    return _transposed(out, bias, cu_seqlens)


def _transposed(out: Tensor, bias: Tensor | None, cu_seqlens: Tensor) -> Tensor:
    """The result for groups of columns, from the product for groups of rows."""
    out = out.T.contiguous()
    if bias is None:
        return out
    inside = torch.arange(out.shape[1], device=out.device) < cu_seqlens.max()
    return (out + bias.where(inside, 0)).to(out.dtype)


def _check_weight(a: Tensor, b: Tensor, recipe: Any) -> None:
    format = check_recipe(recipe).weights
    if a.ndim == b.ndim == 2:
        raise ValueError("recipe is given; expected a or b to have 3 dimensions, as a weight has")
    name, weight = ("b", b) if b.ndim == 3 else ("a", a)
    for size in weight.shape[1:]:
        check_blocks(name, size, format)


def _with_recipe(options: LayerOptions, a: Tensor, b: Tensor, offs: Any, bias: Any) -> Tensor:
    if b.ndim == 2:
        cu_seqlens = F.pad(offs, (1, 0))
        return _transposed(grouped_linear(options, b.T, a, None, cu_seqlens), bias, cu_seqlens)
    groups, _, n = b.shape
    bias = None if bias is None else bias.expand(groups, n)
    if a.ndim == 2:
        return grouped_linear(options, a, b.mT, bias, F.pad(offs, (1, 0)))
    cu_seqlens = torch.arange(groups + 1, device=a.device) * a.shape[1]
    return grouped_linear(options, a.flatten(0, 1), b.mT, bias, cu_seqlens).view(*a.shape[:2], n)


def _by_rows(x: Tensor) -> Tensor:
    """The CuTe kernels need groups to divide the strided dimension, and a copy costs less."""
    return x if x.stride(1) == 1 else x.contiguous()


def _check(a: Tensor, b: Tensor, offs: Any, bias: Any, mixed: bool) -> None:
    """With `mixed`, a and b may differ in dtype."""
    check_tensor("a", a, FLOATS, ndim=(2, 3))
    check_tensor("b", b, FLOATS if mixed else (a.dtype,), a.device, ndim=(2, 3))
    if a.ndim == 2 or b.ndim == 2:
        check_tensor("offs", offs, INDICES, a.device, ndim=1)
    elif offs is not None:
        raise ValueError("offs is given; expected None, since a and b both have 3 dimensions")
    groups, n = (a if a.ndim == 3 else b if b.ndim == 3 else offs).shape[0], b.shape[-1]
    check_shape("b", b, (groups, a.shape[-1], n)[-b.ndim :])
    if offs is not None:
        check_shape("offs", offs, (groups,))
    if bias is not None:
        check_tensor("bias", bias, FLOATS, a.device)
        check_shape("bias", bias, (n,), (n,) if a.ndim > b.ndim else (groups, n))
    if offs is None or traced(a, b, offs, bias):
        return
    for name, tensor in (("a", a), ("b", b), ("offs", offs), ("bias", bias)):
        if tensor is not None:  # PyTorch's own copies would read freed memory
            check_memory(name, tensor, may_be_negated=True)
    if checking_indices():
        check_offsets("offs", offs, n if a.ndim == 3 else a.shape[0 if b.ndim == 3 else 1])


class _GroupedAlongK(torch.autograd.Function):
    """`gemm` with `cu_seqlens_k`. Its gradients are products with `cu_seqlens_m`."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        cu_seqlens: Tensor,
        out_dtype: torch.dtype | None,
        backend: str | None,
        sm_count: int | None,
    ) -> Tensor:
        ctx.save_for_backward(a, b, bias, cu_seqlens)
        how: dict[str, Any] = {"backend": backend, "sm_count": sm_count}
        ctx.how = how
        return gemm(a, b, bias=bias, out_dtype=out_dtype, cu_seqlens_k=cu_seqlens, **how)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        first_order_only("grouped_mm", grad)
        a, b, bias, cu_seqlens = ctx.saved_tensors
        da = db = dbias = None
        if ctx.needs_input_grad[2]:
            dbias = grad.sum((0, 1) if bias.ndim == 1 else 1, dtype=torch.float32).to(bias.dtype)
        grad = grad.to(a.dtype).contiguous()
        with autocast_disabled(grad.device):
            if ctx.needs_input_grad[0]:
                da = gemm(b, grad.mT, cu_seqlens_m=cu_seqlens, **ctx.how).T
            if ctx.needs_input_grad[1]:
                db = gemm(a.T, grad, cu_seqlens_m=cu_seqlens, **ctx.how)
        return da, db, dbias, None, None, None, None
