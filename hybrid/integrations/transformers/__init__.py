"""Runs Hugging Face models on hybrid's kernels. See docs/models.md."""

from ._load import load
from ._patch import patch
from ._register import register

__all__ = ["load", "patch", "register"]
