"""Every activation, written once for torch, Triton and CuTe.

An elementwise function returns ``(y, dy/dx)`` and a gated one ``(y, dy/dgate, dy/dup)``. Forward
kernels drop the derivatives and their compilers remove the dead code.

The bodies may use arithmetic, comparisons, float literals, each other, and five maths names:
``sigmoid``, ``cosigmoid``, ``exp``, ``erf`` and ``where``. Those are torch's here; `bind` swaps in
a kernel language's. Clamps are spelled with ``where`` so that NaN passes through them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import erf, exp, sigmoid, where


def cosigmoid(x: Any) -> Any:
    """``1 - sigmoid(x)``, without the cancellation."""
    return sigmoid(-x)


def _identity(x: Any) -> Any:
    return x, 1.0


def _relu(x: Any) -> Any:
    return where(x < 0.0, 0.0, x), where(x > 0.0, 1.0, 0.0)


def _relu_sq(x: Any) -> Any:
    positive = where(x < 0.0, 0.0, x)
    return positive * positive, positive + positive


def _gelu(x: Any) -> Any:
    cdf = 0.5 + 0.5 * erf(x * 0.7071067811865476)
    return x * cdf, cdf + x * 0.3989422804014327 * exp(-0.5 * x * x)


def _gelu_tanh(x: Any) -> Any:
    # (1 + tanh(z)) / 2 is sigmoid(2z), which keeps its relative accuracy in the left tail.
    square = x * x
    u = x * (1.5957691216057308 + 0.07135481627260025 * square)
    s = sigmoid(u)
    y = x * s
    return y, s + y * cosigmoid(u) * (1.5957691216057308 + 0.21406444881780076 * square)


def _silu(x: Any) -> Any:
    s = sigmoid(x)
    y = x * s
    return y, s + (y - y * s)


def _swiglu(gate: Any, up: Any) -> Any:
    y, slope = _silu(gate)
    return y * up, slope * up, y


def _geglu(gate: Any, up: Any) -> Any:
    y, slope = _gelu_tanh(gate)
    return y * up, slope * up, y


def _reglu(gate: Any, up: Any) -> Any:
    y, slope = _relu(gate)
    return y * up, slope * up, y


def _glu(gate: Any, up: Any) -> Any:
    s = sigmoid(gate)
    return s * up, (s - s * s) * up, s


def _swiglu_oai(gate: Any, up: Any) -> Any:
    g = where(gate > 7.0, 7.0, gate)
    u = where(up > 7.0, 7.0, where(up < -7.0, -7.0, up))
    s = sigmoid(1.702 * g)
    y = g * s
    dgate = (s + 1.702 * (y - y * s)) * (u + 1.0)
    return y * (u + 1.0), where(gate > 7.0, 0.0, dgate), where(u == up, y, 0.0)


@dataclass(frozen=True)
class Activation:
    """One activation: its canonical name and its definition."""

    name: str | None
    function: Callable[..., Any] = field(repr=False)

    @property
    def gated(self) -> bool:
        return self.function.__code__.co_argcount == 2

    def bound(self, maths: Mapping[str, Any]) -> Any:
        """The definition, computing with `maths`."""
        return bind(maths)[self.name]


ACTIVATIONS: dict[str | None, Activation] = {
    activation.name: activation
    for activation in (
        Activation(None, _identity),
        Activation("relu", _relu),
        Activation("relu_sq", _relu_sq),
        Activation("gelu", _gelu),
        Activation("gelu_tanh", _gelu_tanh),
        Activation("silu", _silu),
        Activation("swiglu", _swiglu),
        Activation("geglu", _geglu),
        Activation("reglu", _reglu),
        Activation("glu", _glu),
        Activation("swiglu_oai", _swiglu_oai),
    )
}
ACTIVATIONS["gelu_tanh_approx"] = ACTIVATIONS["gelu_tanh"]


def bind(
    maths: Mapping[str, Any], wrap: Callable[[Any], Any] = lambda function: function
) -> dict[str | None, Any]:
    """Each activation by name, with `maths` as its globals and `wrap` (say a JIT) applied."""
    scope = {"__name__": __name__, "Any": Any, **maths}
    functions = {name: activation.function for name, activation in ACTIVATIONS.items()}
    for function in set(functions.values()):
        scope[function.__name__] = wrap(FunctionType(function.__code__, scope))
    return {name: scope[function.__name__] for name, function in functions.items()}
