"""Every activation, written once for torch, Triton and CuTe.

An elementwise function returns ``(y, dy/dx)`` and a gated one ``(y, dy/dgate, dy/dup)``. Forward
kernels drop the derivatives and their compilers remove the dead code.

The bodies may use arithmetic, comparisons, float literals, each other, and the maths names in
`_FUNCTIONS`, which `bound` takes from torch or from a kernel language. Clamps are spelled
with ``where`` so that NaN passes through them. The named activations are written by hand, and
`tracing.py` writes a user's in the same language.
"""

import hashlib
import linecache
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the processes that compile kernels in parallel do without PyTorch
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


_NAMED: dict[str | None, Callable[..., Any]] = {
    None: _identity,
    "relu": _relu,
    "relu_sq": _relu_sq,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": _silu,
    "swiglu": _swiglu,
    "geglu": _geglu,
    "reglu": _reglu,
    "glu": _glu,
    "swiglu_oai": _swiglu_oai,
}
_FUNCTIONS = ("absolute", "divide", "erf", "exp", "floor", "log", "sigmoid", "sqrt", "where")
# Such text may come from a saved file and is executed, so it may hold nothing but arithmetic.
_TERM = rf"(?:{'|'.join(_FUNCTIONS)}|cosigmoid|gate|up|x|t\d+|\d+(?:\.\d+)?(?:e[-+]?\d+)?)\b"
_TRACED = re.compile(rf"(?:x|gate, up): (?:{_TERM}|return|[-+*<>=(),; ])+")


@dataclass(frozen=True)
class Activation:
    """One activation. A traced one's name is its text."""

    name: str | None
    gated: bool = field(repr=False)

    @property
    def function(self) -> Callable[..., Any]:
        """The definition, computing with torch."""
        return _with_torch(self)

    def bound(self, maths: Mapping[str, Any], wrap: Callable[[Any], Any] = lambda f: f) -> Any:
        """The definition, with `maths` as its globals and `wrap` (say a JIT) applied."""

        def bind(function: Any) -> Any:
            calls = {n: bind(globals()[n]) for n in function.__code__.co_names if n not in maths}
            # C code that imports a module looks for the builtins in its caller's globals.
            module = {"__name__": __name__, "__builtins__": __builtins__, "Any": Any}
            return wrap(FunctionType(function.__code__, {**module, **maths, **calls}))

        return bind(_NAMED.get(self.name) or _compile(self.name))


class _Activations(dict[str | None, Activation]):
    """Lists the named activations, and also looks up traced ones."""

    def __missing__(self, name: str) -> Activation:
        return Activation(name, name.startswith("gate"))


ACTIVATIONS = _Activations(
    {name: Activation(name, f.__code__.co_argcount == 2) for name, f in _NAMED.items()}
)
ACTIVATIONS["gelu_tanh_approx"] = ACTIVATIONS["gelu_tanh"]


@cache
def _with_torch(activation: Activation) -> Callable[..., Any]:
    import torch

    return activation.bound({name: getattr(torch, name) for name in _FUNCTIONS})


def is_traced(name: str) -> bool:
    return bool(_TRACED.fullmatch(name))


@cache
def _compile(text: str) -> Callable[..., Any]:
    if not is_traced(text):
        raise ValueError(f"activation is {text!r}; expected a name or a hybrid.Activation")
    inputs, body = text.split(": ")
    name = f"traced_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    lines = [f"def {name}({inputs}):\n", *(f"    {line}\n" for line in body.split("; "))]
    file = f"<{name}>"
    scope: dict[str, Any] = {}
    linecache.cache[file] = (len(text), None, lines, file)  # Triton reads a function's source
    exec(compile("".join(lines), file, "exec"), scope)
    return scope[name]
