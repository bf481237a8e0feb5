"""The maths names that activations are written against, on Float32 scalars."""

from typing import Any

from cutlass import Float32, cute

from ..dsl import ptx
from ..dsl.control_flow import where

_LOG2_E = 1.4426950408889634


def _exp2(x: Any) -> Any:
    return ptx.asm("ex2.approx.ftz.f32 $0, $1;", Float32(x), results=[Float32], pure=True)[0]


def _exp(x: Any) -> Any:
    return _exp2(x * _LOG2_E)


def _sigmoid(x: Any) -> Any:
    # tanh.approx would be one instruction, but it loses all relative accuracy in the left tail.
    return cute.arch.rcp_approx(1.0 + _exp2(x * -_LOG2_E))


def _cosigmoid(x: Any) -> Any:
    # This reuses the sigmoid. What it cancels is far below the rounding of 16-bit operands.
    return 1.0 - _sigmoid(x)


def _where(condition: Any, if_true: Any, if_false: Any) -> Any:
    return where(condition, if_true, if_false, Float32)


MATHS = {
    "exp": _exp,
    "sigmoid": _sigmoid,
    "cosigmoid": _cosigmoid,
    "erf": cute.math.erf,
    "where": _where,
}
