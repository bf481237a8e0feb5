"""``EMULATED_GPU=sm_80 pytest -p tests.emulator.fallback`` tests what an older GPU would run.

PyTorch reports that GPU's properties, so hybrid takes its configs and Triton writes its PTX. Only
ptxas is told the truth, and assembles that PTX for Hopper.
"""

import os

import torch

from hybrid.cute_kernels.footprint import folder

TARGETS = ("sm_80", "sm_86", "sm_89")
TARGET = os.environ["EMULATED_GPU"]
# In its usual cache, Triton would file these cubins under the older GPU's name.
CACHE = folder() / "emulator" / "triton"


class _Properties:
    def __init__(self, real, gpu):
        self._real, self.name, (self.major, self.minor) = real, gpu.name, gpu.capability
        self.multi_processor_count = gpu.sm_count
        self.shared_memory_per_block_optin = gpu.shared_memory

    def __getattr__(self, name):
        return getattr(self._real, name)


def _pretend():
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import compiler

    from tests.backends.triton.offline import DEVICES

    gpu, properties, assemble = (
        DEVICES[TARGET],
        torch.cuda.get_device_properties,
        CUDABackend.make_cubin,
    )

    def for_hopper(self, ptx, metadata, options, capability):
        assert f".target {TARGET}" in ptx
        return assemble(self, ptx, metadata, options, 90)

    torch.cuda.get_device_properties = lambda device=None: _Properties(properties(device), gpu)
    CUDABackend.make_cubin = for_hopper
    compiler.max_shared_mem = lambda device: gpu.shared_memory


if TARGET not in TARGETS or torch.cuda.get_device_capability() != (9, 0):
    raise RuntimeError(f"this needs a Hopper GPU, and EMULATED_GPU among {TARGETS}")
os.environ["TRITON_CACHE_DIR"] = str(CACHE)
_pretend()


def pytest_terminal_summary(terminalreporter):
    cached = (file.read_text() for file in CACHE.glob("*/*.ptx"))
    kernels = [ptx for ptx in cached if f".target {TARGET}" in ptx]
    counts = [sum(name in ptx for ptx in kernels) for name in (".entry", "mma.sync", "e4m3")]
    terminalreporter.write_line(
        "{}: {} kernels, {} with mma.sync, {} with FP8 instructions".format(TARGET, *counts)
    )
