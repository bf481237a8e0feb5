"""Every use of Triton's undocumented attributes. If one changes upstream, only speed is lost."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from triton.runtime import driver

# Launches a loaded kernel on the current stream, given a 3-D grid and all its arguments.
Launch = Callable[[tuple[int, ...], tuple[Any, ...]], None]


def cache_entry(compiled: Any) -> tuple[Path, bytes]:
    """The folder in Triton's cache that a kernel came from, and what a launch uses of it."""
    folder = Path(next(iter(compiled.metadata_group.values()))).parent
    return folder, compiled.kernel + repr(compiled.metadata).encode()


def settle_cache_key(function: Any) -> None:
    """Hashes a JIT function after all that it calls. Does nothing to any other object.

    Triton's key includes a callee's global constants only if that callee was hashed earlier. So a
    process that met its kernels in another order would miss them in the disk cache.
    """
    with suppress(AttributeError):
        if function.hash is None:
            for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
                if callee is not function:
                    settle_cache_key(callee)
            hash(function)


def build_launcher(compiled: Any) -> None:
    """Compiles a kernel's C launcher into Triton's cache, as loading the kernel would."""
    with suppress(AttributeError, TypeError):
        driver.active.launcher_cls(compiled.src, compiled.metadata)


def fastest_launch(compiled: Any, device: int) -> Launch:
    """A direct call of Triton's C launcher if that is understood, or else its public launch."""
    try:
        return _direct_launch(compiled, device)
    except (AttributeError, TypeError, ValueError):
        return lambda grid, arguments: compiled[grid](*arguments)


def _direct_launch(compiled: Any, device: int) -> Launch:
    """Skips Triton's Python launcher, which handles only profiler hooks and scratch memory.

    The C launcher's parameters differ by version and vendor. To learn them, this calls the Python
    launcher once with placeholders, and records what it would pass on. A kernel that needs scratch
    memory raises `TypeError` here, since that size is computed from the grid.
    """
    x, y, z, stream, argument = (object() for _ in range(5))
    recorded: list[Any] = []
    probe = copy(compiled.run)
    c_launch, probe.launch = probe.launch, lambda *passed: recorded.extend(passed)
    no_hooks = (None, None, None)
    probe(x, y, z, stream, compiled.function, compiled.packed_metadata, *no_hooks, argument)

    start = recorded.index(x)
    head, (*geometry, last) = recorded[:start], recorded[start:]
    if geometry[:4] != [x, y, z, stream] or last not in (argument, (argument,)):
        raise ValueError("unknown parameters")
    call, fixed = partial(c_launch, *head) if head else c_launch, tuple(geometry[4:])
    get_stream = driver.active.get_current_stream
    if last is argument:
        return lambda grid, arguments: call(*grid, get_stream(device), *fixed, *arguments)
    return lambda grid, arguments: call(*grid, get_stream(device), *fixed, arguments)
