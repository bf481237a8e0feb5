"""Times the selftest's families at a size that fills the GPU. It runs as one process, alone."""

import json
import sys
from functools import partial
from typing import NamedTuple

import torch

from hybrid import explain
from hybrid._core.device import describe
from hybrid._core.problem import Grouping
from hybrid._plan.selftest_record import family_of

from .selftest_families import FAMILIES, QUANTIZED, TIMED, Sizes


class Timing(NamedTuple):
    """In microseconds."""

    own: float
    triton: float
    cublas: float  # of a plain bf16 product with as many multiply-adds
    decides: str | None  # its `family_of`, or None if passes hand it to another family's kernel


def measure(family: str, backend: str, device: torch.device, sizes: Sizes = TIMED) -> Timing:
    from triton.testing import do_bench_cudagraph

    with device:
        call = partial(FAMILIES[family](sizes).call, sm_count=describe(device).sm_count)
        problem = next(s.problem for s in explain(call, backend=backend).steps if s.problem)
        batch = problem.groups if problem.grouping is Grouping.BATCH else 1
        m = sizes.m if problem.grouping is Grouping.MASKED else problem.m
        a, b = (
            torch.randn(batch, rows, problem.k, dtype=torch.bfloat16) for rows in (m, problem.n)
        )
    torch.cuda.synchronize(device)  # the timer has a stream of its own
    calls = (partial(call, backend=backend), partial(call, backend="triton"), lambda: a @ b.mT)
    own, triton, cublas = (1e3 * do_bench_cudagraph(f, 10, return_mode="median") for f in calls)
    native = family not in QUANTIZED or problem.b_format or problem.quantize_to
    return Timing(own, triton, cublas, family_of(problem) if native else None)


if __name__ == "__main__":
    backend, device, *families = sys.argv[1:]
    print(json.dumps([measure(family, backend, torch.device(device)) for family in families]))
