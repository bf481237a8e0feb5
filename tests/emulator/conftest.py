import shutil

import pytest

from tests.conftest import HOPPER


def pytest_runtest_setup(item):
    if not shutil.which("nvcc"):
        pytest.skip("the emulator needs nvcc")
    if item.get_closest_marker("gpu") and not HOPPER:
        pytest.skip("the emulator runs on Hopper")


@pytest.fixture(scope="session")
def _core(tmp_path_factory):
    from .host import Core

    return Core(tmp_path_factory.mktemp("core"))


@pytest.fixture
def core(_core):
    return _core.reset()
