import pytest
import torch

import hybrid
from hybrid._backends import adapter
from tests.helpers import GPU


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    """Each light backend, forced. The test fails unless that backend did some work."""
    module, calls = adapter(request.param), []
    for name in ("quantize", "dequantize", "swizzle"):

        def counted(*args, function=getattr(module, name), **kwargs):  # noqa: B008
            calls.append(function)
            return function(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)
    with hybrid.use_backend(request.param):
        yield request.param
    assert calls, f"{request.param} did not run"


@pytest.fixture
def big_gpu():
    if not GPU or torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()
