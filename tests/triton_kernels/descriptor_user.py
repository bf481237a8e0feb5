"""A process that launches a GEMM by TMA over the mock of libcuda, and reads its parameters."""

import ctypes
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

from tests.backends.triton.offline import DEVICES

from .mock_gpu import pretend_to_have_a_gpu, record_compiles


def main(folder, library, cached):
    os.environ["TRITON_CACHE_DIR"] = str(folder)
    cuda = pretend_to_have_a_gpu(library)
    compiles = record_compiles()
    from hybrid import GemmConfig, ops
    from hybrid.triton_kernels import loading

    maps = []

    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))
    def on_launch(params):
        ((kernel, _),) = loading._loaded.values()
        declared = re.findall(r"^\s*\.param .*gemm_kernel_param_.*", kernel.asm["ptx"], re.M)
        maps.append([params[i][:9] for i, line in enumerate(declared) if "[128]" in line])

    ctypes.c_void_p.in_dll(cuda, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value

    def multiply():
        a = torch.empty(3, 300, 80, dtype=torch.bfloat16)[..., :72]
        b = torch.empty(72, 520, dtype=torch.bfloat16).expand(3, -1, -1)
        out = ops.gemm(a, b, backend="triton", config=GemmConfig(tile_m=128, tile_n=256))
        # The address, then the shape, the strides in bytes and the box, each innermost first.
        assert maps.pop() == [
            [a.data_ptr(), 72, 300, 3, 160, 300 * 160, 64, 128, 1],
            [b.data_ptr(), 520, 72, 1, 1040, 72 * 1040, 64, 64, 1],
            [out.data_ptr(), 520, 300, 3, 1040, 300 * 1040, 64, 128, 1],
        ]

    with (
        mock.patch("hybrid._core.device.describe", return_value=DEVICES["sm_90"]),
        mock.patch.object(torch.cuda, "set_device") as bind_context,
        ThreadPoolExecutor(1) as pool,
    ):
        multiply()
        multiply()
        pool.submit(multiply).result()
    assert len(compiles) == (not cached)
    assert bind_context.call_count == 2  # once in each thread
