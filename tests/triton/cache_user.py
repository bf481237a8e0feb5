"""A process that launches one Triton kernel through the cache.

With no GPU, Triton's real compiler, driver and launch stub run over a libcuda that is a mock.
"""

import ctypes
import os
import signal
import sys
import zlib

import torch


def die_before_publishing():
    replace = os.replace

    def replace_or_die(draft, path):
        if path.endswith("hybrid.kernel"):
            os.kill(os.getpid(), signal.SIGKILL)
        replace(draft, path)

    os.replace = replace_or_die


def upgrade_triton():
    import triton

    triton.__version__ += ".1"


def pretend_to_have_a_gpu(library):
    os.environ["TRITON_LIBCUDA_PATH"] = str(library.parent)
    sys.setdlopenflags(os.RTLD_LAZY)  # the mock lacks the functions that are never called
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    return ctypes.CDLL(str(library))


def main(folder, library, checksum, builds, prepare):
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    mock = library and pretend_to_have_a_gpu(library)
    import triton
    from triton.runtime.cache import triton_key

    from hybrid.backends.triton_light import cu_seqlens
    from hybrid.triton_kernels import launch

    built, real = [], triton.compile

    def counted(source, options):
        built.append(real(source, options=options))
        with builds.get_lock():
            builds.value += 1
        return built[-1]

    triton.compile = counted
    if prepare:
        prepare()
    offsets = cu_seqlens(torch.tensor([3, 0, 4], device="cpu" if mock else "cuda"))

    assert triton.knobs.cache.dir == os.environ["TRITON_CACHE_DIR"] == str(folder)
    if not built:  # the two slow steps of Triton's own warm start
        assert triton_key.cache_info().misses == 0
        assert "triton.experimental.gluon" not in sys.modules
    if not mock:
        assert offsets.tolist() == [0, 3, 3, 7]
        return
    (kernel,) = launch._compiled.values()
    image = ctypes.string_at(ctypes.c_void_p.in_dll(mock, "loaded_image"), len(kernel.kernel))
    assert ctypes.c_int.in_dll(mock, "launches").value == 1
    assert all(image == fresh.kernel for fresh in built)
    with checksum.get_lock():  # every process must load the same binary
        checksum.value = checksum.value or zlib.crc32(image)
        assert checksum.value == zlib.crc32(image)
