"""The maths names that activations are written against, on Float32 scalars or `Pair`s."""

from functools import partial
from typing import Any

from cutlass import Float32, cute

from ..dsl import ptx
from ..dsl.control_flow import where
from .packed import on_each

_LOG2_E = 1.4426950408889634


@on_each
def _instruction(name: str, *inputs: Any) -> Any:
    text = f"{name} {', '.join(f'${i}' for i in range(1 + len(inputs)))};"
    return ptx.asm(text, *map(Float32, inputs), results=[Float32], pure=True)[0]


_exp2 = partial(_instruction, "ex2.approx.ftz.f32")


def _exp(x: Any) -> Any:
    return _exp2(x * _LOG2_E)


def _sigmoid(x: Any) -> Any:
    # tanh.approx would be one instruction, but it loses all relative accuracy in the left tail.
    return on_each(cute.arch.rcp_approx)(1.0 + _exp2(x * -_LOG2_E))


def _cosigmoid(x: Any) -> Any:
    # This reuses the sigmoid. What it cancels is far below the rounding of 16-bit operands.
    return 1.0 - _sigmoid(x)


@on_each
def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return where(condition, if_true, if_false, Float32)


MATHS: dict[str, Any] = {
    "exp": _exp,
    "sigmoid": _sigmoid,
    "cosigmoid": _cosigmoid,
    "erf": on_each(cute.math.erf),
    "absolute": partial(_instruction, "abs.f32"),
    "divide": partial(_instruction, "div.full.f32"),
    "floor": partial(_instruction, "cvt.rmi.f32.f32"),
    "log": on_each(cute.math.log),  # lg2.approx has no relative accuracy near 1
    "sqrt": partial(_instruction, "sqrt.approx.ftz.f32"),
    "where": _where,
}
