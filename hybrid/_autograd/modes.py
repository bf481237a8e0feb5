"""What PyTorch's modes ask of an op: tracing, transforms and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from hybrid._core.subclasses import PLAIN_TYPES
from hybrid._core.torch_internals import (
    any_autocast_enabled,
    below_autograd,
    dispatch_mode_count,
    in_forward_ad,
    in_func_transform,
    in_jit_trace,
    is_batched_gradient,
    is_restricted_view,
)

from .library import define_op


def refuse_transforms() -> None:
    """Raises under the transforms that no op supports."""
    if in_func_transform():
        raise NotImplementedError(
            "hybrid's ops cannot run under a torch.func transform (vmap, grad, vjp, jacrev, jvp, "
            "functionalize); pass a batch dimension, or use torch.autograd.grad or torch.compile"
        )
    if not is_compiling() and in_jit_trace():  # it would record the allocations and not the kernels
        raise NotImplementedError("torch.jit.trace cannot record hybrid's ops; use torch.export")


def refuse_batched(grad: Tensor) -> None:
    """Call at the start of a backward. Autograd batches gradients without `torch.func`."""
    if not is_compiling() and is_batched_gradient(grad):
        raise NotImplementedError(
            "hybrid's ops take one gradient at a time; expected is_grads_batched=False, or "
            "vectorize=False in torch.autograd.functional"
        )


def first_order_only(name: str, grad: Tensor) -> None:
    """Call at the start of a backward that is not itself differentiable."""
    refuse_batched(grad)
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"hybrid.ops.{name} has no double backward, so create_graph=True cannot pass through it"
        )


def traced(*tensors: Any) -> bool:
    """Whether the call must go through its torch.library op, which is slower but can be seen.

    That is so under torch.compile, in a dispatch mode (`explain` is one) and for tensor subclasses.
    Such an op would drop a forward-mode tangent, so an eager call with one is refused here.
    """
    compiling = is_compiling()
    if in_func_transform() or (not compiling and in_jit_trace()):  # saves a call
        refuse_transforms()
    if compiling:
        return True
    if not dispatch_mode_count():
        for t in tensors:  # any() would take twice as long
            if t is not None and type(t) not in PLAIN_TYPES and isinstance(t, Tensor):
                break
        else:
            return False
    if in_forward_ad() and _has_tangent(tensors):
        raise NotImplementedError("hybrid's ops have no jvp, so forward-mode AD cannot pass them")
    return True


def needs_grad(*tensors: Any) -> bool:
    """Whether autograd must see the call: to record it, or to refuse a forward-mode tangent."""
    if torch.is_grad_enabled():
        for t in tensors:
            if t is not None and isinstance(t, Tensor) and t.requires_grad:
                return True
    return in_forward_ad() and _has_tangent(tensors)


def _has_tangent(tensors: tuple[Any, ...]) -> bool:
    if not is_compiling() and below_autograd():
        return False  # inside a torch.library op, where unpack_dual would fail
    return any(
        isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def plain_eager(tensors: tuple[Any, ...]) -> bool | None:
    """The usual case, in one pass: whether autograd must record a call on these plain tensors.

    None if they are not plain, or if autocast or any other mode in this file is active.
    """
    if is_compiling() or dispatch_mode_count() or any_autocast_enabled():
        return None
    if in_func_transform() or in_jit_trace() or in_forward_ad():
        return None
    trained = False
    for t in tensors:
        if t is not None:
            if type(t) not in PLAIN_TYPES:
                return None
            trained = trained or t.requires_grad
    return trained and torch.is_grad_enabled()


def unwritable_reason(tensor: Tensor) -> str | None:
    """Why autograd could not record a write to `tensor`. It would say so only afterwards."""
    if needs_grad(tensor) and (tensor if tensor._base is None else tensor._base).is_leaf:
        return "a leaf that requires grad, or a view of one"
    if not is_compiling() and tensor._base is not None and is_restricted_view(tensor):
        return "a view from chunk, split or unbind, or one that was made under no_grad"
    return None


def _raise_missing(what: str, grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Stands for a gradient that `what` lacks, and raises.

    torch.compile traces backward ahead of time, so only an op can wait until backward really runs.
    """
    raise NotImplementedError(
        f"{what} has no backward; detach its inputs or call it under torch.no_grad()"
    )


missing_gradient = define_op(
    "missing_gradient",
    _raise_missing,
    lambda _, grad, shape, dtype: grad.new_empty(shape, dtype=dtype),
)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what = what
        ctx.inputs = [(list(t.shape), t.dtype) for t in inputs]
        if is_compiling():  # which cannot trace mark_dirty
            return output.clone()
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        like = [(list(grad.shape), grad.dtype), *ctx.inputs]
        return None, *(missing_gradient(ctx.what, grad, shape, dtype) for shape, dtype in like)


def refuse_backward(what: str, output: Tensor, *inputs: Any) -> Tensor:
    """Makes backward raise at `output`, which `what` wrote from `inputs` unseen by autograd."""
    if not needs_grad(output, *inputs):
        return output
    refuse_transforms()
    sources: list[Tensor] = []
    for t in inputs:
        if needs_grad(t) and not any(t is seen for seen in (output, *sources)):
            sources.append(t)
    marked = _NoBackward.apply(what, output, *sources)
    return output.copy_(marked) if is_compiling() else marked
