"""The script of a helper process, which builds CuTe kernels on several cores. It has no GPU.

Its input is pickled lists of calls, each of which leaves a file in a cache. It has nobody to tell
of a failure: the process that needs the file then makes the call itself.
"""

import os
import pickle
import signal
import sys
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from types import ModuleType


def main(parent: str, processes: str, claim: str, *paths: str) -> None:
    """`claim` is a file to delete if the parent ends first, or else empty."""
    sys.path[:] = paths
    # PyTorch takes longer to import than a kernel to build, so `hybrid/__init__.py` must not run.
    package = ModuleType("hybrid")
    package.__path__ = [str(Path(__file__).parents[1])]
    sys.modules.update(hybrid=package, torch=None)  # type: ignore[call-overload]
    # This process uses neither threads nor CUDA, so its workers can inherit its imports.
    with ProcessPoolExecutor(int(processes), get_context("fork")) as pool:
        builds: list[Future[object]] = []
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                builds += map(pool.submit, pickle.load(sys.stdin.buffer))
        while os.getppid() == int(parent):
            if not wait(builds, timeout=0.1).not_done:
                return
        with suppress(OSError):
            os.unlink(claim)  # the next process that needs these kernels finishes the job
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
