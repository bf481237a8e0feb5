"""What PyTorch's modes ask of an op: tracing, autograd and the current device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._subclasses import PLAIN_TYPES

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


def refuse_transforms() -> None:
    """Raises under the transforms that no op supports."""
    if _are_functorch_transforms_active():
        raise NotImplementedError(
            "hybrid's ops cannot run under a torch.func transform (vmap, grad, vjp, jacrev, jvp, "
            "functionalize); pass a batch dimension, or use torch.autograd.grad or torch.compile"
        )
    if not is_compiling() and _is_tracing():  # it would record the allocations and not the kernels
        raise NotImplementedError("torch.jit.trace cannot record hybrid's ops; use torch.export")


def refuse_batched(grad: Tensor) -> None:
    """Call at the start of a backward. Autograd batches gradients without `torch.func`."""
    if not is_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad):
        raise NotImplementedError(
            "hybrid's ops take one gradient at a time; expected is_grads_batched=False, or "
            "vectorize=False in torch.autograd.functional"
        )


def traced(*tensors: Any) -> bool:
    """Whether the call must go through its torch.library op, which is slower but can be seen.

    That is so under torch.compile, in a dispatch mode (`explain` is one) and for tensor subclasses.
    Such an op would drop a forward-mode tangent, so an eager call with one is refused here.
    """
    compiling = is_compiling()
    if _are_functorch_transforms_active() or (not compiling and _is_tracing()):  # saves a call
        refuse_transforms()
    if compiling:
        return True
    if not _len_torch_dispatch_stack():
        for t in tensors:  # any() would take twice as long
            if t is not None and type(t) not in PLAIN_TYPES and isinstance(t, Tensor):
                break
        else:
            return False
    if forward_ad._current_level >= 0 and _has_tangent(tensors):
        raise NotImplementedError("hybrid's ops have no jvp, so forward-mode AD cannot pass them")
    return True


def needs_grad(*tensors: Any) -> bool:
    """Whether autograd must see the call: to record it, or to refuse a forward-mode tangent."""
    if torch.is_grad_enabled():
        for t in tensors:
            if t is not None and isinstance(t, Tensor) and t.requires_grad:
                return True
    return forward_ad._current_level >= 0 and _has_tangent(tensors)


def _has_tangent(tensors: tuple[Any, ...]) -> bool:
    if not is_compiling() and torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False  # inside a layer's torch.library op, where unpack_dual would fail
    return any(
        isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def plain_eager(a: Any, b: Any) -> bool:
    """Outside torch.compile: whether no other mode in this file concerns these two tensors."""
    return (
        type(a) in PLAIN_TYPES
        and type(b) in PLAIN_TYPES
        and not ((a.requires_grad or b.requires_grad) and torch.is_grad_enabled())
        and not (_len_torch_dispatch_stack() or _is_any_autocast_enabled())
        and not (_are_functorch_transforms_active() or _is_tracing())
        and forward_ad._current_level < 0
    )


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` the current one, which is where kernels launch."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    return nullcontext()


@torch.library.custom_op("hybrid::missing_gradient", mutates_args=())
def missing_gradient(what: str, grad: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """Stands for a gradient that `what` lacks, and raises.

    torch.compile traces backward ahead of time, so only an op can wait until backward really runs.
    """
    raise NotImplementedError(
        f"{what} has no backward; detach its inputs or call it under torch.no_grad()"
    )


missing_gradient.register_fake(lambda what, grad, shape, dtype: grad.new_empty(shape, dtype=dtype))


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
