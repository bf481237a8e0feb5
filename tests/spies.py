"""Ways to see what the planner does, and to plan for a GPU that is not present."""

from functools import lru_cache

from hybrid import _backends
from hybrid._core.device import dry_run
from hybrid._plan import cache


def empty_plan_cache(size=cache.MAX_PLANS):
    return lru_cache(size)(cache.entry.__wrapped__)


def forget_plans(monkeypatch):
    monkeypatch.setattr(cache, "entry", empty_plan_cache())


def pretend_to_be_on(monkeypatch, device):
    monkeypatch.setattr("hybrid._core.device.describe", lambda _: device)


def log_launches(monkeypatch, *, run):
    """A list that gets the (backend, Problem) of each GEMM launch, which runs only if `run`."""
    log, adapter = [], _backends.adapter

    class Spy:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, attribute):
            return getattr(adapter(self.name), attribute)

        def plan(self, problem, device, config):
            if dry_run.get():
                return adapter(self.name).plan(problem, device, config)
            launch = adapter(self.name).plan(problem, device, config) if run else None

            def logged(operands, sizes):
                log.append((self.name, problem))
                return launch and launch(operands, sizes)

            return logged

    monkeypatch.setattr(_backends, "adapter", Spy)
    forget_plans(monkeypatch)
    return log
