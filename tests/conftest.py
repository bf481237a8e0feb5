"""Fixtures and markers that every test folder shares."""

import os
import signal
from pathlib import Path

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
os.environ["HYBRID_COMPILE_JOBS"] = "0"  # a test builds only the kernels that it runs
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    # The interpreter's patches: child processes find them at startup, and this one imports them.
    _startup = str(Path(__file__).with_name("startup"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_startup, os.getenv("PYTHONPATH")]))
    import tests.startup.sitecustomize  # noqa: F401

BACKENDS = ["cute_sm90", "triton"] if HOPPER else ["triton"] if HAS_GPU else ["torch", "triton"]
on_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
HANG_SECONDS = 40
MARKERS = {
    "gpu": "needs a GPU, and is skipped with none",
    "offline": "compiles ahead of time, and gains nothing from a GPU",
    "network": "downloads a model",
    "sanitize": "a small ragged case of each kernel family, to run under compute-sanitizer",
}


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    for item in items:
        own = {marker.name for marker in item.iter_markers()}
        if not HAS_GPU:
            if "gpu" in own:
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif config.getoption("timeout") is None and not own & {"timeout", "offline"}:
            # A signal cannot interrupt a wait on a hung kernel; the thread ends the process.
            item.add_marker(pytest.mark.timeout(HANG_SECONDS, method="thread", func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A faulting kernel fails every later CUDA call, so have xdist replace that worker."""
    result = yield
    if hasattr(item.config, "workerinput") and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
    return result


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """The name of each backend that runs here, forced for the length of the test."""
    import hybrid

    with hybrid.use_backend(request.param):
        yield request.param


@pytest.fixture(params=BACKENDS if HAS_GPU else ["torch"])
def native_backend(request):
    """As `backend`, less Triton's interpreter, for what its time would not repay."""
    import hybrid

    with hybrid.use_backend(request.param):
        yield request.param


@pytest.fixture
def always_fused(monkeypatch):
    """Keeps quantize_to in any kernel that can do it, also where a pass would be faster."""
    from .spies import forget_plans

    monkeypatch.setattr("hybrid._plan.passes.quantize_after.is_faster", lambda *_: False)
    forget_plans(monkeypatch)


@pytest.fixture
def launches(monkeypatch):
    """The (backend, Problem) of each GEMM that the test launches, in order."""
    from .spies import log_launches

    return log_launches(monkeypatch, run=True)


@pytest.fixture
def stubs(monkeypatch):
    """As `launches`, with every GEMM left out, so that any GPU can be pretended."""
    from .spies import log_launches

    monkeypatch.setattr("hybrid._plan.dispatch._warned", set())
    monkeypatch.delenv("HYBRID_BACKEND", raising=False)
    return log_launches(monkeypatch, run=False)
