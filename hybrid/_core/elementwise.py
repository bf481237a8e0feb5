"""PyTorch's elementwise operators on symbolic values. Others are decomposed into these."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .activations import ACTIVATIONS
from .expression import (
    Expression,
    absolute,
    call,
    compare,
    erf,
    exp,
    floor,
    log,
    sigmoid,
    sqrt,
    where,
)

# Taylor series, for arguments so small that the closed form would cancel.
_TANH_SERIES = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)
_EXPM1_SERIES = tuple(1 / math.factorial(n) for n in range(1, 9))
_cosigmoid = partial(Expression, "cosigmoid")


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    first, *rest = coefficients
    return first + x * _polynomial(x, rest) if rest else first


def _divide(x: Any, y: Any) -> Any:
    return call("divide", x, y) if isinstance(y, Expression) else x * call("divide", 1.0, y)


class _Tanh(Expression):
    """``1 + tanh(x)``, as in GELUs, becomes ``2 * sigmoid(2x)``: cheaper, and it cannot cancel."""

    def __init__(self, x: Expression) -> None:
        size, self._twice = absolute(x), 2.0 * x
        large = 1.0 - 2.0 * sigmoid(-2.0 * size)
        large = where(compare("<", x, 0.0), -large, large)
        super().__init__("<", size, 0.4, x * _polynomial(x * x, _TANH_SERIES), large)

    def __add__(self, other: Any) -> Any:
        return 2.0 * sigmoid(self._twice) if other == 1 else super().__add__(other)

    __radd__ = __add__

    def slope(self) -> Any:
        return 4.0 * sigmoid(self._twice) * _cosigmoid(self._twice)


def _expm1(x: Any) -> Any:
    return where(compare("<", absolute(x), 0.5), x * _polynomial(x, _EXPM1_SERIES), exp(x) - 1.0)


def _log1p(x: Any) -> Any:
    """The quotient makes up for the rounding of ``1 + x``."""
    rounded = 1.0 + x
    correction = where(compare("<", x, 1.0), _divide(x, rounded - 1.0), 1.0)
    return where(compare("==", rounded, 1.0), x, log(rounded) * correction)


def _is_integer(x: Any) -> Any:
    return compare("==", floor(x), x)


def _pow(x: Any, y: Any) -> Any:
    if isinstance(y, Expression) or 2 * y % 1:
        magnitude = where(compare("==", y, 0.0), 1.0, exp(y * log(absolute(x))))
        sign = where(_is_integer(y), where(_is_integer(0.5 * y), 1.0, -1.0), math.nan)
        return where(compare("<", x, 0.0), sign, 1.0) * magnitude
    if y < 0:
        return _divide(1.0, _pow(x, -y))
    if y % 1:
        return sqrt(x) * _pow(x, y - 0.5)
    return _pow(x * x, y // 2) * (x if y % 2 else 1.0) if y else 1.0


def _extreme(beyond: str, x: Any, bound: Any) -> Any:
    """`x`, or `bound` if that lies beyond it. A NaN in either is kept."""
    chosen = where(compare(beyond, bound, x), bound, x)
    return where(compare("==", bound, bound), chosen, bound)


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _extreme(">", x, min)
    return x if max is None else _extreme("<", x, max)


def truth(x: Any) -> Any:
    return where(x, 1.0, 0.0)


def _not(x: Any) -> Any:
    return where(x, 0.0, 1.0)


def _named(name: str, x: Any) -> Any:
    """The value and the derivative, by a named activation's definition."""
    maths = {"sigmoid": sigmoid, "cosigmoid": _cosigmoid, "erf": erf, "exp": exp}
    return ACTIVATIONS[name].bound(maths)(x)


def _gelu(x: Any, approximate: str = "none") -> Any:
    return _named("gelu" if approximate == "none" else "gelu_tanh", x)


# Each takes an operator's own arguments.
RULES: dict[str, Callable[..., Any]] = {
    "abs": absolute,
    "add": lambda x, y, alpha=1: x + y * alpha,
    "ceil": lambda x: -floor(-x),
    "clamp": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "clamp_min": _clamp,
    "div": _divide,
    "eq": partial(compare, "=="),
    "erf": erf,
    "erfc": lambda x: 1.0 - erf(x),
    "exp": exp,
    "exp2": partial(_pow, 2.0),
    "expm1": _expm1,
    "fill": lambda x, value: value,
    "floor": floor,
    "ge": partial(compare, ">="),
    "gelu": lambda x, **options: _gelu(x, **options)[0],
    "gelu_backward": lambda grad, x, **options: grad * _gelu(x, **options)[1],
    "gt": partial(compare, ">"),
    "isnan": lambda x: _not(compare("==", x, x)),
    "le": partial(compare, "<="),
    "log": log,
    "log10": lambda x: log(x) * math.log10(math.e),
    "log1p": _log1p,
    "log2": lambda x: log(x) * math.log2(math.e),
    "logical_and": lambda x, y: where(x, truth(y), 0.0),
    "logical_not": _not,
    "logical_or": lambda x, y: where(x, 1.0, truth(y)),
    "logical_xor": lambda x, y: where(x, _not(y), truth(y)),
    "lt": partial(compare, "<"),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "maximum": partial(_extreme, ">"),
    "minimum": partial(_extreme, "<"),
    "mul": operator.mul,
    "ne": lambda x, y: _not(compare("==", x, y)),
    "neg": operator.neg,
    "pow": _pow,
    "reciprocal": partial(_divide, 1.0),
    "relu": lambda x: _clamp(x, 0.0),
    "rsqrt": lambda x: _pow(x, -0.5),
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "sigmoid": sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (y - y * y),
    "sign": lambda x: compare(">", x, 0.0) - compare("<", x, 0.0),
    "silu": lambda x: _named("silu", x)[0],
    "silu_backward": lambda grad, x: grad * _named("silu", x)[1],
    "softshrink_backward": lambda grad, x, edge: where(compare(">", absolute(x), edge), grad, 0.0),
    "sqrt": sqrt,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "tanh": _Tanh,
    "tanh_backward": lambda grad, y: grad * y.slope(),
    "where": where,
}
RULES["sgn"], RULES["hardshrink_backward"] = RULES["sign"], RULES["softshrink_backward"]
