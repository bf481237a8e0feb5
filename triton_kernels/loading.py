"""Compiles and loads each kernel once per process and device, through Triton's disk cache.

Triton's cache copes with concurrent and killed writers. But it needs a folder that it can write,
and would load a corrupt binary.
"""

import os
import shutil
import threading
import traceback
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime import driver

from .internals import Launch, build_launcher, cache_entry, fastest_launch

# What Triton raises for a cache that it cannot write, or an entry that it cannot parse.
_CACHE_ERRORS = (OSError, ValueError, LookupError, AttributeError, TypeError)


class Specialization(NamedTuple):
    """All that the compiler is told. A position is a parameter's index, then those in tuples."""

    kernel: Any
    types: tuple[tuple[str, Any], ...]  # by parameter name
    constants: tuple[tuple[tuple[int, ...], Any], ...]  # by position
    divisors: tuple[tuple[tuple[int, ...], int], ...]  # by position
    options: tuple[tuple[str, Any], ...]


# Triton unloads a kernel that is no longer referenced, so each is kept beside its launch.
_loaded: dict[tuple[Specialization, int], tuple[Any, Launch]] = {}
_loading = threading.RLock()  # Triton sets up its driver and a kernel's handles with no lock


def compile_kernel(specialization: Specialization, target: Any = None) -> Any:
    """A new `CompiledKernel`, not yet loaded. By default it is for the current device."""
    kernel, types, constants, divisors, _ = specialization
    # Triton 3.9 warns unless FMA contraction is asked for, since its default is to change.
    options = {"enable_fp_fusion": True, **dict(specialization.options)}
    target = target or driver.active.get_current_target()
    if target.backend != "cuda" or target.arch < 90:
        options.pop("launch_pdl", None)
    attributes = {position: [["tt.divisibility", divisor]] for position, divisor in divisors}
    source = ASTSource(kernel, dict(types), dict(constants), attributes)
    return triton.compile(source, target, options)


def load_kernel(specialization: Specialization, device: int) -> Launch:
    """The launch of a kernel on `device`, which must be the current one.

    A `CompiledKernel` whose loading failed or was interrupted stays broken. So one is kept only
    once it has loaded, and a retry starts from a new one.
    """
    key = (specialization, device)
    if key not in _loaded:
        with _loading:
            if key not in _loaded:
                try:
                    compiled = _load(specialization)
                except BaseException as error:
                    # Triton's frames refer to their exception: a cycle that would keep every
                    # caller's frame alive, with its tensors.
                    traceback.clear_frames(error.__traceback__)
                    raise
                _loaded[key] = compiled, fastest_launch(compiled, device)
    return _loaded[key][1]


def load_kernels(kernels: Iterable[Specialization], device: int, threads: int) -> Iterator[Launch]:
    """`load_kernel` for each, while threads fill the disk cache ahead of it."""
    with _loading:
        target = driver.active.get_current_target()

    def build(specialization: Specialization) -> Specialization:
        if (specialization, device) not in _loaded:
            with suppress(*_CACHE_ERRORS):
                build_launcher(compile_kernel(specialization, target))
        return specialization

    with ThreadPoolExecutor(threads or 1) as pool:
        for specialization in pool.map(build, kernels):
            yield load_kernel(specialization, device)


def _load(specialization: Specialization) -> Any:
    with suppress(*_CACHE_ERRORS):
        compiled = compile_kernel(specialization)
        if _is_intact(compiled):
            compiled[1, 1, 1]  # indexing with a grid loads the binary
            return compiled

    # Build in a temporary cache, and delete the same entries from the real one if it allows.
    cache = triton.knobs.cache.dir
    with TemporaryDirectory() as temporary, triton.knobs.cache.scope():
        triton.knobs.cache.dir = temporary
        compiled = compile_kernel(specialization)
        compiled[1, 1, 1]
        for name in os.listdir(temporary):
            shutil.rmtree(Path(cache, name), ignore_errors=True)
    return compiled


def _is_intact(compiled: Any) -> bool:
    """Checks an entry against the checksum that its first user left there, as a file's name."""
    folder, contents = cache_entry(compiled)
    checksum = folder / f"{zlib.crc32(contents):08x}.crc32"
    if known := list(folder.glob("*.crc32")):
        return checksum in known
    with suppress(OSError):
        checksum.touch()
    return True
