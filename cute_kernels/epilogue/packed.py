"""Blackwell's packed fp32 arithmetic: one instruction serves two neighbouring values."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from ..dsl import ptx


@dataclass(frozen=True, eq=False)
class Pair:
    """Two values that the epilogue's maths treat as one. Any other operand serves both."""

    low: Any
    high: Any


def halves(x: Any) -> tuple[Any, Any]:
    return (x.low, x.high) if isinstance(x, Pair) else (x, x)


def on_each(function: Callable[..., Any]) -> Callable[..., Any]:
    """Extends a function of scalars to `Pair`s."""

    def extended(*inputs: Any) -> Any:
        if not any(isinstance(x, Pair) for x in inputs):
            return function(*inputs)
        return Pair(*map(function, *map(halves, inputs)))

    return extended


def _packed(name: str) -> Callable[[Any, Any], Pair]:
    """With no rounding mode named, ptxas contracts a product and a sum."""
    text = (
        "{ .reg .b64 x, y; mov.b64 x, {$2, $3}; mov.b64 y, {$4, $5}; "
        f"{name}.f32x2 x, x, y; mov.b64 {{$0, $1}}, x; }}"
    )

    def apply(x: Any, y: Any) -> Pair:
        inputs = map(Float32, (*halves(x), *halves(y)))
        return Pair(*ptx.asm(text, *inputs, results=[Float32] * 2, pure=True))

    return apply


for _name in ("add", "sub", "mul"):
    setattr(Pair, f"__{_name}__", _packed(_name))
    setattr(Pair, f"__r{_name}__", lambda x, y, name=_name: _packed(name)(y, x))
for _name in ("neg", "lt", "le", "gt", "ge", "eq"):
    setattr(Pair, f"__{_name}__", on_each(getattr(operator, _name)))


class Paired(dict[Any, Any]):
    """Values by cell or by column, in which an even column stands for itself and the next."""

    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values

    def __missing__(self, key: Any) -> Pair:
        following = (key[0], key[1] + 1) if isinstance(key, tuple) else key + 1
        return Pair(self._values[key], self._values[following])


def unpaired(values: dict[tuple[int, int], Any]) -> dict[tuple[int, int], Any]:
    return {(r, c + i): x for (r, c), pair in values.items() for i, x in enumerate(halves(pair))}
