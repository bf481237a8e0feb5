"""quack's SM100 GEMMs, which are known to work on Blackwell, compiled from the installed package.

quack patches the DSL and reads its target on import, so each one compiles in a process of its own.
"""

import os
import sys
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from .build import Kernel, cached, run

# Ragged in M and N, with more K blocks than any of these kernels has stages.
M, N = 592, 400
K_BYTES = 1536
BITS = {"BFloat16": 16, "Float16": 16, "Float8E4M3FN": 8, "Float8E5M2": 8, "Float4E2M1FN": 4}


class Gemm(NamedTuple):
    """D (M, N) = A (M, K) @ B (N, K).T in fp32. Types go by their names in the DSL."""

    values: str
    tile: tuple[int, int] = (128, 128)
    cluster: tuple[int, int] = (1, 1)
    k_major: tuple[bool, bool] = (True, True)
    scales: str | None = None
    block: int | None = None
    launch_control: bool = False

    @property
    def k(self):
        return K_BYTES * 8 // BITS[self.values]


_BF16, _E4M3, _FP4 = "BFloat16", "Float8E4M3FN", "Float4E2M1FN"
_MX = {"scales": "Float8E8M0FNU", "block": 32}
_NV = {"scales": _E4M3, "block": 16}
GEMMS = {
    "bf16": Gemm(_BF16),
    "fp16-mn-major-multicast": Gemm("Float16", (128, 256), (1, 2), (False, False)),
    "bf16-64-byte-swizzle": Gemm(_BF16, (128, 96), k_major=(True, False)),
    "e5m2-mn-major": Gemm("Float8E5M2", k_major=(False, False)),
    "mxfp8": Gemm(_E4M3, **_MX),
    "mxfp8-192": Gemm(_E4M3, (128, 192), **_MX),
    "mxfp4": Gemm(_FP4, **_MX),
    "nvfp4": Gemm(_FP4, (128, 256), **_NV),
    "pair-bf16": Gemm(_BF16, (256, 256), (2, 1)),
    "pair-bf16-mn-major-multicast": Gemm(_BF16, (256, 128), (2, 2), (False, False)),
    "pair-bf16-launch-control": Gemm(_BF16, (256, 64), (2, 1), launch_control=True),
    "pair-e4m3": Gemm(_E4M3, (256, 128), (2, 1)),
    "pair-mxfp8": Gemm(_E4M3, (256, 256), (2, 1), **_MX),
    "pair-mxfp4": Gemm(_FP4, (256, 128), (2, 1), **_MX),
    "pair-nvfp4": Gemm(_FP4, (256, 256), (2, 1), **_NV),
}


def kernel(name):
    """Its function takes the addresses of A, B, D and both scales, a cluster count and a stream."""
    environment = {"CUTE_DSL_ARCH": "sm_100a", "QUACK_ARCH": "100", "CUDA_VISIBLE_DEVICES": ""}
    here = Path(__file__)

    def make(path):
        command = (sys.executable, "-m", __name__, name, path.absolute())
        run(*command, env=os.environ | environment, cwd=here.parents[2])

    key = [version("quack-kernels"), version("nvidia-cutlass-dsl"), here.read_text()]
    key.append(here.with_name("build.py").read_text())
    return Kernel.parse(cached(f"quack-{name}", "".join(key), make))


def _compile(gemm, options):
    import cutlass
    from cutlass import Float32, Int32, Int64, cute
    from quack.gemm_default_epi import GemmDefaultSm100
    from quack.tile_scheduler import TileSchedulerOptions

    m, n, k = M, N, gemm.k
    peer = GemmDefaultSm100(
        Float32,
        getattr(cutlass, gemm.values),
        gemm.tile,
        (*gemm.cluster, 1),
        sf_vec_size=gemm.block,
        use_clc_persistence=gemm.launch_control,
    )

    def tensor(address, dtype, shape, stride):
        start = cute.make_ptr(
            getattr(cutlass, dtype), address, cutlass.AddressSpace.gmem, assumed_align=16
        )
        return cute.make_tensor(start, cute.make_layout(shape, stride=stride))

    def matrix(address, dtype, rows, cols, row_major):
        stride = (cols, 1) if row_major else (1, rows)
        return tensor(address, dtype, (1, rows, cols), (rows * cols, *stride))

    def scales(address, rows):
        if not gemm.scales:
            return None
        down, across = -(-rows // 128), k // gemm.block // 4
        stride = (down * across * 512, across * 512, 512, 16, 4, 1)
        return tensor(address, gemm.scales, (1, down, across, 32, 4, 4), stride)

    @cute.jit(preprocess=False)
    def launch(a: Int64, b: Int64, d: Int64, sa: Int64, sb: Int64, clusters: Int32, stream):
        peer(
            matrix(a, gemm.values, m, k, gemm.k_major[0]),
            matrix(b, gemm.values, n, k, gemm.k_major[1]),
            matrix(d, "Float32", m, n, True),
            None,
            peer.EpilogueArguments(),
            TileSchedulerOptions(max_active_clusters=clusters),
            None,
            stream,
            scales(sa, m),
            scales(sb, n),
        )

    def in_words(make_atom, operation, source, *rest, internal_type):
        """Hopper's TMA has no 4-bit type. The same bytes travel as 16-bit words."""
        words = cutlass.Int16 if source.element_type.width == 4 else internal_type
        return make_atom(operation, source, *rest, internal_type=words)

    atoms = ("make_tiled_tma_atom_A", "make_tiled_tma_atom_B")
    patches = {name: partial(in_words, getattr(cute.nvgpu, name)) for name in atoms}
    with mock.patch.multiple(cute.nvgpu, **patches):
        arguments = *[Int64(0)] * 5, Int32(1), cute.runtime.make_fake_stream()
        return cute.compile(launch, *arguments, options=f"--enable-tvm-ffi {options}")


if __name__ == "__main__":
    Kernel.of(partial(_compile, GEMMS[sys.argv[1]])).save(sys.argv[2])
