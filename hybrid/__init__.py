"""Fused, grouped and block-scaled GEMMs for PyTorch."""

from . import integrations, ops
from ._explain import explain
from ._settings import use_backend
from .config import GemmConfig

__all__ = [
    "GemmConfig",
    "explain",
    "integrations",
    "ops",
    "use_backend",
]
