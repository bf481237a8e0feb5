"""Lets Triton's real compiler, driver and launcher run with no GPU, over a mock of libcuda."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

STREAM = 0x5700


def build_library(folder):
    library, source = folder / "libcuda.so.1", Path(__file__).with_name("mock_cuda.c")
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *flags, "-o", library, source], check=True)
    return library


def pretend_to_have_a_gpu(library):
    """Lasts for the rest of the process. Returns the loaded mock."""
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    sys.setdlopenflags(os.RTLD_LAZY)  # the mock lacks the functions that are never called
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=STREAM)
    torch._C._cuda_getCurrentRawStream = lambda device: STREAM
    return ctypes.CDLL(str(library))


def record_compiles():
    """A list that gains the name of each kernel that Triton compiles, not finding it cached."""
    import triton

    names = []

    def listener(*, src, cache_hit, **details):
        if not cache_hit:
            names.append(src.name)

    triton.knobs.compilation.listener = listener
    return names
