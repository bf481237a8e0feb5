"""Ties a layer, written as a forward and a backward function, to autograd and `torch.compile`.

Eager calls run the functions directly. Compiled code runs them as two opaque custom ops, so it
launches the same kernels and keeps the same tensors.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import recording
from ._autocast import autocast_disabled
from ._gemm import gemm
from ._modes import needs_grad, refuse_batched, traced


class Options(NamedTuple):
    """A layer's arguments that are not tensors, named as the GEMM ops name them."""

    activation: str | None
    gate_interleave: int | None
    backend: str | None


_OPTIONS_SCHEMA = "str? activation, int? gate_interleave, str? backend"


def first_order_only(name: str) -> None:
    """Call at the start of a backward that is not itself differentiable."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            f"hybrid.ops.{name} has no double backward, so create_graph=True cannot pass through it"
        )


def weight_gradient(a: Tensor, b: Tensor, out: Tensor, **options: Any) -> Tensor:
    """`gemm` into `out`. With no tokens it is zero, even under a backend that declines K = 0."""
    return gemm(a, b, out=out, **options) if b.shape[0] else out.zero_()


def is_opaque(*tensors: Any) -> bool:
    """Whether a layer runs as one custom op. `explain` traces too, but wants to see each GEMM."""
    opaque = traced(*tensors) or tensors[0].is_meta  # which the op's fake kernel serves
    return opaque and (torch.compiler.is_compiling() or recording.get() is None)


def differentiable(
    name: str,
    forward: Callable[..., tuple[Tensor, Tensor | None]],
    backward: Callable[..., Sequence[Tensor | None]],
    shapes: Callable[..., tuple[Sequence[int], Sequence[int]]],
) -> Callable[..., Tensor]:
    """Returns ``layer(options, *tensors)``, and registers ``hybrid::name`` and its backward.

    The tensors begin with the input, which is (rows, K), and the weight that multiplies it.

    Args:
        forward: ``(options, keep, *tensors) -> (out, preact)``, with no preact unless `keep`.
        backward: ``(options, needs, grad, preact, *tensors) ->`` a gradient or None for each
            tensor. The input's is contiguous and the others are laid out as by `empty_like`.
            The input is None unless its weight needs a gradient.
        shapes: ``(options, *tensors) ->`` the shapes of out and preact.
    """
    names = list(inspect.signature(forward).parameters)[2:]
    schema = ", ".join([_OPTIONS_SCHEMA, *(f"Tensor? {tensor}" for tensor in names)])
    count = len(Options._fields)

    def save(ctx: Any, options: Options, preact: Tensor | None, x: Tensor, *rest: Any) -> None:
        ctx.options = options
        ctx.set_materialize_grads(False)  # or autograd fills a gradient of preact with zeros
        ctx.save_for_backward(preact, x if rest[0].requires_grad else None, *rest)

    def run_backward(options: Options, needs: Sequence[bool], grad: Tensor, *saved: Any) -> Any:
        with autocast_disabled(grad.device):
            return backward(options, needs, grad, *saved)

    def gradients(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        first_order_only(name)
        refuse_batched(grad)
        needs = ctx.needs_input_grad[-len(names) :]
        if is_opaque(grad):
            preact, *tensors = ctx.saved_tensors
            found = iter(backward_op(needs, grad, preact, *ctx.options, *tensors))
            grads = [next(found) if need else None for need in needs]
        else:
            grads = run_backward(ctx.options, needs, grad, *ctx.saved_tensors)
        return *[None] * (len(ctx.needs_input_grad) - len(names)), *grads

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, options: Options, *tensors: Any) -> Tensor:
            out, preact = forward(options, True, *tensors)
            save(ctx, options, preact, *tensors)
            return out

        backward = staticmethod(gradients)  # type: ignore[assignment]

    # A custom op returns only tensors: a missing preact is empty, and gradients form a dense list.
    @torch.library.custom_op(
        f"hybrid::{name}", mutates_args=(), schema=f"(bool keep, {schema}) -> (Tensor, Tensor)"
    )
    def forward_op(keep: bool, *args: Any) -> tuple[Tensor, Tensor]:
        out, preact = forward(Options(*args[:count]), keep, *args[count:])
        return out, out.new_empty(0) if preact is None else preact

    @forward_op.register_fake
    def _(keep: bool, *args: Any) -> tuple[Tensor, Tensor]:
        out, preact = shapes(Options(*args[:count]), *args[count:])
        return args[count].new_empty(out), args[count].new_empty(preact if keep else (0,))

    @torch.library.custom_op(
        f"hybrid::{name}_backward",
        mutates_args=(),
        schema=f"(bool[] needs, Tensor grad, Tensor? preact, {schema}) -> Tensor[]",
    )
    def backward_op(needs: list[bool], grad: Tensor, preact: Tensor, *args: Any) -> list[Tensor]:
        grads = run_backward(Options(*args[:count]), needs, grad, preact, *args[count:])
        return [gradient for gradient in grads if gradient is not None]

    @backward_op.register_fake
    def _(needs: list[bool], grad: Tensor, preact: Tensor, *args: Any) -> list[Tensor]:
        rest = args[count + 1 :]
        dx = [grad.new_empty(grad.shape[0], rest[0].shape[-1])] if needs[0] else []
        return dx + [torch.empty_like(t) for t, need in zip(rest, needs[1:], strict=True) if need]

    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.mark_non_differentiable(output[1])
        keep, options, tensors = inputs[0], Options(*inputs[1 : 1 + count]), inputs[1 + count :]
        # A graph that was traced on inputs with no gradient may be trained later.
        preact = output[1] if keep else forward_op(True, *inputs[1:])[1]
        save(ctx, options, preact, *tensors)

    forward_op.register_autograd(gradients, setup_context=setup_context)

    def layer(options: Options, *tensors: Tensor | None) -> Tensor:
        keep = needs_grad(*tensors)
        if is_opaque(*tensors):
            return forward_op(keep, *options, *tensors)[0]
        return Layer.apply(options, *tensors) if keep else forward(options, False, *tensors)[0]

    return layer
