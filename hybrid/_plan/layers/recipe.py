"""A layer's passes under a recipe.

Forward quantizes the weights, and is then the pass for quantized ones. It keeps what a 16-bit layer
keeps. Backward takes this module's GEMMs in place of those of the same names in projection.py.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.formats import TOKEN_BLOCK, Format
from hybrid._core.memory import empty_like, empty_matrix
from hybrid._core.recipes import RECIPES, Recipe

from . import projection
from .layer import (
    WEIGHTS,
    Forward,
    LayerInputs,
    LayerOptions,
    Parts,
    PlanForward,
    Planner,
    as_inputs,
)
from .projection import DENSE, WEIGHT, Groups, empty_parts, operands
from .weight_cache import cached


class Copies(NamedTuple):
    """A matrix with a row for each token, in the forms that backward's GEMMs take.

    Attributes:
        values: itself, for a 16-bit weight gradient.
        by_rows: quantized, for a product with a weight.
        transposed: quantized along the tokens, for a weight gradient.
        blocks: how that pads the groups, as `token_blocks` returns it.
    """

    values: Any
    by_rows: Any
    transposed: Any
    blocks: tuple[Any, Any]

    def chunk(self, count: int, dim: int) -> list["Copies"]:
        """As a tensor's. Only the quantized forms are there, and whole blocks go to each part."""
        by_rows = [part.chunk(count, dim) for part in self.by_rows[:2]]
        transposed = [part.chunk(count, 1 - dim) for part in self.transposed[:2]]
        return [
            Copies(None, (*parts[:2], None), (*parts[2:], None), self.blocks)
            for parts in zip(*by_rows, *transposed, strict=True)
        ]


def _recipe(planner: Planner) -> Recipe:
    return RECIPES[str(planner.options.recipe)]


def _plan_quantize(planner: Planner, format: Format) -> Callable[[Tensor], Parts]:
    light = planner.light

    def quantize(x: Tensor) -> Parts:
        parts = empty_parts(x, x.shape, format)
        light.quantize(x, format, True, *parts)
        return parts

    return quantize


def _plan_quantize_weight(planner: Planner) -> Callable[[Tensor], Parts]:
    format = _recipe(planner).weights
    return partial(cached, format.name, _plan_quantize(planner, format))


def with_recipe(plan: PlanForward) -> PlanForward:
    """Under a recipe, the pass quantizes its weights first."""

    @wraps(plan)
    def plan_forward(planner: Planner, example: LayerInputs, keep: bool) -> Forward:
        if planner.options.recipe is None:
            return plan(planner, example, keep)
        activations, weights, _ = _recipe(planner)
        planner.options = planner.options._replace(
            activation_format=activations.name, w1_format=weights.name, w2_format=weights.name
        )
        run, quantize = plan(planner, example, keep), _plan_quantize_weight(planner)
        names = [name for name in WEIGHTS if getattr(example, name) is not None]
        index = LayerInputs._fields.index  # `_replace` would take more host time
        positions = [(index(name), index(f"{name}_scales")) for name in names]

        def forward(options: LayerOptions, t: LayerInputs) -> Any:
            inputs = list(t)
            for weight, scales in positions:
                inputs[weight], inputs[scales], _ = quantize(t[weight])
            return run(options, as_inputs(tuple(inputs)))

        return forward

    return plan_forward


def _block_count(planner: Planner, groups: Groups) -> int:
    """The most that any token count of the plan can need. Each group pads less than one block."""
    partial_blocks = 1 if groups is DENSE else min(groups.extents.shape[0] - 1, planner.rows)
    return (planner.rows + partial_blocks * (TOKEN_BLOCK - 1)) // TOKEN_BLOCK


def _token_blocks(planner: Planner, groups: Groups) -> tuple[Any, Any]:
    if groups is DENSE:
        return None, None
    return planner.light.token_blocks(groups.extents, planner.rows, _block_count(planner, groups))


def _transposed(
    planner: Planner, x: Tensor, groups: Groups, index: Any, spans: Any, by_rows: Any = None
) -> Parts:
    format = _recipe(planner).activations
    out = empty_parts(x, (x.shape[1], _block_count(planner, groups) * TOKEN_BLOCK), format)
    planner.light.quantize_transposed(x, format, index, spans, by_rows, out)
    return out


def plan_gradient_operand(
    planner: Planner, through_weight: bool, of_weight: bool
) -> Callable[[Any, Groups], Copies]:
    format, _, quantizes_wgrad = _recipe(planner)
    quantize, transposes = _plan_quantize(planner, format), of_weight and quantizes_wgrad

    def run(grad: Any, groups: Groups) -> Copies:
        if isinstance(grad, Copies):
            return grad
        at_once = transposes and through_weight and groups.a_idx is None  # else the GEMM gathers
        by_rows = empty_parts(grad, grad.shape, format) if at_once else None
        blocks, transposed = (None, None), None
        if transposes:
            blocks = _token_blocks(planner, groups)
            transposed = _transposed(planner, grad, groups, groups.a_idx, blocks[1], by_rows)
        if through_weight and not at_once:
            by_rows = quantize(grad)
        return Copies(None if quantizes_wgrad else grad, by_rows, transposed, blocks)

    return run


