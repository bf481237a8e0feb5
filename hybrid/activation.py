"""`Activation`: a user's own activation function."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._core.pickles import allow_loading
from ._core.subclasses import compile_time_constant
from ._core.tracing import trace


class Activation:
    """An elementwise PyTorch function or module, of x or of (gate, up), to run inside the kernels.

    It goes wherever an activation's name goes. The function is traced here, once, along with its
    derivative. Python numbers in it become constants, and it is computed in fp32.

    Raises:
        ValueError: if it uses a reduction, a parameter, or another op that cannot be fused.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._name = _name(function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return f"Activation({self._name!r})"


@compile_time_constant
def _name(function: Any) -> str:
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"function is {function!r}; expected a function or a module")
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        )
    except ValueError:  # PyTorch's builtins have none
        return trace(function, gated=False)
    parameters = signature.parameters.values()
    starred = [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in parameters if p.default is p.empty and p not in starred]
    if len(required) > 2 or not parameters:
        raise ValueError(f"function takes {required}; expected one tensor, or two (gate, up)")
    return trace(function, gated=len(required) == 2)


def activation_name(activation: Any) -> Any:
    """What options, plan keys and operators carry."""
    return activation._name if isinstance(activation, Activation) else activation


allow_loading(Activation)
