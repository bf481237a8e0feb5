"""Makes `cute_sm100` available on Hopper, with each of its kernels emulated."""

import contextlib
import threading
from functools import cache, partial
from pathlib import Path
from unittest import mock

from hybrid._backends import cute
from hybrid._backends.cute import launch
from hybrid._core.architectures import ARCHITECTURES
from hybrid.cute_kernels import cache as kernel_cache
from hybrid.cute_kernels.launch import compile_kernel

from . import build, hopper

ARCH = "sm_100a"
_compiler = threading.Lock()


def kernel(variant):
    """Compiled as for a real Blackwell GPU."""

    def make(path):
        build.Kernel.of(partial(compile_kernel, variant, ARCH)).save(path)

    key = kernel_cache.entry(variant, ARCH).name + Path(build.__file__).read_text()
    return build.Kernel.parse(build.cached("hybrid", key, make))


@cache
def _load(variant, plant):
    return hopper.load(plant(kernel(variant)) if plant else kernel(variant))


@contextlib.contextmanager
def emulating(plant=None):
    """`plant`, one of `faults`, changes each kernel that a new launch plan loads."""

    def load_kernel(variant, arch):
        if arch != ARCH:
            return kernel_cache.load_kernel(variant, arch)
        with _compiler:
            return _load(variant, plant)

    def target(backend, device, real=cute.target):
        return ARCHITECTURES[ARCH] if backend == "cute_sm100" else real(backend, device)

    with (
        mock.patch.object(cute, "target", target),
        mock.patch.object(launch, "load_kernel", load_kernel),
    ):
        yield
