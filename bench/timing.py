"""Times contenders against each other: interleaved, in rotating order, from a cold L2."""

import gc
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from .case import DEVICE, GPU, Run

_MAX_ROUNDS = 200
_FLUSH_SECONDS = 80e-6  # at least
_ENQUEUE_SECONDS = 60e-6  # at most, for a flush and two events
_CYCLES_PER_SECOND = 2e9


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median
    starved: float = 0.0  # the share of samples that the GPU began before the host had queued them


def _turns(names: list[str], rounds: int) -> Iterator[str]:
    """Rotates the order, and reverses it too, since a kernel inherits its predecessor's clocks."""
    for i in range(rounds):
        start = i % len(names)
        yield from (names[start:] + names[:start])[:: -1 if i % 2 else 1]


@cache
def _flush_buffer() -> Tensor:
    return torch.randn(2**26, device=DEVICE)


def _probe(run: Run) -> tuple[float, float]:
    """Roughly, (the host's time, the device's) for one call."""
    torch.cuda.synchronize()
    start = perf_counter()
    run()
    queued = perf_counter()
    torch.cuda.synchronize()
    return queued - start, perf_counter() - queued


def _on_device(runs: Mapping[str, Run], seconds: float, min_rounds: int) -> dict[str, Timing]:
    probes = {name: _probe(run) for name, run in runs.items()}
    # Where the host is slower than the device, the device waits outside the timed region instead.
    waits = {
        name: max(0.0, 1.5 * (host + _ENQUEUE_SECONDS) - device - _FLUSH_SECONDS)
        for name, (host, device) in probes.items()
    }
    per_round = sum(sum(probes[name]) + waits[name] + _FLUSH_SECONDS for name in runs)
    rounds = max(min_rounds, min(_MAX_ROUNDS, int(seconds / per_round)))
    samples: dict[str, list] = {name: [] for name in runs}
    flush = _flush_buffer()
    head_start = 2e-3 + max(host for host, _ in probes.values())
    torch.cuda._sleep(int(head_start * _CYCLES_PER_SECOND))
    for name in _turns(list(runs), rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if waits[name]:
            torch.cuda._sleep(int(waits[name] * _CYCLES_PER_SECOND))
        flush.sum()  # by reading: a write would leave dirty lines for the contender to evict
        start.record()
        runs[name]()
        end.record()
        samples[name].append((start, end, start.query()))
    torch.cuda.synchronize()
    return {
        name: Timing(
            median(start.elapsed_time(end) for start, end, _ in taken) / 1e3,
            sum(starved for _, _, starved in taken) / rounds,
        )
        for name, taken in samples.items()
    }


def _on_host(runs: Mapping[str, Run], burst: int, min_rounds: int) -> dict[str, Timing]:
    """Bursts are short enough that the launch queue never fills."""
    calls, rounds = (burst, 20) if GPU else (1, min_rounds)
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for name in _turns(list(runs), rounds):
        run = runs[name]
        if GPU:
            torch.cuda.synchronize()
        start = perf_counter()
        for _ in range(calls):
            run()
        samples[name].append((perf_counter() - start) / calls)
    return {name: Timing(median(taken)) for name, taken in samples.items()}


def race(
    runs: Mapping[str, Run], seconds: float, min_rounds: int, burst: int = 0
) -> dict[str, Timing]:
    """Times contenders that have each run before, for about `seconds` in all.

    With `burst`, it is the host's work that is timed, over that many calls in a row.
    """
    gc.disable()  # a collection would stall the host for longer than its lead
    try:
        if burst or not GPU:
            return _on_host(runs, burst, min_rounds)
        return _on_device(runs, seconds, min_rounds)
    finally:
        gc.enable()


def fastest(runs: Mapping[str, Run], burst: int = 0) -> str:
    """The winner of a short race."""
    if len(runs) == 1:
        return next(iter(runs))
    timings = race(runs, 0.08, 3, burst)
    return min(timings, key=lambda name: timings[name].seconds)
