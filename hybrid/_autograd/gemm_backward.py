"""The gradients of `ops.gemm`, as more GEMMs on the same backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hybrid import _backends
from hybrid._backends.torch.gemm import group_boundaries
from hybrid._core.call import GemmOptions
from hybrid._core.device import on_device
from hybrid._core.operands import INPUTS, Operands, tensors_of
from hybrid._plan.call import execute
from hybrid._plan.dispatch import light_backend
from hybrid._plan.passes import padding

from .autocast import autocast_disabled
from .library import define_op
from .modes import missing_gradient, needs_grad, refuse_batched, traced

RunGemm = Callable[[GemmOptions, Operands], Operands]


def _missing(options: GemmOptions, name: str) -> str | None:
    """What to blame if there is no gradient for an operand."""
    if options.op != "gemm":
        return f"ops.{options.op}"
    if options.grouping in ("cu_seqlens_k", "masked_m"):
        return f"ops.gemm with {options.grouping}"
    return None if name in ("a", "b", "c", "bias") else f"The {name} of ops.gemm"


def save(ctx: Any, options: GemmOptions, operands: Operands) -> None:
    """Keeps what `gradients` needs, and no tensor that it would not read."""
    inputs = tensors_of(operands, INPUTS)
    ctx.wanted = {
        name: (list(t.shape), t.dtype, t.ndim > 1 and t.stride(-1) != 1, _missing(options, name))
        for name, t in inputs.items()
        if t.requires_grad
    }
    computed = {name for name, (*_, missing) in ctx.wanted.items() if not missing}
    needed = {"alpha", "beta", "extents", "a_idx"} if computed else set()
    needed |= {other for name, other in ("ab", "ba") if name in computed}
    ctx.saved_names = [name for name in inputs if name in needed]
    ctx.save_for_backward(*[inputs[name] for name in ctx.saved_names])
    ctx.set_materialize_grads(False)  # or autograd fills those of unused results with zeros
    ctx.floats = {name: getattr(operands, name) for name in ("alpha", "beta") if name not in inputs}
    ctx.options, ctx.operand_dtype = options, operands.a.dtype


def gradients(ctx: Any, run: RunGemm, result_grads: Sequence[Tensor | None]) -> dict[str, Tensor]:
    """By operand. `run` makes a GEMM call that autograd can see, for a double backward."""
    grad = next((g for g in result_grads if g is not None), None)
    if grad is None:
        return {}
    refuse_batched(grad)
    saved = Operands(**ctx.floats, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)))
    backward, found = _Backward(run, ctx.options.backend, ctx.options.sm_count, saved), {}
    with autocast_disabled(grad.device):
        if "a" in ctx.wanted or "b" in ctx.wanted:
            operand = backward.as_operand(grad, ctx.operand_dtype)
        if "a" in ctx.wanted and "b" in ctx.wanted:
            operand = backward.shared(operand)
        for name, (shape, dtype, column_major, missing) in ctx.wanted.items():
            if missing:
                found[name] = missing_gradient(missing, grad, shape, dtype)
            elif name in ("a", "b"):
                of_operand = backward.grad_a if name == "a" else backward.grad_b
                found[name] = of_operand(operand, shape, column_major)
            else:
                of_term = backward.grad_c if name == "c" else backward.grad_bias
                found[name] = of_term(grad).sum_to_size(shape).to(dtype)
    return found


@dataclass(frozen=True)
class _Backward:
    """The backward of one call, which is dense, batched or grouped by cu_seqlens_m."""

    run: RunGemm
    backend: str | None
    sm_count: int | None
    saved: Operands

    def as_operand(self, grad: Tensor, dtype: torch.dtype) -> Tensor:
        """The gradient in a layout that the CuTe kernels take. That of a sum has strides of 0."""
        # Symbolic sizes may depend on data, so they are not tested. Such a gradient is contiguous.
        static = self.saved.extents is None and all(type(size) is int for size in grad.shape)
        aligned = static and grad.ndim > 1 and grad.shape[-2] * dtype.itemsize % 16 == 0
        return (grad if aligned and grad.mT.is_contiguous() else grad.contiguous()).to(dtype)

    def shared(self, grad: Tensor) -> Tensor:
        """Pads the gradient once, where both GEMMs would, unless the copy has to be recorded."""
        if grad.ndim != 2 or self.saved.b is None or traced(grad) or needs_grad(grad):
            return grad
        if not padding.worth_sharing(grad, len(grad), self.saved.b.shape[-2], self.backend):
            return grad
        with on_device(grad.device):
            return padding.padded_copy(grad, _backends.adapter("triton").copy)

    def grad_a(self, grad: Tensor, shape: list[int], column_major: bool) -> Tensor:
        b, a_idx = self.saved.b.mT, self.saved.a_idx
        if self.saved.extents is None:
            return self._batched_product(grad, b, shape, column_major)
        if a_idx is None:
            return self._product(grad, b, False, "cu_seqlens_m")
        gathered = self._product(grad, b, False, "cu_seqlens_m", torch.float32)
        return _scatter_rows(gathered, a_idx, shape[0]).to(grad.dtype)

    def grad_b(self, grad: Tensor, shape: list[int], column_major: bool) -> Tensor:
        a, a_idx = self.saved.a.mT, self.saved.a_idx
        if self.saved.extents is None:
            return self._batched_product(a, grad, shape, column_major)
        if a_idx is None:
            return self._product(a, grad, column_major, "cu_seqlens_k")
        # Only the left operand can be gathered, so the layout comes from `out` and not from a swap.
        out = grad.new_empty(shape[0], shape[2], shape[1]).mT if column_major else None
        return self._product(a, grad, False, "cu_seqlens_k", out=out, a_idx=a_idx)

    def grad_c(self, grad: Tensor) -> Tensor:
        beta = self.saved.beta
        on_device = isinstance(beta, Tensor)
        if self.saved.extents is None:
            if on_device:
                return grad.float() * beta.reshape(-1, *[1] * (grad.ndim - 1))
            return grad if beta == 1.0 else grad.float() * beta
        boundaries = group_boundaries(self.saved.extents, grad.shape[0])
        rows = torch.arange(grad.shape[0], device=grad.device)
        inside = (rows >= boundaries[0]) & (rows < boundaries[-1])
        if on_device and beta.numel() > 1:
            beta = beta.flatten()[torch.searchsorted(boundaries[1:-1], rows, right=True), None]
        elif on_device:
            beta = beta.sum()
        return torch.where(inside[:, None], grad.float() * beta, 0.0)

    def grad_bias(self, grad: Tensor) -> Tensor:
        """The column sums of each group, in fp32, as (G, N)."""
        if self.saved.extents is None:
            groups = grad.shape[0] if grad.ndim == 3 else 1
            return grad.sum(-2, dtype=torch.float32).reshape(groups, grad.shape[-1])
        if traced(grad) and not needs_grad(grad):
            return _group_sums(grad, self.saved.extents, self.backend, self.sm_count)
        return self.group_sums(grad)

    def group_sums(self, rows: Tensor) -> Tensor:
        ones = rows.new_ones(rows.shape[0], 8).mT  # eight rows keep it 16-byte aligned
        operands = Operands(ones, rows.contiguous(), extents=self.saved.extents)
        return self._gemm(operands, "cu_seqlens_k", torch.float32)[:, 0]

    def _gemm(self, operands: Operands, grouping: str, out_dtype: torch.dtype | None) -> Tensor:
        # CuTe declines K = 0 and fp32, which the gradients of a call that it accepted can have.
        b, k = operands.b, operands.b.shape[-2]
        portable = b.dtype is torch.float32 or (type(k) is int and k == 0)
        backend = light_backend(b.device, self.backend) if portable else self.backend
        options = GemmOptions("gemm", grouping, backend, self.sm_count, out_dtype=out_dtype)
        return self.run(options, operands).out

    def _product(
        self,
        x: Tensor,
        y: Tensor,
        column_major: bool,
        grouping: str = "batch",
        out_dtype: torch.dtype | None = None,
        **others: Any,
    ) -> Tensor:
        """alpha * (x @ y), laid out like the tensor that it is the gradient of, to save a copy."""
        if column_major:
            return self._product(y.mT, x.mT, False, grouping, out_dtype).mT
        operands = Operands(x, y, alpha=self.saved.alpha, extents=self.saved.extents, **others)
        return self._gemm(operands, grouping, out_dtype)

    def _batched_product(
        self, x: Tensor, y: Tensor, shape: list[int], column_major: bool
    ) -> Tensor:
        """As `_product`, summed over the batch for an operand that the batch shares."""
        batch = max([t.shape[0] for t in (x, y) if t.ndim == 3 and t.shape[0] != 1], default=1)
        if batch == 1 or (len(shape) == 3 and shape[0] != 1):
            return self._product(x, y, column_major).view(shape)
        if not isinstance(self.saved.alpha, Tensor) or self.saved.alpha.numel() == 1:
            # The batch joins the reduction, which needs no (G, M, N) of partial sums.
            # Where that copies x, it keeps x's major order, and so the alignment of its lines.
            joined = x.transpose(0, 1).flatten(1) if x.stride(-1) == 1 else x.mT.flatten(0, 1).mT
            return self._product(joined, y.flatten(0, 1), column_major).view(shape)
        partial = self._product(x, y, column_major, out_dtype=torch.float32)
        return partial.sum_to_size(shape).to(x.dtype)


def _sum_groups(rows: Tensor, extents: Tensor, backend: str | None, sm_count: int | None) -> Tensor:
    """A product with ones. It is an operator of its own so that a FLOP counter leaves it out."""
    return _Backward(execute, backend, sm_count, Operands(extents=extents)).group_sums(rows)


def _empty_sums(rows: Tensor, extents: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(extents.shape[0] - 1, 8, rows.shape[1], dtype=torch.float32)[:, 0]


def _add_rows(rows: Tensor, index: Tensor, count: int) -> Tensor:
    """Sums row i into row index[i] of `count`, in a fixed order, and drops a row with a bad index.

    It is an operator of its own because torch.compile would turn the sum into atomic adds.
    """
    valid = (index >= 0) & (index < count)
    index = torch.where(valid, index, count).long()
    total = rows.new_zeros(count + 1, rows.shape[1])
    # Of PyTorch's two ways, each is deterministic on only one kind of device.
    if rows.is_cuda:
        return total.index_put_((index,), rows, accumulate=True)[:count]
    return total.index_add_(0, index, rows)[:count]


_group_sums = define_op("group_sums", _sum_groups, _empty_sums)
_scatter_rows = define_op(
    "scatter_rows", _add_rows, lambda rows, index, count: rows.new_empty(count, rows.shape[1])
)
