"""The gradients of `ops.gemm`, as more GEMMs on the same backend."""

from typing import Any

import torch
from torch import Tensor

from ..backends.torch import group_boundaries
from ..dispatch import light_backend
from . import _gemm  # which imports this module, so its names are looked up late
from ._autocast import autocast_disabled
from ._call import READ, Call, inputs_of
from ._modes import missing_gradient, needs_grad, refuse_batched, traced

_DIFFERENTIABLE = ("a", "b", "c", "bias")


def _missing(call: Call, field: str) -> str | None:
    """What to blame if there is no gradient for `field`."""
    if call.op != "gemm":
        return f"ops.{call.op}"
    for mode in ("cu_seqlens_k", "masked_m"):
        if getattr(call, mode) is not None:
            return f"ops.gemm with {mode}"
    return None if field in _DIFFERENTIABLE else f"The {field.removesuffix('_tensor')} of ops.gemm"


def save(ctx: Any, call: Call) -> None:
    """Keeps what `gradients` needs, and no tensor that it would not read."""
    inputs: dict[str, Any] = dict(zip(Call._fields, inputs_of(call), strict=False))
    ctx.wanted = {
        field: (list(t.shape), t.dtype, t.ndim > 1 and t.stride(-1) != 1, _missing(call, field))
        for field, t in inputs.items()
        if t is not None and t.requires_grad
    }
    computed = {field for field, (*_, missing) in ctx.wanted.items() if not missing}
    keep = {"alpha_tensor", "beta_tensor", "cu_seqlens_m", "a_idx"} if computed else set()
    keep |= {other for field, other in ("ab", "ba") if field in computed}
    ctx.save_for_backward(*(t if field in keep else None for field, t in inputs.items()))
    ctx.set_materialize_grads(False)  # or autograd fills those of unused outputs with zeros
    ctx.rest = call[READ.stop :]
    ctx.operand_dtype = call.a.dtype


def gradients(ctx: Any, *output_grads: Tensor | None) -> list[Tensor | None]:
    """The gradient of each tensor that the call read."""
    call = Call(*ctx.saved_tensors, *ctx.rest)
    grad = next((g for g in output_grads if g is not None), None)
    results = dict.fromkeys(Call._fields[READ])
    if grad is None:
        return list(results.values())
    refuse_batched(grad)
    with autocast_disabled(grad.device):
        if "a" in ctx.wanted or "b" in ctx.wanted:
            operand = _as_operand(call, grad, ctx.operand_dtype)
        for field, (shape, dtype, column_major, missing) in ctx.wanted.items():
            if missing:
                results[field] = missing_gradient(missing, grad, shape, dtype)
            elif field == "a":
                results[field] = _grad_a(call, operand, shape, column_major)
            elif field == "b":
                results[field] = _grad_b(call, operand, shape, column_major)
            elif field == "c":
                results[field] = _grad_c(call, grad).sum_to_size(shape).to(dtype)
            else:
                results[field] = _grad_bias(call, grad).sum_to_size(shape).to(dtype)
    return list(results.values())


