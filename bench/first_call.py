"""How long an op's first call takes in a new process, with its disk cache cold and then warm."""

import os
from collections.abc import Iterator
from contextlib import closing
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import hybrid

from .binds import first_tokens
from .case import Case, Run
from .measure import Result, label, make_inputs, ours, preload, synchronize
from .worker import Worker

# Seconds
_LIMITS = {"cold": 5.0, "warm": 0.7}
_TRAINING_LIMITS = {"cold training step": 10.0}
_WAIT_LIMIT = 5.0  # for all of _TOKEN_COUNTS, after that step
_GIVE_UP = 4 * _WAIT_LIMIT

_TOKEN_COUNTS = [round(64 * 2 ** (i / 2)) for i in range(17)]  # up to 16,384


def _prepare(cache: str) -> None:
    os.environ.update(HYBRID_CACHE_DIR=f"{cache}/hybrid", TRITON_CACHE_DIR=f"{cache}/triton")
    del os.environ["HYBRID_COMPILE_JOBS"]  # which a worker sets
    preload()


def _timed(run: Run) -> tuple[float, Any]:
    synchronize()
    start = perf_counter()
    output = run()
    synchronize()
    return perf_counter() - start, output


def _first_call(case: Case, state: str, limit: float) -> Result:
    inputs = make_inputs(case)
    seconds, output = _timed(case.bind(ours(case), inputs))
    case.checker(inputs)(output)
    plan = hybrid.explain(ours(case), **inputs)
    name = f"{case.op.__name__} {case.name}, {state}"
    return Result(
        "compile", name, plan.backend, label(plan.config), seconds, peers={"limit": limit}
    )


def _further_token_counts(case: Case) -> Result:
    """A count's wait is how much longer its first step takes than its second."""
    name = f"{case.op.__name__} {case.name}, then {_TOKEN_COUNTS[0]} to {_TOKEN_COUNTS[-1]} tokens"
    inputs, waited, notes = make_inputs(case), 0.0, []
    for count in _TOKEN_COUNTS:
        if waited > _GIVE_UP:
            notes.append(f"the wait is longer still: it was cut off before {count} tokens")
            break
        step = case.bind(ours(case), first_tokens(inputs, count))
        waited += max(0.0, _timed(step)[0] - _timed(step)[0])
    return Result("compile", name, seconds=waited, peers={"limit": _WAIT_LIMIT}, notes=notes)


class FirstCalls:
    """New processes that share an empty cache. They import early, while others compile."""

    def __init__(self, case: Case, timeout: float) -> None:
        self._case, self._trains = case, case.op is hybrid.ops.moe
        self._limits = _TRAINING_LIMITS if self._trains else _LIMITS
        self._cache = TemporaryDirectory(ignore_cleanup_errors=True)
        self._workers = {state: Worker(timeout) for state in self._limits}

    def prepare(self) -> None:
        for worker in self._workers.values():
            worker.call(_prepare, self._cache.name)

    def measure(self) -> Iterator[Result]:
        with self._cache:
            for state, worker in self._workers.items():
                with closing(worker):
                    yield worker.call(_first_call, self._case, state, self._limits[state])
                    if self._trains:
                        yield worker.call(_further_token_counts, self._case)
