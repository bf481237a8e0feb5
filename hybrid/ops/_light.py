"""Finds and runs the function behind a light op."""

from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor

from ._modes import on_device


@cache
def _function(backend: str, name: str) -> Any:
    return getattr(import_module(f"..backends.{backend}_light", __package__), name)


def run_light(backend: str, name: str, first: Tensor, *rest: Any) -> Any:
    with on_device(first.device):
        return _function(backend, name)(first, *rest)
