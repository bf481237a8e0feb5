"""A process that loads one kernel through the cache, from a private copy of the kernels' source.

To be quick, it compiles a tiny host function in place of a GEMM. Everything from the compiler's
output onwards is real.
"""

import os
import signal
import sys
import time
from pathlib import Path

import cutlass
import numpy as np
from cutlass import cute

ACTIVATION = """
class Identity:
    def function(x): return x
    def __repr__(self): return "identity"
"""


def die_before_publishing():
    Path.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def upgrade_the_dsl():
    cutlass.__version__ += ".1"


def lose_the_home_folder():
    del os.environ["HYBRID_CACHE_DIR"]
    os.path.expanduser = lambda path: path  # as it does for a user with no passwd entry or HOME


def delete_an_entry_as_it_is_loaded():
    real = cute.runtime.load_module

    def load_module(path, **options):
        cute.runtime.load_module = real
        os.remove(path)
        return real(path, **options)

    cute.runtime.load_module = load_module


def main(source, folder, compiles, prepare, delay):
    sys.path.insert(0, str(source))
    os.environ["HYBRID_CACHE_DIR"] = str(folder)
    from activation import Identity

    from cute_kernels import cache
    from cute_kernels.operands import Operands, Storage
    from cute_kernels.variant import Variant

    assert Path(cache.__file__).is_relative_to(source)
    result = np.zeros(1, np.int32)

    @cute.jit(preprocess=False)
    def stand_in(out):
        out[0] = 7

    def compile_kernel(variant, arch):
        with compiles.get_lock():
            compiles.value += 1
        time.sleep(delay)
        out = cute.runtime.from_dlpack(result, enable_tvm_ffi=True)
        return cute.compile(stand_in, out, options=f"--enable-tvm-ffi --gpu-arch {arch}")

    cache.compile_kernel = compile_kernel
    if prepare:
        prepare()
    half = Storage("bfloat16", True)
    cache.load_kernel(Variant(Operands(half, half, half), Identity()), "sm_90a")(result)
    assert result[0] == 7
