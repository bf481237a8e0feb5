"""The configs that `autotune` has found, in memory and on disk. Any file may be deleted."""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from hybrid._core.device import Device
from hybrid._core.operands import Operands
from hybrid._core.problem import Matrix, Problem
from hybrid._core.records import record_path
from hybrid.config import GemmConfig

from .cache import round_up

_known: dict[Path, GemmConfig] = {}


def _kind(layout: Matrix | None) -> object:
    """A layout without its sizes and strides."""
    return layout and (layout.dtype, layout.tma_addressable(True), layout.tma_addressable(False))


def key(backend: str, problem: Problem, device: Device, wanted: GemmConfig) -> Path:
    """The same for calls of one kind and about one size. M and K often count tokens."""
    bucket = replace(
        problem,
        groups=round_up(problem.groups, 1),
        m=round_up(problem.m, 1),
        n=round_up(problem.n, 3),
        k=round_up(problem.k, 1),
        expected_m=problem.expected_m and round_up(problem.expected_m, 1),
        layouts=Operands._make(map(_kind, problem.layouts)),
    )
    return record_path("autotune", device, repr((backend, wanted, bucket)))


def load(key: Path) -> GemmConfig | None:
    if key not in _known:
        with suppress(OSError, ValueError, TypeError):  # absent, half written or damaged
            _known[key] = GemmConfig(**json.loads(key.read_bytes()))
    return _known.get(key)


def store(key: Path, config: GemmConfig) -> None:
    _known[key] = config
    with suppress(OSError):  # the folder is read-only or full
        key.parent.mkdir(parents=True, exist_ok=True)
        key.write_text(json.dumps(asdict(config)))
