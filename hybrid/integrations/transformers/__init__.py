"""Runs Hugging Face models on hybrid's kernels. See docs/models.md."""

from ._experts import register

__all__ = ["register"]
