"""Finds what a module computes between its GEMMs, by running its own code under the tracer."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import permutations
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hybrid._core.subclasses import compile_time_constant
from hybrid._core.torch_internals import disable_dispatch_modes
from hybrid._core.tracing import trace

from ._settings import Settings, stand_in


class Traced(NamedTuple):
    """`refusal` says why the module cannot be fused, if so. Projections go by their paths."""

    refusal: str | None = None
    activation: str | None = None
    gate_interleave: int | None = None
    first: tuple[str, ...] = ()  # gate and up, or one projection
    last: str = ""
    dropout: float = 0.0  # of the output


class _Run(TorchFunctionMode):
    """One run of a module. Only the activation's inputs and what follows from them are traced.

    The other tensors are placeholders: `x`, `out`, and `fused`, whose columns are gates and ups.
    Code may read their shapes and split `fused`, and apply dropout to `out`.
    """

    def __init__(self, inputs: tuple[Tensor, ...], width: int) -> None:
        super().__init__()
        with disable_dispatch_modes():
            self.x, self.out, self.fused = (torch.zeros(2, 2 * width) for _ in range(3))
            views = {None: self.fused.chunk(2, 1), 1: (self.fused[:, ::2], self.fused[:, 1::2])}
        self.inputs, self.layouts, self.dropout = inputs, set[int | None](), 0.0
        self._pieces = {
            _geometry(view): (interleave, tensor)
            for interleave, pair in views.items()
            for view, tensor in zip(pair, inputs, strict=False)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and args[0] is self.out and not self.dropout:
            self.dropout = kwargs["p"] * kwargs["training"]
            return self.out
        tensors = [t if t._base is None else t._base for t in args if isinstance(t, Tensor)]
        if not any(t is own for t in tensors for own in (self.x, self.out, self.fused)):
            return func(*args, **kwargs)
        with disable_dispatch_modes():
            result = func(*args, **kwargs)
        if isinstance(result, (tuple, list)) and not isinstance(result, torch.Size):
            return tuple(self._piece(func, part) for part in result)
        return self._piece(func, result)

    def _piece(self, func: Any, result: Any) -> Any:
        if any(t._version for t in (self.x, self.out, self.fused)) or (
            isinstance(result, Tensor)
            and result is not self.fused
            and result._base is not self.fused
        ):
            raise ValueError(f"it calls {func.__name__} outside its activation")
        if not isinstance(result, Tensor) or _geometry(result) not in self._pieces:
            return result
        interleave, tensor = self._pieces[_geometry(result)]
        self.layouts.add(interleave)
        if len(self.layouts) > 1:
            raise ValueError("it splits its gate and up in two ways")
        return tensor


def _geometry(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()


def _trace(
    run: Callable[[_Run], tuple[Tensor, dict[str, Any]]], gated: bool, width: int = 64
) -> Traced:
    """`run` returns the activation's result, and further fields of `Traced`."""
    found: dict[str, Any] = {}

    def function(*inputs: Tensor) -> Tensor:
        with _Run(inputs, width) as state:
            result, fields = run(state)
        found.update(fields, gate_interleave=next(iter(state.layouts), None), dropout=state.dropout)
        return result

    try:
        activation = trace(function, gated)
    except Exception as error:  # of any code that expects real tensors
        return Traced(str(error))
    return Traced(None, activation, **found)


@lru_cache(256)
def _trace_gate(function: Any, settings: Settings, gated: bool) -> Traced:
    def run(state: _Run) -> Any:
        return function(stand_in(settings), state.fused if gated else state.inputs[0]), {}

    return _trace(run, gated)


class _Projection(nn.Module):
    def __init__(self, call: Callable[..., Tensor], name: str, n: int, k: int) -> None:
        super().__init__()
        self.forward = partial(call, name)  # type: ignore[method-assign]
        self.out_features, self.in_features = n, k
        with disable_dispatch_modes():
            self.weight = torch.empty(n, k, device="meta")


@lru_cache(256)
def _trace_mlp(settings: Settings, forward: Any) -> Traced:
    shapes = {name: value[1:] for name, value in settings[2] if value[0] == "projection"}
    if len(shapes) not in (2, 3):
        return Traced(f"it has {len(shapes)} plain linear layers; expected 2 or 3")
    named = tuple((n, ("projection", n, *shapes[n]) if n in shapes else v) for n, v in settings[2])

    def run(fused: bool, order: int, state: _Run) -> Any:
        results = [state.fused] if fused else list(state.inputs[::order])
        first: list[str] = []
        last: list[Any] = []

        def call(name: str, x: Tensor) -> Tensor:
            if x is state.x and results:
                first.append(name)
                return results.pop(0)
            last.extend((name, x))
            return state.out

        module = stand_in((*settings[:2], named), projection=partial(_Projection, call))
        out = forward(module, state.x)
        if out is not state.out or results or sorted([*first, *last[::2]]) != sorted(shapes):
            raise ValueError("it is not two projections with an activation between them")
        if any(shapes[name][0] != shapes[last[0]][1] * (1 + fused) for name in first):
            raise ValueError("the widths of its projections do not match")
        return last[1], {"first": tuple(first[::order]), "last": last[0]}

    if len(shapes) == 3:  # either may be the gate, and a named activation has a short name
        tries = [_trace(partial(run, False, order), True) for order in (1, -1)]
        return min(tries, key=lambda traced: len(traced.activation or ""))
    orders = permutations(shapes.values())  # either may come first
    tries = [_trace(partial(run, n == 2 * k, 1), n == 2 * k, k) for (n, _), (_, k) in orders]
    return min(tries, key=lambda traced: bool(traced.refusal))


# Dynamo would trace through a cache's wrapper.
@compile_time_constant
def trace_gate(function: Any, settings: Settings, gated: bool) -> Traced:
    """Of ``function(module, preact)``, which does its own splitting into gate and up."""
    return _trace_gate(function, settings, gated)


@compile_time_constant
def trace_mlp(settings: Settings) -> Traced:
    """Of a module's forward. Its linear layers have the settings ``("projection", N, K)``."""
    return _trace_mlp(settings, settings[1].forward)
