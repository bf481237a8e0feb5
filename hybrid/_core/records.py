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
# ROCm's and nightly builds of PyTorch bring Triton under other names.
_ALIASES = {"triton": ("triton-rocm", "pytorch-triton-rocm", "pytorch-triton")}


def _version(package: str) -> str:
    names = (package, *_ALIASES.get(package, ()))
    return next((d.version for name in names for d in distributions(name=name)), "not installed")


@cache
def versions() -> dict[str, str]:
    """Read from the packages' metadata, so that none of them is imported."""
    return {package: _version(package) for package in _PACKAGES}


def record_path(kind: str, device: Device, subject: str = "") -> Path:
    key = (device.name, device.capability, versions(), sources(), subject)
    return folder() / kind / hashlib.sha256(repr(key).encode()).hexdigest()
