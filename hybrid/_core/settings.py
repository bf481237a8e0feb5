"""Settings that reach an op from outside its arguments: context managers and the environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import ModuleType

import torch

from .architectures import CUTE_BACKENDS

BACKENDS = (*CUTE_BACKENDS, "triton", "torch")  # best first

_scoped: ContextVar[str | None] = ContextVar("hybrid_backend", default=None)
_invariant: ContextVar[bool | None] = ContextVar("hybrid_batch_invariant", default=None)
# The dict behind os.environ. Every call reads it, and os.environ.get takes a microsecond to miss.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


class _Ambient(ModuleType):
    """The current values, in a form that torch.compile can guard on.

    Dynamo cannot trace a ContextVar. It does read a module's attribute without tracing, and reads
    it again before each run of the compiled code, so these are properties of a module.
    """

    @property
    def scoped(self) -> str | None:
        return _scoped.get()

    @scoped.setter
    def scoped(self, backend: str | None) -> None:
        _scoped.set(backend)

    @property
    def environment(self) -> str | None:
        value = _environment.get(b"HYBRID_BACKEND")
        return _known("HYBRID_BACKEND", value.decode()) if value else None

    @property
    def scoped_invariance(self) -> bool | None:
        return _invariant.get()

    @scoped_invariance.setter
    def scoped_invariance(self, enabled: bool | None) -> None:
        _invariant.set(enabled)

    @property
    def environment_invariance(self) -> bool:
        return _environment.get(b"HYBRID_BATCH_INVARIANT", b"0") not in (b"0", b"")


_ambient = _Ambient(f"{__name__}._ambient")


def _known(argument: str, backend: object) -> str:
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise ValueError(f"{argument} is {backend!r}; expected one of {', '.join(BACKENDS)}")
    return backend


def forced_backend(backend: str | None) -> str | None:
    """The backend that a call must use: its argument, else `use_backend`, else HYBRID_BACKEND."""
    if backend is not None:
        return _known("backend", backend)
    return _ambient.scoped or _ambient.environment


@contextmanager
def use_backend(backend: str | None) -> Iterator[None]:
    """Forces `backend` on the ops that this thread or task calls in the block, and their backward.

    None lifts an enclosing `use_backend`.
    """
    previous = _ambient.scoped
    _ambient.scoped = None if backend is None else _known("backend", backend)
    try:
        yield
    finally:
        _ambient.scoped = previous


def is_batch_invariant() -> bool:
    scoped = _ambient.scoped_invariance
    return _ambient.environment_invariance if scoped is None else scoped


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Makes the bits of a row's forward result independent of the other rows and of their number.

    It holds for the ops that this thread or task calls in the block. False lifts an enclosing
    block, or HYBRID_BATCH_INVARIANT. Quantizing activations to a format whose scales span rows
    raises `ValueError`.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}; expected a bool")
    previous = _ambient.scoped_invariance
    _ambient.scoped_invariance = enabled
    try:
        yield
    finally:
        _ambient.scoped_invariance = previous


def allow_tf32() -> bool:
    # Unlike the older flags, this reads right whichever of PyTorch's settings the user has set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def compile_jobs() -> int:
    """How many processes may build kernels in the background."""
    value = os.environ.get("HYBRID_COMPILE_JOBS") or str(min(len(os.sched_getaffinity(0)), 16))
    if not value.isdecimal():
        raise ValueError(f"HYBRID_COMPILE_JOBS is {value!r}; expected a number of processes")
    return int(value)


def checking_indices() -> bool:
    """Whether HYBRID_CHECK asks for the values of index tensors to be validated."""
    return _environment.get(b"HYBRID_CHECK", b"0") not in (b"0", b"")
