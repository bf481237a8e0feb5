"""The configs that `autotune` has found, in memory and on disk. Any file may be deleted."""

import json
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from ._records import record_path
from .config import GemmConfig
from .device import Device
from .problem import Matrix, Problem, Scales, Vector

_known: dict[Path, GemmConfig] = {}


def _rounded_up(size: int, bits: int) -> int:
    """`size`, rounded up to `bits` significant bits."""
    step = 1 << max(size.bit_length() - bits, 0)
    return -(-size // step) * step


def _kind(value: object) -> object:
    """A field of a `Problem`, without the sizes and strides of its tensor."""
    if isinstance(value, Matrix):
        pitch = max(value.row_stride, value.col_stride) * value.dtype.itemsize
        return value.dtype, value.col_stride == 1, value.aligned and pitch % 16 == 0
    if isinstance(value, Scales):
        return value.format.name
    return value.dtype if isinstance(value, Vector) else value


def key(backend: str, problem: Problem, device: Device, wanted: GemmConfig) -> Path:
    """The same for calls of one kind and about one size. M and K often count tokens."""
    bucket = replace(
        problem,
        groups=_rounded_up(problem.groups, 1),
        m=_rounded_up(problem.m, 1),
        n=_rounded_up(problem.n, 3),
        k=_rounded_up(problem.k, 1),
    )
    kinds = [_kind(getattr(bucket, field.name)) for field in fields(bucket)]
    return record_path("autotune", device, repr((backend, wanted, kinds)))


def load(key: Path) -> GemmConfig | None:
    if key not in _known:
        with suppress(OSError, ValueError, TypeError):  # absent, half written or damaged
            _known[key] = GemmConfig(**json.loads(key.read_bytes()))
    return _known.get(key)


def store(key: Path, winner: GemmConfig) -> None:
    _known[key] = winner
    with suppress(OSError):  # the folder is read-only or full
        key.parent.mkdir(parents=True, exist_ok=True)
        key.write_text(json.dumps(asdict(winner)))
