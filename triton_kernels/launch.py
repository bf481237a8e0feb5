"""Cheap launches, with a specialisation that the caller chooses.

``kernel[grid](...)`` inspects every argument on every call, and compiles a new variant whenever an
integer becomes 1 or a multiple of 16. A `Launcher` inspects its arguments once, and tells the
compiler only what it is asked to.
"""

import inspect
import threading
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton.language as tl

from .descriptor import Descriptor
from .internals import Launch, settle_cache_key
from .interpreter import INTERPRETED
from .loading import Specialization, compile_kernel, load_kernel

VECTOR_BYTES = 16

ELEMENT_TYPES = {
    torch.bool: "u1",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


class Multiple(int):
    """An integer argument that the compiler may take to be a multiple of `divisor`."""

    divisor: int


def multiple(value: int, divisor: int) -> int:
    """`value`, marked as a multiple of the power of two `divisor` if it is one."""
    if value % divisor:
        return value
    marked = Multiple(value)
    marked.divisor = divisor
    return marked


class _Context(threading.local):
    """Encoding a TMA descriptor needs a current CUDA context, which a new thread lacks."""

    device: int | None = None  # whose context is known to be current in this thread

    def bind(self, device: int) -> None:
        torch.cuda.set_device(device)
        self.device = device


context = _Context()
# In a dry run, the ordered set to which a launch adds its kernel instead of running.
noted: ContextVar[dict[Specialization, None] | None] = ContextVar("hybrid_noted", default=None)


class Launcher:
    """A kernel, its grid and its trailing arguments; a call supplies the leading ones.

    Leading arguments are tensors, None, floats (fp32) or integers (which must fit int32), of the
    same kind and dtype on every call. Trailing ones are `tl.constexpr` parameters, None or integers
    (int32 if they fit, else int64). Either may be grouped in tuples, where a ``tl.constexpr(...)``
    element is a compile-time constant. A leading argument may also be a `Descriptor` with the same
    box on every call, though not in a tuple, where Triton would not encode it.

    Nothing is assumed of an integer unless it is a `Multiple`. If the first call passes one, its
    divisor must divide that argument in every later call.

    A launcher serves one device, which must be the current one.

    Args:
        grid: None for a 1-D grid whose size each call gives: ``launch(programs, *leading)``.
            An empty grid launches nothing.
        aligned: the parameters or tuple fields whose tensors always start on a 16-byte boundary.
        options: Triton's own, such as ``num_warps``. ``launch_pdl`` applies from Hopper on, where
            the kernel must then call `wait_for_previous` before it touches global memory.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...] | None,
        *trailing: Any,
        aligned: Collection[str] = (),
        **options: Any,
    ) -> None:
        settle_cache_key(kernel)
        self.kernel = kernel
        self.grid = None if grid is None else (*grid, 1, 1)[:3]
        self.trailing = trailing
        self.aligned = aligned
        self.options = options
        # Triton's C launcher reads plain tuples several times faster than named ones.
        self._passed = trailing if INTERPRETED else _plain(trailing)
        self._launch: Launch | None = None

    def __call__(self, *leading: Any) -> None:
        grid = self.grid
        if grid is None:
            grid, leading = (leading[0], 1, 1), leading[1:]
        if 0 in grid:
            return
        if (kernels := noted.get()) is not None:
            kernels[self._specialize(leading)] = None
            return
        if self._launch is None:
            self._launch = self._bind(leading)
        self._launch(grid, leading + self._passed)

    def compile(self, *arguments: Any) -> Any:
        """The `CompiledKernel` for a call's arguments on the current device. Loads nothing."""
        return compile_kernel(self._specialize(arguments[1:] if self.grid is None else arguments))

    def _bind(self, leading: tuple[Any, ...]) -> Launch:
        kernel = self.kernel
        if INTERPRETED:
            return lambda grid, arguments: kernel[grid](*arguments)
        device = torch.cuda.current_device()
        launch = load_kernel(self._specialize(leading), device)
        if not any(isinstance(value, Descriptor) for value in leading):
            return launch

        def launch_in_context(grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
            if context.device != device:
                context.bind(device)
            launch(grid, arguments)

        return launch_in_context

    def _specialize(self, leading: tuple[Any, ...]) -> Specialization:
        """Describes the arguments, with no reference to any tensor."""
        types, constants, divisors = [], [], []
        parameters = zip(_parameters(self.kernel), leading + self.trailing, strict=True)
        for index, ((name, is_constexpr), given) in enumerate(parameters):
            argument = tl.constexpr(given) if is_constexpr else given
            types.append((name, _type_of(argument, may_widen=index >= len(leading))))
            for position, field, value in _leaves((index,), name, argument):
                if value is None or isinstance(value, tl.constexpr):
                    constants.append((position, None if value is None else value.value))
                elif isinstance(value, Multiple):
                    divisors.append((position, value.divisor))
                elif isinstance(value, torch.Tensor) and field in self.aligned:
                    divisors.append((position, VECTOR_BYTES))
        options = tuple(self.options.items())
        return Specialization(self.kernel, tuple(types), tuple(constants), tuple(divisors), options)


def _plain(value: Any) -> Any:
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


@cache
def _parameters(kernel: Any) -> list[tuple[str, bool]]:
    """Each parameter's name, and whether it is a compile-time constant."""
    parameters = inspect.signature(kernel.fn).parameters.values()
    return [(parameter.name, parameter.annotation is tl.constexpr) for parameter in parameters]


def _leaves(
    position: tuple[int, ...], name: str, value: Any
) -> Iterator[tuple[tuple[int, ...], str, Any]]:
    """The position, name and value of an argument, or of each element if it is a tuple."""
    if not isinstance(value, tuple):
        yield position, name, value
        return
    names = getattr(value, "_fields", [name] * len(value))
    for index, element in enumerate(value):
        yield from _leaves((*position, index), names[index], element)


def _type_of(value: Any, may_widen: bool) -> Any:
    """An argument's type, as a Triton signature spells it."""
    if value is None or isinstance(value, tl.constexpr):
        return "constexpr"
    if isinstance(value, tuple):
        types = [_type_of(element, may_widen) for element in value]
        return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
    if isinstance(value, torch.Tensor):
        return f"*{ELEMENT_TYPES[value.dtype]}"
    if isinstance(value, Descriptor):
        return f"tensordesc<{ELEMENT_TYPES[value.base.dtype]}{list(value.block_shape)}>"
    if isinstance(value, float):
        return "fp32"
    return "i64" if may_widen and abs(value) >= 2**31 else "i32"
