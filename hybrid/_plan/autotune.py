"""`autotune`: measures a backend's candidate configs on a call's own operands."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from threading import Lock
from typing import Any

import torch

from hybrid import _backends
from hybrid._backends import Launch
from hybrid._core.device import Device, dry_run
from hybrid._core.operands import OUTPUTS, Operands, tensors_of
from hybrid._core.problem import Problem, Sizes
from hybrid.config import GemmConfig

from . import passes, tuned_configs

_MOST_TILES = 10  # each may take seconds to compile
_ROUNDS = 3
_MARGIN = 0.98  # a challenger must win by more than the noise
_measuring = Lock()


class _Tuning:
    """Whether a block is open in any thread. Plan keys hold this, so tuned plans stay apart."""

    active = False
    _blocks = 0
    _lock = Lock()

    def count(self, change: int) -> None:
        with self._lock:
            self._blocks += change
            self.active = self._blocks > 0


tuning = _Tuning()


@contextmanager
def autotune() -> Iterator[None]:
    """Runs the GEMMs in the block with measured configs in place of the heuristic's.

    The first call of each kind and size bucket times the candidates, and the best is kept in the
    cache folder. Tuned configs apply only while a block is open, so they never change the bits of
    other code. A block holds for every thread, since autograd runs backward on threads of its own.
    """
    tuning.count(1)
    try:
        yield
    finally:
        tuning.count(-1)


def find(request: passes.Request, problem: Problem) -> passes.Plan:
    """As `passes.find`, but with the tuned config, or else with a launch that first finds it."""
    default = passes.find(request, problem)
    if _gemm_step(default) is None:
        return default
    search = _Search(request, problem, default)
    return (search.remembered() or default)._replace(build=search.build)


def _gemm_step(plan: passes.Plan) -> Any:
    return next((step for step in plan.steps if step.problem), None)


class _Search:
    """One call's plans, which differ only in the config of their GEMM."""

    def __init__(self, request: passes.Request, problem: Problem, default: passes.Plan) -> None:
        self._request, self._problem, self._default = request, problem, default
        self._gemm = _gemm_step(default)
        self._backend = _backends.adapter(self._gemm.backend)
        self._key = tuned_configs.key(self._gemm.backend, problem, request.device, request.wanted)

    def _plan(self, config: GemmConfig) -> passes.Plan | None:
        """None if `config` does not suit this call, though it may suit others in the bucket."""
        if self._backend.decline(self._gemm.problem, self._request.device, config):
            return None
        plan = passes.find(self._request._replace(wanted=config), self._problem)
        return plan if _gemm_step(plan).backend == self._gemm.backend else None

    def remembered(self) -> passes.Plan | None:
        config = tuned_configs.load(self._key)
        return None if config is None else self._plan(config) or self._default

    def build(self) -> Launch:
        settled: Launch | None = None

        def launch(operands: Operands, sizes: Sizes) -> None:
            nonlocal settled
            if settled is None:
                # Another thread may have closed the last block since this plan was made.
                plan = self._settle(operands, sizes) if tuning.active else None
                if plan is None:
                    return self._default.build()(operands, sizes)
                settled = plan.build()
            return settled(operands, sizes)

        return launch

    def _settle(self, operands: Operands, sizes: Sizes) -> passes.Plan | None:
        with _measuring:
            if self.remembered() is None and _can_measure(self._request.device):
                tuned_configs.store(
                    self._key, self._measure(_with_scratch_outputs(operands), sizes)
                )
            return self.remembered()

    def _measure(self, *call: Any) -> GemmConfig:
        """The best tile, and then the best schedule for it."""
        _, device, wanted, _ = self._request
        tiles = self._backend.candidates(self._gemm.problem, device, wanted)
        best = self._race("tiles", list(islice(tiles, _MOST_TILES)), *call)
        return self._race("schedules", [best, *_other_schedules(best, wanted)], *call)

    def _race(self, what: str, configs: list[GemmConfig], *call: Any) -> GemmConfig:
        """The fastest, or the first if none clearly beats it."""
        from tqdm import tqdm

        # A backend completes a config in its own way, which may make two of them the same.
        plans = {_gemm_step(plan).config: plan for plan in map(self._plan, configs) if plan}
        if len(plans) < 2:
            return configs[0]
        launches = {config: plan.build() for config, plan in plans.items()}
        samples: dict[GemmConfig, list[float]] = {config: [] for config in plans}
        # In rounds, so that a GPU that warms up and slows down treats them alike.
        label = f"tuning {what} of {self._gemm.what}"
        for config in tqdm([*plans] * _ROUNDS, desc=label, leave=False):
            samples[config].append(_milliseconds(launches[config], *call))
        times = {config: statistics.median(each) for config, each in samples.items()}
        times[next(iter(plans))] *= _MARGIN
        return min(times, key=times.__getitem__)


def _other_schedules(config: GemmConfig, wanted: GemmConfig) -> list[GemmConfig]:
    """`config` with one change each to the order of its tiles, where the caller left that open."""
    if config.swizzle is None:
        return []
    changes: list[tuple[str, Any]] = [
        ("raster", "n" if config.raster == "m" else "m"),
        ("swizzle", config.swizzle * 2),
        ("swizzle", max(config.swizzle // 2, 1)),
        ("dynamic", config.persistent and not config.dynamic),
    ]
    return [replace(config, **{k: value}) for k, value in changes if getattr(wanted, k) is None]


def _with_scratch_outputs(operands: Operands) -> Operands:
    """Trial runs must not touch the caller's outputs, which may be inputs too."""
    outputs = tensors_of(operands, OUTPUTS).items()
    scratch = {name: t.new_empty_strided(t.shape, t.stride()) for name, t in outputs}
    return operands._replace(**scratch)


def _can_measure(device: Device) -> bool:
    return (
        device.kind != "cpu" and not dry_run.get() and not torch.cuda.is_current_stream_capturing()
    )


def _milliseconds(launch: Launch, operands: Operands, sizes: Sizes) -> float:
    from triton.testing import do_bench

    return do_bench(lambda: launch(operands, sizes), warmup=2, rep=10, return_mode="median")
