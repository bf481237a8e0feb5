"""An activation or its gradient on its own, and the maths that activations are bound to."""

import triton
import triton.language as tl

from .approximate import exp2, reciprocal
from .gates import Units, load_gate_up, store_gate_up
from .layout import Layout, Rows, load_tile, store_tile

_LOG2_E = tl.constexpr(1.4426950408889634)


# Builtins are wrapped because the interpreter replaces them only as attributes of `tl`.
@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp2(x * -_LOG2_E))


@triton.jit
def _cosigmoid(x: tl.tensor) -> tl.tensor:
    return _sigmoid(-x)


@triton.jit
def _erf(x: tl.tensor) -> tl.tensor:
    return tl.erf(x)


@triton.jit
def _absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y


@triton.jit
def _floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@triton.jit
def _log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def _sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def _where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


# Triton evaluates annotations, so `Any` must be a name that it knows. Its interpreter needs `tl`.
MATHS = {
    "sigmoid": _sigmoid,
    "cosigmoid": _cosigmoid,
    "exp": _exp,
    "erf": _erf,
    "absolute": _absolute,
    "divide": _divide,
    "floor": _floor,
    "log": _log,
    "sqrt": _sqrt,
    "where": _where,
    "Any": tl.tensor,
    "tl": tl,
}


@triton.jit
def activation_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    x_layout: Layout,
    grad_layout: Layout,
    out_layout: Layout,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Writes the activation of `x`, `width` wide; or, given `grad`, the gradient of `x`."""
    across = tl.cdiv(width, UNITS)
    row = (tl.program_id(0) // across).to(x_layout.rows.dtype) * ROWS + tl.arange(0, ROWS)
    rows = Rows(0, row, row < x_layout.rows)
    first = (tl.program_id(0) % across).to(x_layout.cols.dtype) * UNITS
    units = Units(first, first + tl.arange(0, UNITS), width)
    live = units.index < width

    if GATED:
        gate, up = load_gate_up(x, x_layout, rows, units, INTERLEAVE)
        y, dgate, dup = ACTIVATION(gate, up)
    else:
        y, slope = ACTIVATION(load_tile(x, x_layout, rows, units.index, live))

    if grad is None:
        store_tile(out, out_layout, rows, units.index, live, y)
    else:
        g = load_tile(grad, grad_layout, rows, units.index, live)
        if GATED:
            store_gate_up(out, out_layout, rows, units, g * dgate, g * dup, INTERLEAVE)
        else:
            store_tile(out, out_layout, rows, units.index, live, g * slope)
