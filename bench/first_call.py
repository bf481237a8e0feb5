"""How long an op's first call takes in a new process, with its disk cache cold and then warm."""

import os
from collections.abc import Iterator
from contextlib import closing
from tempfile import TemporaryDirectory
from time import perf_counter

import hybrid

from .case import Case
from .measure import Result, label, make_inputs, ours, preload, synchronize
from .worker import Worker

LIMITS = {"cold": 5.0, "warm": 0.1}  # seconds


def _prepare(cache: str) -> None:
    os.environ.update(HYBRID_CACHE_DIR=f"{cache}/hybrid", TRITON_CACHE_DIR=f"{cache}/triton")
    preload()


def _first_call(case: Case, state: str) -> Result:
    inputs = make_inputs(case)
    synchronize()
    start = perf_counter()
    output = ours(case)(**inputs)
    synchronize()
    seconds = perf_counter() - start
    case.checker(inputs)(output)
    plan = hybrid.explain(ours(case), **inputs)
    name, limit = f"{case.op.__name__} {case.name}, {state}", {"limit": LIMITS[state]}
    return Result("compile", name, plan.backend, label(plan.config), seconds, peers=limit)


class FirstCalls:
    """Two new processes that share an empty cache. They import early, while others compile."""

    def __init__(self, timeout: float) -> None:
        self._cache = TemporaryDirectory()
        self._workers = {state: Worker(timeout) for state in LIMITS}

    def prepare(self) -> None:
        for worker in self._workers.values():
            worker.call(_prepare, self._cache.name)

    def measure(self, case: Case) -> Iterator[Result]:
        with self._cache:
            for state, worker in self._workers.items():
                with closing(worker):
                    yield worker.call(_first_call, case, state)
