"""Compiled kernels, as entries of our own in Triton's cache folder. Any may be deleted.

Triton's own lookup first hashes its whole compiler, which takes a third of a second in every
process. It also trusts what it finds, and needs a folder that it can write.
"""

import hashlib
import os
import pickle
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import triton
from triton import knobs
from triton._C import libtriton
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

T = TypeVar("T")

_ENTRY = "hybrid.kernel"  # compressed, which also gives it a checksum
_redirecting = threading.RLock()


def _in_scratch(work: Callable[[], T]) -> T:
    with _redirecting, TemporaryDirectory() as scratch, knobs.cache.scope():
        knobs.cache.dir = scratch
        return work()


def even_if_read_only(work: Callable[[], T]) -> T:
    """For what has Triton build something: its driver, or a kernel's launch stub."""
    try:
        return work()
    except OSError:
        return _in_scratch(work)


def _key(source: ASTSource, options: dict[str, Any]) -> str:
    backend = make_backend(driver.active.get_current_target())
    compiler = os.stat(libtriton.__file__)
    toolchain = (triton.__version__, compiler.st_size, compiler.st_mtime, backend.hash())
    switches = sorted(libtriton.get_cache_invalidating_env_vars().items())
    kernel = (source.hash(), backend.parse_options(dict(options)).hash())
    return hashlib.sha256(repr((toolchain, switches, kernel)).encode()).hexdigest()


def _build(source: ASTSource, options: dict[str, Any]) -> bytes:
    kernel = triton.compile(source, options=options)
    files = {name: Path(path).read_bytes() for name, path in kernel.metadata_group.items()}
    return zlib.compress(pickle.dumps((kernel.hash, files)), level=1)


def _open(source: ASTSource, entry: bytes) -> CompiledKernel:
    identity, files = pickle.loads(zlib.decompress(entry))
    with TemporaryDirectory() as folder:
        paths = {name: os.path.join(folder, name) for name in files}
        for name, path in paths.items():
            Path(path).write_bytes(files[name])
        return CompiledKernel(source, paths, identity)


def load_kernel(source: ASTSource, options: dict[str, Any]) -> CompiledKernel:
    """What `triton.compile` gives for the current device."""
    key = _key(source, options)
    try:
        path = get_cache_manager(key).get_file(_ENTRY)
        if path and not knobs.compilation.always_compile:
            return _open(source, Path(path).read_bytes())
        entry = _build(source, options)
    except (OSError, ValueError, zlib.error):  # read-only, or damaged: Triton's entry may be too
        entry = _in_scratch(lambda: _build(source, options))
    with suppress(OSError):
        get_cache_manager(key).put(entry, _ENTRY)
    return _open(source, entry)
