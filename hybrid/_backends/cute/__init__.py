"""The adapters of the CuTe kernels: a package for each architecture, and what they share."""

from functools import cache
from importlib import import_module

from hybrid._core.architectures import ARCHITECTURES, Architecture
from hybrid._core.device import Device


def target(backend: str, device: Device) -> Architecture | None:
    """What `backend` compiles for on `device`, if it runs there."""
    rows = [row for row in ARCHITECTURES.values() if row.backend == backend]
    return next((row for row in rows if row.describes(device)), None)


def unavailable_reason(backend: str, device: Device) -> str | None:
    if target(backend, device):
        return _toolchain_reason()
    needed = [row.example.capability for row in ARCHITECTURES.values() if row.backend == backend]
    either = " or ".join(f"{major}.{minor}" for major, minor in needed)
    return f"it needs compute capability {either}, which {device.name} does not have"


@cache
def _toolchain_reason() -> str | None:
    try:
        import_module(".launch", __package__)
    except Exception as error:  # a broken installation can raise anything
        return f"the CuTe DSL cannot be imported ({type(error).__name__}: {error})"
    return None
