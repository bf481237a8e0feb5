"""Fused, grouped and block-scaled GEMMs for PyTorch."""

from . import integrations, ops
from ._autotune import autotune
from ._explain import explain
from ._settings import use_backend
from .config import GemmConfig
from .quantized import QuantizedTensor

__all__ = [
    "GemmConfig",
    "QuantizedTensor",
    "autotune",
    "explain",
    "integrations",
    "ops",
    "use_backend",
]
