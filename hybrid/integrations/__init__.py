"""Adapters for other libraries. Importing them does not import those libraries."""

from . import transformers

__all__ = ["transformers"]
