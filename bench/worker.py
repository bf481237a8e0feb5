"""A process that runs functions for us, and is replaced when one hangs or faults the GPU."""

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from .failures import gpu_is_usable, summary


class Failed(Exception):
    """The function raised. The message sums up its exception."""


class Lost(Failed):
    """The function hung, crashed the process or faulted the GPU."""


class Hung(Lost):
    """The function did not return in time."""


def _serve(connection: Connection) -> None:
    multiprocessing.current_process().daemon = False  # or a compiler could start no processes
    os.environ["HYBRID_COMPILE_JOBS"] = "0"  # builds in the background would disturb timings
    while True:
        function, args = connection.recv()
        try:
            connection.send(function(*args))
        except Exception as error:
            connection.send((Failed if gpu_is_usable() else Lost)(summary(error)))


class Worker:
    """Starts its process on first use."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._process: Any = None

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        if self._process is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self._connection, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
            self._process.start()
            theirs.close()
        try:
            self._connection.send((function, args))
            answered = self._connection.poll(self._timeout)
            answer = self._connection.recv() if answered else Hung(f"hung for {self._timeout:g} s")
        except (EOFError, ConnectionError):
            answer = Lost("the process died")
        if isinstance(answer, Lost):
            self.close()
        if isinstance(answer, Failed):
            raise answer
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
