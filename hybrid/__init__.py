"""Fused, grouped and block-scaled GEMMs for PyTorch."""

from . import ops
from ._explain import explain
from ._settings import use_backend
from .config import GemmConfig

__all__ = [
    "GemmConfig",
    "explain",
    "ops",
    "use_backend",
]
