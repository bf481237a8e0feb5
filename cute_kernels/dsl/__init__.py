"""Thin layers over the CuTe DSL: run-time control flow and inline PTX.

``dsl.ptx``, ``dsl.control_flow`` and ``dsl.cutlass`` are imported on first use. A module that
reaches the DSL only through them can hold device code, and still be imported for planning.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name == "cutlass":
        return import_module(name)
    if name in ("ptx", "control_flow"):
        return import_module(f".{name}", __name__)
    raise AttributeError(name)
