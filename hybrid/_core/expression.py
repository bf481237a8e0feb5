"""Symbolic fp32 values, and the text that spells them in the language of `activations.py`.

A value is an `Expression` or a float. A boolean is the value 0 or 1.
"""

import hashlib
import math
import operator
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
}
_MIRRORED = str.maketrans("<>", "><")
_FP32 = torch.finfo(torch.float32)


class Expression:
    """An input, or an operation on values. `key` is the same for expressions of one structure.

    A comparison has four operands: its two sides, then its values if true and if false.
    """

    def __init__(self, op: str, *operands: Any) -> None:
        self.op, self.operands = op, operands
        self.key = hashlib.sha256(repr((op, *map(_key, operands))).encode()).hexdigest()

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else Expression("+", *sorted((self, other), key=_key))

    def __mul__(self, other: Any) -> Any:
        return self if other == 1 else Expression("*", *sorted((self, other), key=_key))

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self if other == 0 else Expression("-", self, other)

    def __rsub__(self, other: Any) -> Any:
        return Expression("-", other, self)

    def __neg__(self) -> Any:
        return self * -1.0


def _literal(number: float) -> str:
    """The shortest spelling of the nearest fp32."""
    number = torch.tensor(float(number), dtype=torch.float32).item()
    if math.isnan(number):
        return "1e999*0.0"
    if abs(number) == _FP32.max:  # its short spelling lies above it, and so is not taken for fp32
        return repr(number)
    return str(np.float32(number)).replace("inf", "1e999") if number else "0.0"


def _key(value: Any) -> str:
    return value.key if isinstance(value, Expression) else _literal(value)


def call(name: str, *operands: Any) -> Any:
    """One of the maths functions, which torch has under the same name."""
    if any(isinstance(operand, Expression) for operand in operands):
        return Expression(name, *operands)
    return getattr(torch, name)(*torch.tensor(operands, dtype=torch.float64)).item()


def compare(op: str, left: Any, right: Any) -> Any:
    if isinstance(left, Expression):
        return Expression(op, left, right, 1.0, 0.0)
    if isinstance(right, Expression):
        return Expression(op.translate(_MIRRORED), right, left, 1.0, 0.0)
    return float(_COMPARISONS[op](left, right))


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true` where the condition is not zero. Logic turns into nested comparisons."""
    if not isinstance(condition, Expression):
        return if_true if condition else if_false
    if _key(if_true) == _key(if_false):
        return if_true
    if condition.op not in _COMPARISONS:
        return Expression("==", condition, 0.0, if_false, if_true)
    left, right, *branches = condition.operands
    return Expression(condition.op, left, right, *(where(b, if_true, if_false) for b in branches))


def is_linear(results: Sequence[Any], variable: Expression) -> bool:
    """Whether the form of each result shows it to be `variable` times what is free of it."""

    @cache
    def free(value: Any) -> bool:
        if not isinstance(value, Expression):
            return True
        return value is not variable and all(map(free, value.operands))

    @cache
    def linear(value: Any) -> bool:
        if not isinstance(value, Expression):
            return value == 0 or math.isnan(value)
        if value.op in _COMPARISONS:
            left, right, *branches = value.operands
            skips_zero = value.op == "==" and left is variable and right == 0  # as xlogy does
            return (skips_zero or (free(left) and free(right))) and all(map(linear, branches))
        if value.op in ("*", "divide"):
            x, y = value.operands
            return (linear(x) and free(y)) or (value.op == "*" and free(x) and linear(y))
        return value is variable or (value.op in ("+", "-") and all(map(linear, value.operands)))

    return all(map(linear, results))


def spell(inputs: Sequence[str], results: Sequence[Any]) -> str:
    """``"x: t0 = sigmoid(x); t1 = x * t0; return t1, ..."``, with each expression computed once."""
    names: dict[str, str] = {}
    statements = []

    def name(value: Any) -> str:
        if not isinstance(value, Expression):
            if 0 < abs(value) < _FP32.tiny:
                raise ValueError(
                    f"the activation needs the constant {value:.3g}, which the kernels would flush "
                    f"to zero; expected a magnitude of at least {_FP32.tiny:.3g}"
                )
            return _literal(value)
        if not value.operands:
            return value.op
        if value.key not in names:
            operands = [name(operand) for operand in value.operands]
            if value.op in _COMPARISONS:
                text = "where({} {op} {}, {}, {})".format(*operands, op=value.op)
            elif value.op in ("+", "-", "*"):
                text = f" {value.op} ".join(operands)
            else:
                text = f"{value.op}({', '.join(operands)})"
            names[value.key] = f"t{len(names)}"
            statements.append(f"{names[value.key]} = {text}")
        return names[value.key]

    returned = ", ".join(map(name, results))
    return f"{', '.join(inputs)}: {'; '.join([*statements, f'return {returned}'])}"


absolute, erf, exp, floor, log, sigmoid, sqrt = (
    partial(call, name) for name in ("absolute", "erf", "exp", "floor", "log", "sigmoid", "sqrt")
)