def _as_operand(call: Call, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The gradient in a layout that the tuned kernels take. That of a sum has strides of 0."""
    # Symbolic sizes are not tested, since some depend on data. Compiled gradients are contiguous.
    tested = call.cu_seqlens_m is None and grad.ndim > 1 and all(type(s) is int for s in grad.shape)
    transposed = tested and grad.shape[-2] * dtype.itemsize % 16 == 0 and grad.mT.is_contiguous()
    return (grad if transposed else grad.contiguous()).to(dtype)


def _product(call: Call, x: Tensor, y: Tensor, column_major: bool, **options: Any) -> Tensor:
    """alpha * (x @ y), laid out like the tensor that it is the gradient of, to save a copy."""
    if column_major:
        return _product(call, y.mT, x.mT, False, **options).mT
    alpha = call.alpha if call.alpha_tensor is None else call.alpha_tensor
    return _gemm_on(call.backend, call.sm_count, x, y, alpha=alpha, **options)


def _gemm_on(
    backend: str | None, sm_count: int | None, x: Tensor, y: Tensor, **options: Any
) -> Tensor:
    """A GEMM with the backend and the SMs of forward."""
    # CuTe declines K = 0 and fp32, which the gradients of a call that it accepted can have.
    portable = y.dtype is torch.float32 or (type(y.shape[-2]) is int and y.shape[-2] == 0)
    backend = light_backend(y.device, backend) if portable else backend
    return _gemm.gemm(x, y, backend=backend, sm_count=sm_count, **options)


def _batched_product(
    call: Call, x: Tensor, y: Tensor, shape: list[int], column_major: bool
) -> Tensor:
    """As `_product`, summed over the batch for an operand that the batch shares."""
    batch = max([t.shape[0] for t in (x, y) if t.ndim == 3 and t.shape[0] != 1], default=1)
    if batch == 1 or (len(shape) == 3 and shape[0] != 1):
        return _product(call, x, y, column_major).view(shape)
    if call.alpha_tensor is None or call.alpha_tensor.numel() == 1:
        # The batch joins the reduction, which needs no (G, M, N) of partial sums.
        # Where that copies x, it keeps x's major order, and so the alignment of its lines.
        joined = x.transpose(0, 1).flatten(1) if x.stride(-1) == 1 else x.mT.flatten(0, 1).mT
        return _product(call, joined, y.flatten(0, 1), column_major).view(shape)
    partial = _product(call, x, y, column_major, out_dtype=torch.float32)
    return partial.sum_to_size(shape).to(x.dtype)


def _grad_a(call: Call, grad: Tensor, shape: list[int], column_major: bool) -> Tensor:
    if call.cu_seqlens_m is None:
        return _batched_product(call, grad, call.b.mT, shape, column_major)
    if call.a_idx is None:
        return _product(call, grad, call.b.mT, False, cu_seqlens_m=call.cu_seqlens_m)
    gathered = _product(
        call, grad, call.b.mT, False, cu_seqlens_m=call.cu_seqlens_m, out_dtype=torch.float32
    )
    return _scatter_rows(gathered, call.a_idx, shape[0]).to(grad.dtype)


def _grad_b(call: Call, grad: Tensor, shape: list[int], column_major: bool) -> Tensor:
    if call.cu_seqlens_m is None:
        return _batched_product(call, call.a.mT, grad, shape, column_major)
    if call.a_idx is None:
        return _product(call, call.a.mT, grad, column_major, cu_seqlens_k=call.cu_seqlens_m)
    # Only the left operand can be gathered, so the layout comes from `out` and not from a swap.
    out = grad.new_empty(shape[0], shape[2], shape[1]).mT if column_major else None
    groups = {"cu_seqlens_k": call.cu_seqlens_m, "a_idx": call.a_idx}
    return _product(call, call.a.mT, grad, False, out=out, **groups)


def _grad_c(call: Call, grad: Tensor) -> Tensor:
    beta = call.beta_tensor
    if call.cu_seqlens_m is None:
        if beta is None:
            return grad if call.beta == 1.0 else grad.float() * call.beta
        return grad.float() * beta.reshape(-1, *[1] * (grad.ndim - 1))
    boundaries = group_boundaries(call.cu_seqlens_m, grad.shape[0])
    rows = torch.arange(grad.shape[0], device=grad.device)
    inside = (rows >= boundaries[0]) & (rows < boundaries[-1])
    if beta is None or beta.numel() <= 1:
        scale = call.beta if beta is None else beta.sum()
    else:
        scale = beta.flatten()[torch.searchsorted(boundaries[1:-1], rows, right=True), None]
    return torch.where(inside[:, None], grad.float() * scale, 0.0)


def _grad_bias(call: Call, grad: Tensor) -> Tensor:
    """The column sums of each group, in fp32, as (G, N)."""
    if call.cu_seqlens_m is None:
        return grad.sum(-2, dtype=torch.float32).reshape(
            grad.shape[0] if grad.ndim == 3 else 1, grad.shape[-1]
        )
    run = _registered_group_sums if traced(grad) and not needs_grad(grad) else _group_sums
    return run(grad, call.cu_seqlens_m, call.backend, call.sm_count)


def _group_sums(rows: Tensor, groups: Tensor, backend: str | None, sm_count: int | None) -> Tensor:
    """A product with ones. It is an op of its own so that a FLOP counter does not count it."""
    ones = rows.new_ones(rows.shape[0], 8).mT  # eight rows keep it 16-byte aligned
    options = {"cu_seqlens_k": groups, "out_dtype": torch.float32}
    return _gemm_on(backend, sm_count, ones, rows.contiguous(), **options)[:, 0]


_registered_group_sums = torch.library.custom_op("hybrid::group_sums", _group_sums, mutates_args=())


@_registered_group_sums.register_fake
def _(rows: Tensor, groups: Tensor, backend: str | None, sm_count: int | None) -> Tensor:
    return rows.new_empty(groups.shape[0] - 1, 8, rows.shape[1], dtype=torch.float32)[:, 0]


@torch.library.custom_op("hybrid::scatter_rows", mutates_args=())
def _scatter_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """Sums row i into row index[i] of `count`, in a fixed order, and drops a row with a bad index.

    It is an op of its own because torch.compile would turn the sum into atomic adds.
    """
    valid = (index >= 0) & (index < count)
    index = torch.where(valid, index, count).long()
    total = rows.new_zeros(count + 1, rows.shape[1])
    # Of PyTorch's two ways, each is deterministic on only one kind of device.
    if rows.is_cuda:
        return total.index_put_((index,), rows, accumulate=True)[:count]
    return total.index_add_(0, index, rows)[:count]


_scatter_rows.register_fake(lambda rows, index, count: rows.new_empty(count, rows.shape[1]))
