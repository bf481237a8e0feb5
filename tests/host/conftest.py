import pytest

from hybrid import dispatch
from hybrid.ops import _execute


@pytest.fixture
def launches(monkeypatch):
    """Replaces every backend's kernels by a log of (backend, problem), and forgets all plans."""
    log = []
    real = dispatch.adapter

    class Logging:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, function):
            return getattr(real(self.name), function)

        def plan(self, problem, device, config):
            return lambda operands: log.append((self.name, problem))

    monkeypatch.setattr(dispatch, "adapter", Logging)
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(_execute, "_plans", {})
    monkeypatch.delenv("HYBRID_BACKEND", raising=False)
    return log
