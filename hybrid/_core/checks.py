"""Argument checks that all ops share. Each error names the argument, its value and the remedy."""

from collections.abc import Sequence
from typing import Any

import torch

from .activations import ACTIVATIONS, Activation, is_traced
from .subclasses import check_subclass, compile_time_constant

_is_traced = compile_time_constant(is_traced)


def _either(choices: Sequence[object]) -> str:
    return " or ".join(dict.fromkeys(str(choice) for choice in choices))


def check_tensor(
    name: str,
    tensor: Any,
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    ndim: int | tuple[int, ...] | None = None,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} has type {type(tensor).__name__}; expected a tensor")
    check_subclass(name, tensor)
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} is sparse or nested; expected a dense tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {_either(dtypes)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}, like the other inputs")
    ranks = (ndim,) if isinstance(ndim, int) else ndim
    if ranks is not None and tensor.ndim not in ranks:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; expected {_either(ranks)} dimensions"
        )


def check_shape(name: str, got: torch.Tensor | Sequence[int], *allowed: Sequence[int]) -> None:
    shape = tuple(got.shape if isinstance(got, torch.Tensor) else got)
    for expected in allowed:
        if len(shape) == len(expected) and shape == tuple(expected):
            return
    raise ValueError(f"{name} has shape {shape}; expected {_either([tuple(s) for s in allowed])}")


def check_count(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} is {value!r}; expected an int")
    if value < minimum:
        raise ValueError(f"{name} is {value}; expected at least {minimum}")


def check_activation(name: Any, gate_interleave: Any) -> Activation:
    if not (name is None or (isinstance(name, str) and (name in ACTIVATIONS or _is_traced(name)))):
        known = ", ".join(map(repr, ACTIVATIONS))
        raise ValueError(f"activation is {name!r}; expected one of {known}, or a hybrid.Activation")
    activation = ACTIVATIONS[name]
    if gate_interleave is not None:
        check_count("gate_interleave", gate_interleave, 1)
        if gate_interleave != 1 and gate_interleave != 32:
            raise ValueError(f"gate_interleave is {gate_interleave}; expected None, 1 or 32")
        if not activation.gated:
            raise ValueError(
                f"gate_interleave is {gate_interleave}; expected None, since {name!r} has no gate"
            )
    return activation


def check_gate_width(
    name: str, width: int, activation: Activation, gate_interleave: int | None
) -> int:
    """The width of the activation of `name`, which has `width` columns."""
    if not activation.gated:
        return width
    period = 2 * (gate_interleave or 1)
    if width % period != 0:
        raise ValueError(
            f"{name} has {width} columns; expected a multiple of {period}, for the gate and up "
            f"of {activation.name!r} with gate_interleave={gate_interleave}"
        )
    return width // 2


def check_range(name: str, indices: torch.Tensor, limit: int) -> None:
    """That every value lies in [0, limit]. This waits for the device."""
    bad = indices[(indices < 0) | (indices > limit)]
    if bad.numel():
        raise ValueError(f"{name} holds {bad[0].item()}; expected values from 0 to {limit}")


def check_offsets(name: str, offsets: torch.Tensor, limit: int) -> None:
    """That the boundaries of groups lie in [0, limit], in order. This waits for the device."""
    check_range(name, offsets, limit)
    if (offsets.diff() < 0).any():
        raise ValueError(f"{name} decreases, in {offsets}; expected it never to")
