"""What `test_launch.py` does over the mock of libcuda, each scenario in a process of its own."""

import ctypes
import gc
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from hybrid.triton_kernels.launch import Launcher, multiple

from .mock_gpu import STREAM, pretend_to_have_a_gpu, record_compiles

BLOCK = 16
OUT_OF_MEMORY = 2  # CUDA's error code


class Line(NamedTuple):
    start: int
    slope: float


@triton.jit
def fill_kernel(out, count, line, step, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, (line.start // 2 + i * step) * line.slope, i < count)


class Driver:
    """Records the launches of `fill_kernel` that reach the mock."""

    def __init__(self, library):
        self.cuda, self.launches = pretend_to_have_a_gpu(library), []
        self._on_launch = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p))(self._record)
        self._set("on_launch", self._on_launch)

    def _set(self, name, callback):
        ctypes.c_void_p.in_dll(self.cuda, name).value = ctypes.cast(callback, ctypes.c_void_p).value

    def _record(self, params):
        types = (ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32, ctypes.c_float, ctypes.c_int32)
        self.launches.append([kind.from_address(params[i]).value for i, kind in enumerate(types)])

    @contextmanager
    def on_load(self, function):
        callback = ctypes.CFUNCTYPE(ctypes.c_int)(function)
        self._set("on_load", callback)
        yield
        self._set("on_load", None)

    def check(self, launch, count=37, start=7):
        """Launches once, and checks all that the driver was given."""
        out, programs = torch.empty(64), triton.cdiv(count, BLOCK)
        launch(programs, out, count, Line(start, 0.5))
        assert self.launches.pop() == [out.data_ptr(), count, start, 0.5, 3]
        assert list((ctypes.c_uint32 * 3).in_dll(self.cuda, "launched_grid")) == [programs, 1, 1]
        assert ctypes.c_void_p.in_dll(self.cuda, "launched_stream").value == STREAM


def launcher(block=BLOCK, **options):
    return Launcher(fill_kernel, None, 3, block, **options)


def one_kernel_serves_every_size(driver):
    compiles, launch = record_compiles(), launcher()
    launch(0, torch.empty(1), 0, Line(0, 0.5))
    assert not compiles and not driver.launches
    for count, start in ((1, 1), (32, 16), (37, -7)):
        driver.check(launch, count, start)
    driver.check(launcher())
    assert len(compiles) == 1

    for count, promised in ((32, False), (multiple(32, 16), True)):
        kernel = launch.compile(2, torch.empty(64), count, Line(16, 0.5))
        assert kernel.asm["ttir"].count("i32 {tt.divisibility = 16") == promised


def no_tensor_outlives_a_call(driver):
    def call(launch, error=()):
        """A weak reference to a tensor that only this frame and the launch have held."""
        out = torch.empty(64)
        try:
            launch(1, out, 5, Line(0, 0.5))
            assert not error
        except error:
            pass
        return weakref.ref(out)

    gc.disable()
    assert call(launcher())() is None  # starts Triton's driver, and compiles
    assert call(launcher())() is None  # finds the loaded kernel
    assert call(launcher(3), triton.CompilationError)() is None  # not a power of two
    assert call(launcher(num_warps=64), triton.TritonError)() is None  # too many threads
    with driver.on_load(lambda: OUT_OF_MEMORY):
        assert call(launcher(32), RuntimeError)() is None
    assert call(launcher(32))() is None  # reads the disk cache
    for path in Path(triton.knobs.cache.dir).glob("*/*.json"):
        path.write_bytes(b"")
    with mock.patch.dict("hybrid.triton_kernels.loading._loaded", clear=True):
        assert call(launcher(32))() is None  # finds it damaged


def threads_make_first_calls_at_once(driver):
    compiles, loads, shared, barrier = record_compiles(), [], launcher(), threading.Barrier(8)

    def slow_load():
        loads.append(time.sleep(0.3))
        return 0

    def call(i):
        barrier.wait()
        (shared if i % 2 else launcher())(1, torch.empty(64), i, Line(0, 0.5))

    with driver.on_load(slow_load), ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(8)))
    assert sorted(launch[1] for launch in driver.launches) == list(range(8))
    assert len(compiles) == len(loads) == 1


def a_retry_works(driver):
    from triton.backends.nvidia.compiler import CUDABackend

    def ctrl_c(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)

    def fails_once(block, error, fault, match=None):
        launch = launcher(block)
        with fault, pytest.raises(error, match=match):
            driver.check(launch)
        assert not driver.launches
        # From another thread, which would wait for ever if a lock were still held.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(driver.check, launch).result()

    fails_once(1, KeyboardInterrupt, mock.patch("subprocess.check_call", ctrl_c))  # the C compiler
    fails_once(2, KeyboardInterrupt, mock.patch.object(CUDABackend, "make_cubin", ctrl_c))
    fails_once(4, MemoryError, mock.patch.object(CUDABackend, "make_llir", side_effect=MemoryError))
    utils = triton.runtime.driver.active.utils
    fails_once(8, KeyboardInterrupt, mock.patch.object(utils, "load_binary", ctrl_c))
    fails_once(16, RuntimeError, driver.on_load(lambda: OUT_OF_MEMORY), "out of memory")


def the_python_launcher_is_skipped(driver):
    launch = launcher()
    driver.check(launch)
    python_launcher = triton.runtime.driver.active.launcher_cls
    with mock.patch.object(python_launcher, "__call__", side_effect=AssertionError):
        driver.check(launch, 5)


def a_change_upstream_costs_only_speed(driver):
    from triton.compiler import CompiledKernel

    from hybrid.triton_kernels import internals

    active = triton.runtime.driver.active
    original, calls = active.launcher_cls, []

    class Renamed:
        """Has no `launch`."""

        def __init__(self, *arguments):
            self.inner = original(*arguments)

        def __call__(self, *arguments):
            calls.append(self.inner(*arguments))

    class Reordered(Renamed):
        """Has a `launch` that takes the stream first."""

        def launch(self, stream, x, y, z, *others):
            super().__call__(x, y, z, stream, *others)

        def __call__(self, x, y, z, stream, *others):
            self.launch(stream, x, y, z, *others)

    for block, changed in ((2, Renamed), (4, Reordered)):
        with mock.patch.object(active, "launcher_cls", changed):
            driver.check(launcher(block))
    assert len(calls) == 2

    # Each attribute in turn is hidden from `internals`, but not from Triton itself.
    names = ("run", "function", "packed_metadata", "metadata_group", "kernel", "metadata")
    for i, hidden in enumerate(names):
        asked = []

        def lookup(self, name, hidden=hidden, asked=asked):
            if name == hidden and sys._getframe(1).f_globals is vars(internals):
                asked.append(name)
                raise AttributeError(name)
            return object.__getattribute__(self, name)

        with mock.patch.object(CompiledKernel, "__getattribute__", lookup):
            driver.check(launcher(8 << i))
        assert asked


SCENARIOS = {
    scenario.__name__: scenario
    for scenario in (
        one_kernel_serves_every_size,
        no_tensor_outlives_a_call,
        threads_make_first_calls_at_once,
        a_retry_works,
        the_python_launcher_is_skipped,
        a_change_upstream_costs_only_speed,
    )
}


def main(scenario, library):
    SCENARIOS[scenario](Driver(library))
