"""A process that launches one Triton kernel through the cache, on a GPU or else on the mock."""

import ctypes
import os
import pkgutil
import random
import signal
import zlib
from functools import partial

import torch

from tests.processes import obey_permissions

from .mock_gpu import pretend_to_have_a_gpu, record_compiles


def die_before_publishing():
    """Is killed with the binary written, and the entry's metadata not yet in place."""
    replace = os.replace

    def replace_or_die(draft, path):
        if path.endswith(".json"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(draft, path)

    os.replace = replace_or_die


def lose_home():
    """As for a service account, whose home neither exists nor can be made."""
    home = os.environ.pop("TRITON_CACHE_DIR")
    os.mkdir(home, 0o555)
    os.environ["HOME"] = f"{home}/nonexistent"
    os.environ.pop("TRITON_HOME", None)
    obey_permissions()


def upgrade_triton():
    from triton.runtime import cache

    cache.__version__ += ".1"


def plan_every_kernel(seed, keys):
    """Plans them in a random order, and reports their cache keys."""
    import triton

    from hybrid import triton_kernels
    from hybrid._backends.triton.activations import ACTIVATIONS
    from hybrid.triton_kernels.launch import Launcher

    modules = pkgutil.walk_packages(triton_kernels.__path__, f"{triton_kernels.__name__}.")
    steps = {
        name: lambda kernel=kernel: Launcher(kernel, None).kernel
        for module in modules
        for name, kernel in vars(pkgutil.resolve_name(module.name)).items()
        if name.endswith("_kernel") and isinstance(kernel, triton.JITFunction)
    }
    steps |= {name: partial(ACTIVATIONS.__getitem__, name) for name in ("swiglu", "gelu_tanh")}
    order = random.Random(seed).sample(sorted(steps), len(steps))
    keys.put({name: steps[name]().cache_key for name in order})


def main(folder, library, checksum, builds, prepare):
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    mock = library and pretend_to_have_a_gpu(library)
    if prepare:
        prepare()
    import triton

    from hybrid._backends.triton.routing import cu_seqlens
    from hybrid.triton_kernels import loading

    compiles = record_compiles()
    settings = (triton.knobs.cache.dir, os.getenv("TRITON_CACHE_DIR"))
    offsets = cu_seqlens(torch.tensor([3, 0, 4], device="cpu" if mock else "cuda"))

    assert (triton.knobs.cache.dir, os.getenv("TRITON_CACHE_DIR")) == settings
    with builds.get_lock():
        builds.value += len(compiles)
    if not mock:
        assert offsets.tolist() == [0, 3, 3, 7]
        return
    ((kernel, _),) = loading._loaded.values()
    image = ctypes.string_at(ctypes.c_void_p.in_dll(mock, "loaded_image"), len(kernel.kernel))
    assert ctypes.c_int.in_dll(mock, "launches").value == 1
    with checksum.get_lock():  # every process must load the same binary
        checksum.value = checksum.value or zlib.crc32(image)
        assert checksum.value == zlib.crc32(image)
