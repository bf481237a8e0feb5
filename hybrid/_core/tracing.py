"""From an elementwise PyTorch function to the name of an activation.

The function and autograd's backward run on small tensors, under a dispatch mode that follows each
operator symbolically. So derivatives are PyTorch's own, at kinks too.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .elementwise import RULES, truth
from .expression import Expression, is_linear, spell
from .torch_internals import DECOMPOSITIONS, TorchDispatchMode

# They pass on their first argument, if it keeps its shape.
_COPIES = {"_to_copy", "alias", "clone", "convert_element_type", "detach", "expand", "view"}
# They make a tensor with one value, whatever their arguments hold.
_FILLS = {"full", "full_like", "new_full", "new_ones", "new_zeros", "ones", "ones_like"}
_FILLS |= {"scalar_tensor", "zero", "zeros", "zeros_like"}


class _Unfusable(ValueError):
    def __init__(
        self, op: Any, what: str = "which is not an elementwise op that hybrid knows"
    ) -> None:
        super().__init__(f"the activation calls {op.overloadpacket}, {what}")


def _is_boolean(value: Any) -> bool:
    return value.dtype is torch.bool if isinstance(value, Tensor) else isinstance(value, bool)


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and tensor.dtype is not torch.bool


def _exact_in_floats(name: str, operands: list[Any], result: Tensor) -> bool:
    """Whether an op on small integers, such as sums of masks, gives the same in fp32."""
    fractions = any(isinstance(value, float) and value % 1 for value in operands)
    return result.dtype.itemsize >= 4 and not fractions and not name.startswith("pow")


class _Recorder(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """Keeps the symbolic value of each tensor, by its memory, which aliases share."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[int, tuple[Tensor, Any]] = {}

    def assign(self, tensor: Tensor, value: Any) -> Tensor:
        value = truth(value) if tensor.dtype is torch.bool else value
        self._values[tensor.data_ptr()] = tensor, value
        return tensor

    def value(self, argument: Any, op: Any = torch.ops.aten.alias.default) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if argument.data_ptr() not in self._values:
            raise ValueError(
                f"the activation passes {op.overloadpacket} a parameter or another tensor that is "
                "not its input; expected constants to be Python numbers"
            )
        return self._values[argument.data_ptr()][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _FILLS or (name == "lift_fresh" and args[0].numel() == 1):
            return self._constant(op(*args, **kwargs))
        if name == "empty_like":
            return self._constant(op(*args, **kwargs).zero_())
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise _Unfusable(op, "which is random, as dropout is")
        if "out" in kwargs or kwargs.get("rounding_mode") or torch.Tag.inplace_view in op.tags:
            raise _Unfusable(op, "in a form that hybrid cannot fuse")
        values = [self.value(argument, op) for argument in args]
        if name == "copy_":
            return self._copy(op, args[1], op(*args, **kwargs))
        if op is torch.ops.aten.view.dtype and args[1] != args[0].dtype:
            raise _Unfusable(op, f"to read its bits as {args[1]}")
        if name in _COPIES:
            return self._copy(op, args[0], op(*args, **kwargs))
        if name.startswith("bitwise_") and all(map(_is_boolean, args)):
            name = name.replace("bitwise", "logical")
        if rule := RULES.get(name.removesuffix("_")):
            keywords = {key: self.value(argument, op) for key, argument in kwargs.items()}
            result = op(*args, **kwargs)
            if not any(isinstance(v, Expression) for v in (*values, *keywords.values())):
                return self._constant(result)
            if _is_integer(result) and not _exact_in_floats(name, values, result):
                raise _Unfusable(op, f"on {result.dtype}, where it may round or wrap")
            return self.assign(result, rule(*values, **keywords))
        return self._decompose(op, args, kwargs)

    def _constant(self, tensor: Tensor) -> Tensor:
        return self.assign(tensor, float(tensor.flatten()[0]))

    def _copy(self, op: Any, source: Tensor, result: Tensor) -> Tensor:
        """A cast to a floating type of 16 bits or more changes nothing: all is in fp32."""
        if not isinstance(value := self.value(source, op), Expression):
            return self._constant(result)
        if result.shape != source.shape:
            raise _Unfusable(op, "which changes its shape")
        if _is_integer(result):
            loses = not torch.can_cast(source.dtype, result.dtype)
            loses |= result.dtype.itemsize < source.dtype.itemsize
        else:
            loses = result.dtype.itemsize == 1 and result.dtype is not torch.bool
        if loses:
            raise _Unfusable(op, f"to {result.dtype}; expected bool, or floats of 16 bits or more")
        return self.assign(result, value)

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.overloadpacket.__name__
        try:
            with self:
                if name.endswith("_") and (functional := getattr(torch.ops.aten, name[:-1], None)):
                    return args[0].copy_(functional(*args, **kwargs))
                result = op.decompose(*args, **kwargs)
                if result is NotImplemented and op in DECOMPOSITIONS:
                    result = DECOMPOSITIONS[op](*args, **kwargs)
        except _Unfusable as error:  # name the op that the user called, and not one of its parts
            raise _Unfusable(op) from error
        if result is NotImplemented:
            raise _Unfusable(op)
        return result


def _record(
    function: Callable[..., Any],
    names: tuple[str, ...],
    shape: tuple[int, ...] = (3, 4),
    fill: float = 1.0,
) -> str:
    recorder = _Recorder()

    def tensor(value: Any) -> Tensor:
        """A constant's tensor holds its value, since ops on constants are simply run."""
        held = fill if isinstance(value, Expression) else value
        return recorder.assign(torch.full(shape, held, dtype=torch.float32), value)

    inputs = [tensor(Expression(name)).requires_grad_() for name in names]
    gradient = Expression("gradient")
    seeds = tensor(1.0), tensor(gradient)

    def backward(y: Tensor, seed: Tensor) -> list[Any]:
        if not y.requires_grad:
            return [0.0] * len(inputs)
        results = torch.autograd.grad(y, inputs, seed, retain_graph=True, allow_unused=True)
        return [0.0 if result is None else recorder.value(result) for result in results]

    with recorder, torch.autograd.set_detect_anomaly(False):
        y = function(*(x.clone() for x in inputs))  # which it may overwrite
        if not isinstance(y, Tensor) or y.shape != shape or not y.is_floating_point():
            got = f"{y.dtype} {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
            raise ValueError(
                f"the activation returns {got}; expected one floating tensor of its input's shape"
            )
        if not isinstance(value := recorder.value(y), Expression):
            raise ValueError("the activation is constant; expected it to depend on its input")
        slopes, gradients = (backward(y, seed) for seed in seeds)
    if not is_linear(gradients, gradient):  # the kernels multiply the gradient by the slopes
        raise ValueError(
            "the activation has a custom backward or a hook that is not linear in the gradient, "
            "such as one that clips it; expected the gradient times a slope"
        )
    return spell(names, [value, *slopes])


def _swiglu_oai(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7.0)
    return (up.clamp(-7.0, 7.0) + 1) * (gate * torch.sigmoid(gate * 1.702))


@cache
def _known_names() -> dict[str, str]:
    """A function that spells a named activation shares its kernels, and its tuned configs."""
    tanh_gelu = partial(F.gelu, approximate="tanh")
    plain: dict[str, Any] = {
        "relu": F.relu,
        "relu_sq": lambda x: F.relu(x).square(),
        "gelu": F.gelu,
        "gelu_tanh": tanh_gelu,
        "silu": F.silu,
    }
    gated: dict[str, Any] = {
        "swiglu": lambda gate, up: F.silu(gate) * up,
        "geglu": lambda gate, up: tanh_gelu(gate) * up,
        "reglu": lambda gate, up: F.relu(gate) * up,
        "glu": lambda gate, up: torch.sigmoid(gate) * up,
        "swiglu_oai": _swiglu_oai,
    }
    return {
        _record(function, names): name
        for names, functions in ((("x",), plain), (("gate", "up"), gated))
        for name, function in functions.items()
    }


def _trace(function: Callable[..., Any], gated: bool) -> str:
    names = ("gate", "up") if gated else ("x",)
    try:
        text, again = _record(function, names), _record(function, names, (2, 5, 6), -2.5)
    except _Unfusable as error:
        raise ValueError(str(error)) from error
    except ValueError:
        raise
    except Exception as error:  # as from `if x > 0:`
        raise ValueError(f"tracing it raises {type(error).__name__}: {error}") from error
    if text != again:
        raise ValueError(
            "the activation changes with its input's shape or values, or from call to call; "
            "expected an elementwise function"
        )
    return _known_names().get(text, text)


def trace(function: Callable[..., Any], gated: bool) -> str:
    """A key of `ACTIVATIONS`. Raises `ValueError` if the function cannot be fused."""
    # A new thread is free of the caller's modes: no_grad, autocast, fake tensors, checkpointing.
    with ThreadPoolExecutor(1) as worker:
        return worker.submit(_trace, function, gated).result()
