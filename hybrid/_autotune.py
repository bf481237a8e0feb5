"""`autotune`: measures a backend's candidate configs on a call's own operands."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock
from typing import Any

import torch

from . import _winners, dispatch, routes
from .backends import Launch
from .config import GemmConfig
from .device import Device
from .ops import _execute
from .problem import Operands, Problem

_MOST_TILES = 10  # each may take seconds to compile
_ROUNDS = 3
_MARGIN = 0.98  # a challenger must win by more than the noise
_WRITTEN = ("out", "postact", "drow_scale", "amax", "signals", "out_scales", "out_global")

_blocks = 0  # how many are open, in all threads
_blocks_lock = Lock()
_measuring = Lock()
_other_planner: tuple[Any, ...] = ()  # whichever of the two is not in use


@contextmanager
def autotune() -> Iterator[None]:
    """Runs the GEMMs in the block with measured configs in place of the heuristic's.

    The first call of each kind and size bucket times the candidates, and the winner is kept in the
    cache folder. Winners apply only while a block is open, so they never change the bits of other
    code. A block holds for every thread, since autograd runs backward on threads of its own.
    """
    _count_block(1)
    try:
        yield
    finally:
        _count_block(-1)


def _count_block(change: int) -> None:
    global _blocks, _other_planner
    with _blocks_lock:
        if 0 in (_blocks, _blocks + change):
            _other_planner = _execute.swap_planner(*(_other_planner or (_find, {})))
        _blocks += change


def _find(request: routes.Request, problem: Problem, dtype: torch.dtype) -> routes.Route:
    """As `routes.find`, but with the remembered winner, or else with a plan that finds it."""
    search = _Search(request, problem, dtype)
    return (search.remembered() or search.default)._replace(plan=search.plan)


def _gemm_step(route: routes.Route) -> Any:
    return next(step for step in route.steps if step.problem)


class _Search:
    """One call's routes, which differ only in the config of their GEMM."""

    def __init__(self, request: routes.Request, problem: Problem, dtype: torch.dtype) -> None:
        self._request, self._problem, self._dtype = request, problem, dtype
        self.default = routes.find(request, problem, dtype)
        self._gemm = _gemm_step(self.default)
        self._key = _winners.key(self._gemm.backend, problem, request.device, request.wanted)

    def _route(self, config: GemmConfig) -> routes.Route | None:
        """None if `config` does not suit this call, though it may suit others in the bucket."""
        gemm, request = self._gemm, self._request
        if dispatch.adapter(gemm.backend).decline(gemm.problem, request.device, config):
            return None
        route = routes.find(request._replace(wanted=config), self._problem, self._dtype)
        return route if _gemm_step(route).backend == gemm.backend else None

    def remembered(self) -> routes.Route | None:
        winner = _winners.load(self._key)
        return None if winner is None else self._route(winner) or self.default

    def plan(self) -> Launch:
        settled: Launch | None = None

        def launch(operands: Operands) -> None:
            nonlocal settled
            if settled is None:
                # Another thread may have closed the last block since this plan was made.
                route = self._settle(operands) if _blocks else None
                if route is None:
                    return self.default.plan()(operands)
                settled = route.plan()
            return settled(operands)

        return launch

    def _settle(self, operands: Operands) -> routes.Route | None:
        with _measuring:
            if self.remembered() is None and _can_measure(self._request.device):
                _winners.store(self._key, self._measure(_with_scratch_outputs(operands)))
            return self.remembered()

    def _measure(self, operands: Operands) -> GemmConfig:
        """The best tile, and then the best schedule for it."""
        gemm, device, wanted = self._gemm, self._request.device, self._request.wanted
        tiles = dispatch.adapter(gemm.backend).candidates(gemm.problem, device, wanted)
        best = self._race("tiles", tiles[:_MOST_TILES], operands)
        return self._race("schedules", [best, *_other_schedules(best, wanted)], operands)

    def _race(self, what: str, configs: list[GemmConfig], operands: Operands) -> GemmConfig:
        """The fastest, or the first if none clearly beats it."""
        from tqdm import tqdm

        # A backend completes a config in its own way, which may make two of them the same.
        field = {_gemm_step(route).config: route for route in map(self._route, configs) if route}
        if len(field) < 2:
            return configs[0]
        launches = {config: route.plan() for config, route in field.items()}
        samples: dict[GemmConfig, list[float]] = {config: [] for config in field}
        # In rounds, so that a GPU that warms up and slows down treats them alike.
        label = f"tuning {what} of {self._gemm.what}"
        for config in tqdm([*field] * _ROUNDS, desc=label, leave=False):
            samples[config].append(_milliseconds(launches[config], operands))
        times = {config: statistics.median(each) for config, each in samples.items()}
        times[next(iter(field))] *= _MARGIN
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
    scratch: dict[str, Any] = {
        name: tensor.new_empty_strided(tensor.shape, tensor.stride())
        for name in _WRITTEN
        if (tensor := getattr(operands, name)) is not None
    }
    return operands._replace(**scratch)


def _can_measure(device: Device) -> bool:
    return device.kind != "cpu" and not torch.cuda.is_current_stream_capturing()


def _milliseconds(launch: Launch, operands: Operands) -> float:
    from triton.testing import do_bench

    return do_bench(lambda: launch(operands), warmup=2, rep=10, return_mode="median")
