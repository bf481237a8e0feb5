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

from ._settings import Settings, blank, stand_in

# What code may ask of a placeholder.
_METADATA = {"shape", "size", "ndim", "dim", "numel", "__len__", "device", "is_cuda"}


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
    Code may read their shapes and split `fused`, and apply dropout to `out`. Their shapes follow
    that of the inputs, which the tracer varies, so that code which depends on a shape is refused.

    Args:
        width: half the columns of `fused`. With None it is a matrix of any width, as experts see.
        dtype: what floating tensors claim to have.
    """

    def __init__(self, inputs: tuple[Tensor, ...], width: int | None, dtype: torch.dtype) -> None:
        super().__init__()
        *rows, columns = shape = inputs[0].shape
        with disable_dispatch_modes():
            self.x, self.out = torch.zeros(shape), torch.zeros(shape)
            self.fused = torch.zeros((*rows, 2 * width) if width else (sum(rows), 2 * columns))
            alternating = self.fused[..., ::2], self.fused[..., 1::2]
            views = {None: self.fused.chunk(2, -1), 1: alternating}
        self.inputs, self.layouts, self.dropout = inputs, set[int | None](), 0.0
        self._dtype, self.read_dtype = dtype, False
        self._pieces = {
            _geometry(view): (interleave, tensor)
            for interleave, pair in views.items()
            for view, tensor in zip(pair, inputs, strict=False)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _name(func) == "dtype" and args[0].is_floating_point():
            self.read_dtype = True
            return self._dtype
        if func is F.dropout and args[0] is self.out and not self.dropout:
            self.dropout = kwargs["p"] * kwargs["training"]
            return self.out
        tensors = [t if t._base is None else t._base for t in args if isinstance(t, Tensor)]
        if not any(t is own for t in tensors for own in (self.x, self.out, self.fused)):
            return func(*args, **kwargs)
        with disable_dispatch_modes():
            result = func(*args, **kwargs)
        if _name(func) in _METADATA:
            return result
        if isinstance(result, tuple):
            return tuple(self._piece(func, part) for part in result)
        return self._piece(func, result)

    def _piece(self, func: Any, result: Any) -> Tensor:
        is_piece = isinstance(result, Tensor) and (
            result is self.fused or result._base is self.fused
        )
        if not is_piece or any(t._version for t in (self.x, self.out, self.fused)):
            raise ValueError(f"it calls {_name(func)} outside its activation")
        if _geometry(result) not in self._pieces:
            return result
        interleave, tensor = self._pieces[_geometry(result)]
        self.layouts.add(interleave)
        if len(self.layouts) > 1:
            raise ValueError("it splits its gate and up in two ways")
        return tensor


def _name(func: Any) -> str:
    """Of a function, or of the property whose getter it is."""
    return (func.__self__ if func.__name__ == "__get__" else func).__name__


def _geometry(view: Tensor) -> tuple[Any, ...]:
    return view.shape, view.stride(), view.storage_offset()


def _trace(
    run: Callable[[_Run], tuple[Tensor, dict[str, Any]]], gated: bool, width: int | None = None
) -> Traced:
    """`run` returns the activation's result, and further fields of `Traced`."""
    runs: list[tuple[_Run, dict[str, Any]]] = []

    def function(dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        with _Run(inputs, width, dtype) as state:
            result, fields = run(state)
        runs.append((state, fields))
        return result

    def in_dtype(dtype: torch.dtype) -> Traced:
        activation = trace(partial(function, dtype), gated)
        state, fields = runs[-1]
        interleave = next(iter(state.layouts), None)
        return Traced(None, activation, interleave, dropout=state.dropout, **fields)

    try:
        traced = in_dtype(torch.float32)
        others = (torch.bfloat16, torch.float16) if runs[-1][0].read_dtype else ()
        if any(in_dtype(dtype) != traced for dtype in others):
            return Traced("what it computes depends on its dtype")
    except ValueError as error:
        return Traced(str(error))
    return traced


@lru_cache(256)
def _trace_gate(function: Any, settings: Settings, gated: bool) -> Traced:
    def run(state: _Run) -> Any:
        return function(stand_in(settings), state.fused if gated else state.inputs[0]), {}

    return _trace(run, gated)


def _projection(call: Callable[..., Tensor], name: str, kind: type, n: int, k: int) -> nn.Module:
    """A linear layer's stand-in, whose forward is ``call(name, x)``."""
    is_linear = issubclass(kind, nn.Linear)
    members: dict[str, Any] = {"out_features": n, "in_features": k} if is_linear else {}
    with disable_dispatch_modes():
        members["weight"] = torch.empty((n, k) if is_linear else (k, n), device="meta")
    module = blank(kind, members)
    vars(module).update(members, forward=partial(call, name))
    return module


def _inside_autocast() -> bool:
    """Also inside a block that disables it."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


@lru_cache(256)
def _trace_mlp(settings: Settings, forward: Any) -> Traced:
    _, kind, items, *rest = settings
    shapes = {name: item[2:] for name, item in items if item[0] == "projection"}
    named = tuple((n, ("projection", n, *item[1:]) if n in shapes else item) for n, item in items)

    def run(fused: bool, order: int, state: _Run) -> Any:
        results = [state.fused] if fused else list(state.inputs[::order])
        first: list[str] = []
        last: list[Any] = []

        def call(name: str, x: Tensor) -> Tensor:
            if not torch.is_grad_enabled() or _inside_autocast():
                raise ValueError(f"it calls {name} under its own no_grad or autocast")
            if x is state.x and results:
                first.append(name)
                return results.pop(0)
            last.extend((name, x))
            return state.out

        module = stand_in(("module", kind, named, *rest), projection=partial(_projection, call))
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
    """Of a module's forward. Two or three children have ``("projection", class, N, K)``."""
    return _trace_mlp(settings, settings[1].forward)
