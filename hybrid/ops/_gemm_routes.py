"""The ways from a `Call` to `execute`: directly, through autograd, or through torch.library."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..quantized import QuantizedTensor
from . import _gemm_backward
from ._autocast import autocast
from ._call import (
    READ,
    Call,
    Results,
    argument_name,
    outputs_of,
    tensors_of,
)
from ._execute import execute
from ._gemm_library import run_registered
from ._gemm_quantized import unwrap, wrap_results
from ._modes import needs_grad, refuse_backward, traced


def run(call: Call) -> Any:
    """The `Results` of `call`, by the cheapest route that PyTorch's current modes allow."""
    a, b = autocast(call.a, call.b)
    if a is not call.a or b is not call.b:
        call = call._replace(a=a, b=b)
    if (
        call.quantize_to is not None
        or isinstance(b, QuantizedTensor)
        or isinstance(a, QuantizedTensor)
    ):
        return run_quantized(*unwrap(call))
    tensors = tensors_of(call)
    runner = run_registered if traced(*tensors) else execute
    if not needs_grad(*tensors):
        return runner(call)
    if any(tensor is not None for tensor in outputs_of(call)):
        what = f"ops.{call.op} with an output argument"
        results = _run_unseen(runner, call)
        return tuple(t if t is None else refuse_backward(what, t, *tensors) for t in results)
    return _Differentiable.apply(*call) if runner is execute else runner(call)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        call = Call(*arguments)
        results = execute(call)
        _gemm_backward.save(ctx, call)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gemm_backward.gradients(ctx, *grads), *[None] * (len(Call._fields) - READ.stop)


def run_quantized(call: Call, histories: tuple[Tensor | None, ...]) -> Any:
    """For a call with raw operands, which autograd knows to be made from `histories`."""
    tensors = tensors_of(call)
    runner = run_registered if traced(*tensors) else execute
    if needs_grad(*tensors, *histories):
        return wrap_results(call, _run_unseen(runner, call), (*tensors, *histories))
    return wrap_results(call, runner(call), ())


def _run_unseen(runner: Any, call: Call) -> Any:
    """Runs a call that has no backward while autograd is watching."""
    for field in ("out", "postact_out", "amax"):
        tensor = getattr(call, field)
        recorded = tensor is not None and (field != "amax" or needs_grad(tensor))
        if recorded and (flaw := _unwritable(tensor)):
            raise ValueError(
                f"{argument_name(call.op, field)} is {flaw}; "
                "expected it to be written only under torch.no_grad()"
            )
    with torch.no_grad():
        return runner(call)


def _unwritable(tensor: Tensor) -> str | None:
    """Why autograd could not record a write to `tensor`. It would say so only afterwards."""
    if needs_grad(tensor) and (tensor if tensor._base is None else tensor._base).is_leaf:
        return "a leaf that requires grad, or a view of one"
    if is_compiling() or tensor._base is None:
        return None
    if torch._C._autograd._get_creation_meta(tensor) != torch._C._autograd.CreationMeta.DEFAULT:
        return "a view from chunk, split or unbind, or one that was made under no_grad"
    return None
