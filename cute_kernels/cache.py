"""Compiled kernels, kept in memory and on disk. Any file here may be deleted at any time."""

import hashlib
import inspect
import platform
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import cutlass
import tvm_ffi
from cutlass import cute
from cutlass.utils import HardwareInfo
from filelock import FileLock

from .dsl.private import target_baseline_cpu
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
    versions = (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__)
    identity = " ".join(map(str, (*versions, platform.machine(), sources())))
    return hashlib.sha256(identity.encode() + Path(activations).read_bytes()).digest()


def entry(variant: Variant, arch: str) -> Path:
    toolchain = _toolchain(inspect.getfile(type(variant.activation)))
    return folder() / f"{arch}-{hashlib.sha256(toolchain + repr(variant).encode()).hexdigest()}.o"


def _build(variant: Variant, arch: str, path: Path) -> None:
    """An entry is an object file followed by its SHA-256."""
    draft = path.with_suffix(".part")
    compiled = compile_kernel(variant, arch)
    target_baseline_cpu(compiled)
    compiled.export_to_c(object_file_path=str(draft), function_name=_SYMBOL)
    code = draft.read_bytes()
    draft.write_bytes(code + hashlib.sha256(code).digest())
    draft.replace(path)


def _open(path: Path) -> Any:
    return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[_SYMBOL]


def _read(path: Path) -> Any:
    """None if the entry is missing or damaged. The loader would crash on a damaged one."""
    try:
        data = path.read_bytes()
        intact = hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]
        return _open(path) if intact else None
    except (OSError, cutlass.DSLRuntimeError):  # the loader's, if the file has gone meanwhile
        return None


def _fetch(variant: Variant, arch: str) -> Any:
    path = entry(variant, arch)
    if function := _read(path):
        return function
    # Of many processes, one compiles. The system frees the lock if that one is killed.
    with suppress(OSError), FileLock(path.with_suffix(".lock")):
        if function := _read(path):
            return function
        _build(variant, arch, path)
    if function := _read(path):
        return function
    with tempfile.TemporaryDirectory() as scratch:  # the folder is read-only, full or being emptied
        _build(variant, arch, Path(scratch, path.name))
        return _open(Path(scratch, path.name))


def _load(variant: Variant, arch: str) -> None:
    with _compiler:
        if (variant, arch) not in _loaded:
            _loaded[variant, arch] = _fetch(variant, arch)


def write_ptx(variant: Variant, arch: str, folder: Path) -> None:
    """Compiles the kernel again, unless `folder` has its PTX."""
    path, shape = entry(variant, arch), f"{variant.tile_m}x{variant.tile_n}x{variant.tile_k}"
    ptx = folder / f"{variant.epilogue}-{variant.grouping}-{shape}-{path.stem[:20]}.ptx"
    with FileLock(path.with_suffix(".lock")), tempfile.TemporaryDirectory() as scratch:
        if not ptx.exists():
            compile_kernel(variant, arch, f"--keep-ptx --dump-dir {scratch}")
            (dumped,) = Path(scratch).glob("*.ptx")
            ptx.write_text(f"// {variant}\n{dumped.read_text().rstrip(chr(0))}")


@cache
def resident_clusters(device: int, size: int) -> int:
    """How many clusters run at once if each CTA fills an SM. `device`'s context must be current."""
    with _compiler:  # the driver answers for a kernel, which the DSL builds
        return int(HardwareInfo(device).get_max_active_clusters(size))


def load_kernel(variant: Variant, arch: str) -> Any:
    """The function that `launch.compile_kernel` describes. Needs no GPU.

    Any thread may call that function: the DSL's runtime loads its cubin once, under a lock.
    """
    if (variant, arch) in _loaded:
        return _loaded[variant, arch]
    if threading.current_thread() is threading.main_thread():
        # A KeyboardInterrupt inside one of the compiler's callbacks would abort the process.
        # Signals reach only the main thread, so Ctrl-C takes effect once the worker is done.
        with ThreadPoolExecutor(1) as worker:
            worker.submit(_load, variant, arch).result()
    else:
        _load(variant, arch)
    return _loaded[variant, arch]
