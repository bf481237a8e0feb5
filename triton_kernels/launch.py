"""Cheap launches, with a specialisation that the caller chooses.

``kernel[grid](...)`` inspects every argument on every call, and compiles a new variant whenever an
integer becomes 1 or a multiple of 16. A `Launcher` inspects its arguments once, and tells the
compiler only what it is asked to.
"""

import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
import triton.language as tl
from triton._utils import canonicalize_ptr_dtype
from triton.compiler import ASTSource
from triton.runtime import driver

from .cache import even_if_read_only, load_kernel
from .descriptor import Descriptor
from .interpreter import INTERPRETED

VECTOR_BYTES = 16

_compiled: dict[tuple[Any, ...], Any] = {}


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
    """Encoding a descriptor needs a CUDA context, which a thread lacks until its first launch."""

    device: int | None = None  # whose context is known to be current in this thread

    def bind(self, device: int) -> None:
        torch.cuda.set_device(device)
        self.device = device


context = _Context()


def _supported(options: dict[str, Any]) -> dict[str, Any]:
    target = driver.active.get_current_target()
    if target.backend == "cuda" and target.arch >= 90:
        return options
    return {name: value for name, value in options.items() if name != "launch_pdl"}


class Launcher:
    """A kernel, its grid and its trailing arguments; a call supplies the leading ones.

    Leading arguments are tensors, None, floats (fp32) or integers (int32), of the same kind and
    dtype on every call. Trailing ones are `tl.constexpr` parameters, None or integers (int32 if
    they fit, else int64). Either may be grouped in tuples, where a ``tl.constexpr(...)`` element
    is a compile-time constant. Nothing is assumed of an integer unless it is a `Multiple`; if a
    leading one is in the first call, its divisor must divide the value in every call. A leading
    argument may also be a `Descriptor` with the same box on every call, though not in a tuple,
    where Triton's launch stub would not encode it.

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
        self.kernel = kernel
        self.grid = None if grid is None else (*grid, 1, 1)[:3]
        self.trailing = trailing
        self.aligned = aligned
        self.options = options
        self._launch: Callable[..., None] | None = None

    def __call__(self, *arguments: Any) -> None:
        grid, leading = self.grid, arguments
        if grid is None:
            grid, leading = (arguments[0], 1, 1), arguments[1:]
        if 0 in grid:
            return
        if self._launch is None:
            self._launch = self._bind(arguments)
        self._launch(grid, leading)

    def compile(self, *arguments: Any) -> Any:
        """The `CompiledKernel` for a call's arguments on the current device."""
        leading = arguments[1:] if self.grid is None else arguments
        constants: dict[tuple[int, ...], Any] = {}
        divisors: dict[tuple[int, ...], int] = {}

        def describe(value: Any, name: str, path: tuple[int, ...]) -> Any:
            if value is None or isinstance(value, tl.constexpr):
                constants[path] = None if value is None else value.value
                return "constexpr"
            if isinstance(value, tuple):
                fields = getattr(value, "_fields", None)
                types = [
                    describe(item, fields[i] if fields else name, (*path, i))
                    for i, item in enumerate(value)
                ]
                return type(value)(*types) if fields else tuple(types)
            if isinstance(value, torch.Tensor):
                if name in self.aligned:
                    divisors[path] = VECTOR_BYTES
                return canonicalize_ptr_dtype(value.dtype, False)  # mangle_type would import Gluon
            if isinstance(value, Descriptor):
                element = canonicalize_ptr_dtype(value.base.dtype, False).removeprefix("*")
                return f"tensordesc<{element}{list(value.block_shape)}>"
            if isinstance(value, float):
                return "fp32"
            if isinstance(value, Multiple):
                divisors[path] = value.divisor
            return "i32" if path[0] < len(leading) or abs(value) < 2**31 else "i64"

        values = zip(self.kernel.params, (*leading, *self.trailing), strict=True)
        signature = {
            p.name: describe(tl.constexpr(value) if p.is_constexpr else value, p.name, (p.num,))
            for p, value in values
        }
        parts = (signature, constants, divisors, self.options)
        device = even_if_read_only(lambda: driver.active).get_current_device()
        key = (self.kernel, device, *(tuple(p.items()) for p in parts))
        if key not in _compiled:
            attributes = {path: [["tt.divisibility", d]] for path, d in divisors.items()}
            source = ASTSource(self.kernel, signature, constants, attributes)
            _compiled[key] = load_kernel(source, _supported(self.options))
        return _compiled[key]

    def _bind(self, arguments: tuple[Any, ...]) -> Callable[..., None]:
        kernel, trailing = self.kernel, self.trailing
        if INTERPRETED:
            return lambda grid, leading: kernel[grid](*leading, *trailing)
        compiled = self.compile(*arguments)
        run = even_if_read_only(lambda: compiled.run)  # loads the binary, which sets `function`
        # The three Nones are the launch metadata and the two hooks of Triton's profiler.
        handles = (compiled.function, compiled.packed_metadata, None, None, None)
        device, stream = driver.active.get_current_device(), driver.active.get_current_stream
        encodes = any(isinstance(value, Descriptor) for value in arguments)

        def launch(grid: tuple[int, ...], leading: tuple[Any, ...]) -> None:
            if encodes and context.device != device:
                context.bind(device)
            run(*grid, stream(device), *handles, *leading, *trailing)

        return launch
