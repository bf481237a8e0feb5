"""Compiled kernels, kept in memory and on disk. Any file here may be deleted at any time."""

import hashlib
import inspect
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

import cutlass
import tvm_ffi
from cutlass import cute
from filelock import FileLock

from .footprint import folder, sources
from .launch import compile_kernel
from .variant import Variant

_SYMBOL = "hybrid_launch"
_DIGEST_BYTES = 32
_compiler = threading.Lock()  # the DSL's compiler is not thread-safe
_loaded: dict[tuple[Variant, str], Any] = {}


@cache
def _toolchain(activations: str) -> bytes:
    """Identifies all that shapes a kernel, other than its variant."""
    digest = hashlib.sha256(
        f"{cutlass.__version__} {cutlass.CUDA_VERSION} {tvm_ffi.__version__}".encode()
    )
    digest.update(sources().encode() + Path(activations).read_bytes())
    return digest.digest()


def entry(variant: Variant, arch: str) -> Path:
    toolchain = _toolchain(inspect.getfile(variant.activation.function))
    return folder() / f"{arch}-{hashlib.sha256(toolchain + repr(variant).encode()).hexdigest()}.o"


def _intact(path: Path) -> bool:
    """An entry is an object file followed by its SHA-256. The loader would crash on a bad one."""
    data = path.read_bytes() if path.exists() else b""
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


def _build(variant: Variant, arch: str, path: Path) -> None:
    draft = path.with_suffix(".part")
    compile_kernel(variant, arch).export_to_c(object_file_path=str(draft), function_name=_SYMBOL)
    code = draft.read_bytes()
    draft.write_bytes(code + hashlib.sha256(code).digest())
    draft.replace(path)


def _open(path: Path) -> Any:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def _fetch(variant: Variant, arch: str) -> Any:
    path = entry(variant, arch)
    try:
        if not _intact(path):
            # Of many processes, one compiles. The system frees the lock if that one is killed.
            with FileLock(path.with_suffix(".lock")):
                if not _intact(path):
                    _build(variant, arch, path)
        return _open(path)
    except OSError:  # the folder is read-only or full
        with tempfile.TemporaryDirectory() as scratch:
            _build(variant, arch, Path(scratch, path.name))
            return _open(Path(scratch, path.name))


def load_kernel(variant: Variant, arch: str) -> Any:
    """The function that `launch.compile_kernel` describes. Needs no GPU."""
    if (variant, arch) not in _loaded:
        with _compiler:
            if (variant, arch) not in _loaded:
                _loaded[variant, arch] = _fetch(variant, arch)
    return _loaded[variant, arch]
