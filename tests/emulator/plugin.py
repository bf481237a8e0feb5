"""``pytest -p tests.emulator.plugin`` runs tests against `cute_sm100`, through the emulator.

It keeps the tests that take the `backend` fixture or are about SM100, and drops the others.
"""

import pytest

BACKEND = "cute_sm100"
TOO_SLOW = ("tests/ops/test_large.py", "test_a_thousand_launches")
HANG_SECONDS = 120  # a deadlock on an mbarrier ends much sooner, in the emulator itself


def pytest_addoption(parser):
    parser.addoption("--in-order", action="store_true", help="switch off the adversarial mode")


def pytest_configure(config):
    from tests.conftest import HOPPER

    if not HOPPER:
        raise pytest.UsageError("the emulator needs a Hopper GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    # tests/ops/quantize has a fixture of that name for the light backends.
    if (
        "backend" in metafunc.fixturenames
        and "tests/ops/quantize/" not in metafunc.definition.nodeid
    ):
        metafunc.definition.add_marker(pytest.mark.parametrize("backend", [BACKEND], indirect=True))


def _wanted(item):
    about = "sm100" in item.nodeid or "tests/emulator/" in item.nodeid
    slow = any(name in item.nodeid for name in TOO_SLOW)
    return about and not slow and not any(map(item.get_closest_marker, ("offline", "network")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _wanted(item)])
    items[:] = filter(_wanted, items)
    for item in items:
        item.add_marker(pytest.mark.timeout(HANG_SECONDS, method="thread"))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    from .backend import emulating

    with emulating():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    from .hopper import checked

    with checked(adversarial=not item.config.getoption("in_order")):
        return (yield)
