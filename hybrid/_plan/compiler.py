"""Finds the kernels of calls that have not been made yet, and builds them in parallel.

A dry run is an op's own code on meta tensors, in which each launch only notes its kernel.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybrid._core.device import NeededKernels, dry_run
from hybrid._core.problem import TMA_ALIGNMENT
from hybrid.cute_kernels.footprint import folder
from hybrid.cute_kernels.variant import Variant

Task = Callable[[], Any]  # pickles, and leaves a file that makes a second call quick


class Metadata(NamedTuple):
    """All of a tensor that a plan depends on. `offset` is from a 16-byte boundary."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, t: Tensor) -> "Metadata":
        offset = t.data_ptr() % TMA_ALIGNMENT // t.itemsize
        return cls(tuple(t.shape), t.stride(), offset, t.dtype, t.requires_grad)

    def rowless(self) -> "Metadata":
        """What it shares with contiguous tensors that have any number of rows."""
        shape = (0, *self.shape[1:])
        return self._replace(shape=shape, strides=torch.empty(shape).stride(), offset=0)

    def tensor(self, rows: int | None = None) -> Tensor:
        """A meta tensor."""
        shape = self.shape if rows is None else (rows, *self.shape[1:])
        memory = torch.empty(2**48, dtype=self.dtype, device="meta")
        view = memory.as_strided(shape, self.strides, self.offset)
        return view.detach().requires_grad_(self.requires_grad)


@contextmanager
def running_dry(run: NeededKernels) -> Iterator[None]:
    """In this thread, ops are planned for `run.device`, and add their kernels to `run`."""
    from hybrid.triton_kernels.launch import noted

    tokens = dry_run.set(run), noted.set(run.triton_kernels)
    try:
        with torch.no_grad():
            yield
    finally:
        dry_run.reset(tokens[0])
        noted.reset(tokens[1])


def cute_tasks(variants: Iterable[Variant], arch: str) -> list[Task]:
    """For those that the disk cache lacks."""
    from hybrid.cute_kernels.cache import entry, load_kernel

    return [partial(load_kernel, v, arch) for v in variants if not entry(v, arch).exists()]


class Helper:
    """A process that runs tasks on several cores, and ends with this one at the latest.

    It is a new interpreter, which neither forks this process nor runs its script again.
    """

    def __init__(self, arch: str, processes: int, claim: Path | str = "") -> None:
        script = Path(__file__).with_name("compile_helper.py")
        # CUDA's driver crashes in the child of a process that has initialised it, even with no GPU.
        # The DSL would do that to learn the architecture.
        settings = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": arch}
        self._process: Any = subprocess.Popen(
            [sys.executable, *map(str, (script, os.getpid(), processes, claim, *sys.path))],
            env=os.environ | settings | {"HYBRID_CACHE_DIR": str(folder().absolute())},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that it can be ended together with its workers
        )

    def submit(self, tasks: list[Task]) -> None:
        with suppress(OSError):  # it has died
            pickle.dump(tasks, self._process.stdin)
            self._process.stdin.flush()

    def detach(self) -> None:
        """Leaves it to finish."""
        Thread(target=self._process.communicate, daemon=True).start()

    def kill(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()


@contextmanager
def helped(tasks: list[Task], arch: str, processes: int) -> Iterator[None]:
    """Runs `tasks` in a helper during the block, which should then call each of them itself."""
    if min(processes, len(tasks)) < 2:
        yield
        return
    helper = Helper(arch, min(processes, len(tasks)))
    try:
        helper.submit(tasks)
        yield
    finally:
        helper.kill()
