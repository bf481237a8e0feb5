import pytest

import hybrid.ops._execute
from hybrid import dispatch


@pytest.fixture
def launches(monkeypatch):
    """The (backend, Problem) of each GEMM that the test launches, in order."""
    seen = []
    adapter = dispatch.adapter

    class Spy:
        def __init__(self, name):
            self.name = name

        def __getattr__(self, attribute):
            return getattr(adapter(self.name), attribute)

        def plan(self, problem, device, config):
            launch = adapter(self.name).plan(problem, device, config)

            def run(operands):
                seen.append((self.name, problem))
                launch(operands)

            return run

    monkeypatch.setattr(dispatch, "adapter", Spy)
    monkeypatch.setattr(hybrid.ops._execute, "_plans", {})
    return seen
