"""Names for small facts that were measured on a GPU and are kept in the cache folder.

A name depends on the GPU model and on the software, so after an upgrade it finds no file.
"""

import hashlib
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from hybrid.cute_kernels.footprint import folder, sources

from .device import Device

_PACKAGES = ("hybrid-kernels", "torch", "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi")


@cache
def versions() -> dict[str, str]:
    """Read from the packages' metadata, so that none of them is imported."""
    return {
        package: next((found.version for found in distributions(name=package)), "not installed")
        for package in _PACKAGES
    }


def record_path(kind: str, device: Device, subject: str = "") -> Path:
    key = (device.name, device.capability, versions(), sources(), subject)
    return folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()
