"""Runs Hugging Face models on hybrid's kernels. See docs/models.md."""

from ._patch import patch
from ._register import register

__all__ = ["patch", "register"]
