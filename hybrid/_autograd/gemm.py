"""The ways from a GEMM call to its launches: directly, through autograd, or as an operator."""

from typing import Any

import torch
from torch import Tensor

from hybrid._core.call import GemmOptions, argument_name
from hybrid._core.operands import INPUTS, OUTPUTS, Operands, tensors_of
from hybrid._plan.call import execute

from . import gemm_backward
from .gemm_library import SCALAR_COUNT, run_registered, to_call
from .modes import needs_grad, refuse_backward, traced, unwritable_reason


def run_gemm(options: GemmOptions, operands: Operands, *histories: Tensor | None) -> Operands:
    """The operands with the results, by the cheapest way that PyTorch's current modes allow.

    Args:
        histories: tensors through which autograd reaches what quantized operands were made from.
    """
    run = run_registered if traced(*operands) else execute
    if not needs_grad(*operands, *histories):
        return run(options, operands)
    if options.b_format or options.quantize_to:
        what = "a QuantizedTensor" if options.b_format else "quantize_to"
    elif tensors_of(operands, OUTPUTS):
        what = "an output argument"
    elif run is execute:
        out, postact, drow_scale = _Gemm.apply(options, *operands)
        return operands._replace(out=out, postact=postact, drow_scale=drow_scale)
    else:
        return run(options, operands)

    _check_writable(options, operands)
    with torch.no_grad():
        done = run(options, operands)
    what = f"ops.{options.op} with {what}"
    return done._replace(
        **{
            name: refuse_backward(what, result, *operands, *histories)
            for name, result in tensors_of(done, ("out", "postact", "drow_scale")).items()
            if result.is_floating_point()
        }
    )


def _check_writable(options: GemmOptions, operands: Operands) -> None:
    for name, tensor in tensors_of(operands, ("out", "postact", "amax")).items():
        if (name != "amax" or needs_grad(tensor)) and (reason := unwritable_reason(tensor)):
            raise ValueError(
                f"{argument_name(options, name)} is {reason}; "
                "expected it to be written only under torch.no_grad()"
            )


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: GemmOptions, *values: Any) -> tuple[Tensor | None, ...]:
        operands = Operands._make(values)
        done = execute(options, operands)
        gemm_backward.save(ctx, options, operands)
        return done.out, done.postact, done.drow_scale

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *map(gemm_backward.gradients(ctx, run_gemm, grads).get, Operands._fields)


def _operator_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return *[None] * SCALAR_COUNT, *map(gemm_backward.gradients(ctx, run_gemm, grads).get, INPUTS)


torch.library.register_autograd(
    "hybrid::gemm",
    _operator_backward,
    setup_context=lambda ctx, inputs, output: gemm_backward.save(ctx, *to_call(inputs)),
)