def _plan_through_weight(planner: Planner, op: str, dtype: torch.dtype) -> Callable[..., None]:
    """``(grad, weight, groups, out, *epilogue)``, with the weight quantized along its rows."""
    (a, b, _), quantize = _recipe(planner), _plan_quantize_weight(planner)
    gemm = planner.gemm(op, "m", WEIGHT, out_dtype=dtype, a_format=a.name, b_format=b.name)

    def run(grad: Copies, weight: Parts, groups: Groups, *rest: Any, **more: Any) -> None:
        gemm(operands(grad.by_rows, quantize(weight[0].mT), None, groups, *rest, **more))

    return run


def plan_input_gradient(planner: Planner, w1: Tensor) -> Callable[..., Tensor]:
    multiply, width = _plan_through_weight(planner, "gemm", planner.dtype), w1.shape[-1]

    def run(grad: Copies, weight: Parts, groups: Groups, c: Tensor | None) -> Tensor:
        like = grad.by_rows[0]
        out = empty_matrix(like, like.shape[0], width, planner.dtype) if c is None else c
        multiply(grad, weight, groups, out, c=c)
        return out

    return run


def plan_input_operand(planner: Planner, example: Tensor) -> Callable[..., Any]:
    plain = projection.plan_input_operand(planner, example)
    if not _recipe(planner).quantizes_wgrad:
        return plain

    def run(x: Tensor, grad: Copies, groups: Groups) -> Copies:
        x = plain(x, grad, groups)
        transposed = _transposed(planner, x, groups, groups.a_idx, grad.blocks[1])
        return Copies(None, None, transposed, grad.blocks)

    return run


def plan_weight_gradient(planner: Planner, gathers_x: bool = False) -> Callable[..., Any]:
    format, _, quantizes_wgrad = _recipe(planner)
    if not quantizes_wgrad:
        plain = projection.plan_weight_gradient(planner, gathers_x)
        return lambda grad, *rest: plain(grad.values, *rest)
    gemm = planner.gemm(
        "gemm", "k", WEIGHT, padded=True, a_format=format.name, b_format=format.name
    )

    def run(
        grad: Copies, x: Any, weight: Tensor, main: Any, groups: Groups, alpha: Any = 1.0
    ) -> Tensor | None:
        offsets, spans = grad.blocks
        b = x.transposed if isinstance(x, Copies) else _transposed(planner, x, groups, None, spans)
        out = empty_like(weight) if main is None else main
        gemm(operands(grad.transposed, b, None, Groups(offsets), out, c=main, alpha=alpha))
        return out if main is None else None

    return run


def plan_activation_gradient(
    planner: Planner, w2: Tensor, needs: LayerInputs
) -> Callable[..., tuple[Any, Any, Any]]:
    options, width, dtype = planner.options, w2.shape[-1], planner.dtype
    in_halves = options.gate_interleave is None and width % TOKEN_BLOCK == 0
    only_weights = needs.w1 and needs.w2 and not (needs.b1 or needs.b1_up)
    quantizes_all = _recipe(planner).quantizes_wgrad and only_weights
    if in_halves and quantizes_all and planner.light_backend == "triton":
        return _plan_quantized_activation_gradient(planner, width)
    multiply = _plan_through_weight(planner, "gemm_dact", dtype)

    def run(
        grad: Copies, weight: Parts, preact: Tensor, groups: Groups, scale: Any, alpha: Any
    ) -> tuple[Any, Any, Any]:
        dpreact, hidden, dscale = projection.empty_activation_gradient(preact, width, scale)
        multiply(grad, weight, groups, dpreact, (hidden, None, None), preact, scale, dscale, alpha)
        return dpreact, hidden, dscale

    return run


def _plan_quantized_activation_gradient(
    planner: Planner, width: int
) -> Callable[..., tuple[Any, Any, Any]]:
    """A plain product, and one pass that applies the derivative and writes all three copies.

    An FP8 GEMM cannot hide its epilogue, so this is faster than `gemm_dact` and two quantizers.
    """
    from hybrid._backends.triton.transposing import quantize_dactivation

    format, activation = _recipe(planner).activations, ACTIVATIONS[planner.options.activation]
    multiply = _plan_through_weight(planner, "gemm", torch.bfloat16)
    finish = planner.launch("quantize_dactivation", quantize_dactivation)

    def run(
        grad: Copies, weight: Parts, preact: Tensor, groups: Groups, scale: Any, alpha: Any
    ) -> tuple[Any, Any, Any]:
        (rows, n), blocks = preact.shape, grad.blocks
        product = empty_matrix(preact, rows, width, torch.bfloat16)
        multiply(grad, weight, groups, product, alpha=alpha)
        by_rows = empty_parts(preact, preact.shape, format)
        padded = _block_count(planner, groups) * TOKEN_BLOCK
        transposed, hidden = (empty_parts(preact, (cols, padded), format) for cols in (n, width))
        sums = (
            None
            if scale is None
            else preact.new_zeros(width // TOKEN_BLOCK, rows, dtype=torch.float32)
        )
        finish(
            product,
            preact,
            scale,
            activation,
            format,
            blocks[1],
            (by_rows, transposed, hidden),
            sums,
        )
        dscale = None if sums is None else sums.sum(0)
        return Copies(None, by_rows, transposed, blocks), Copies(None, None, hidden, blocks), dscale

    return run
