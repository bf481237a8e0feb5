"""``python -m hybrid selftest``: each kernel family on this machine's GPU, against float64.

Each family runs in a process of its own, since a bad kernel may hang or poison its CUDA context.
Those that pass are then timed beside Triton and cuBLAS.
"""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from tqdm import tqdm

from hybrid import GemmConfig, _backends, explain
from hybrid._core.architectures import CUTE_BACKENDS, architecture_of
from hybrid._core.device import Device, describe
from hybrid._plan.selftest_record import forget_pass, record_pass

from .accuracy import worst_row_error
from .info import machine
from .selftest_families import CHECKED, FAMILIES, QUANTIZED, UNTIMED, Trial
from .selftest_timing import Timing

_FEW_SMS = 8  # so that each CTA runs several tiles
_GPU_BYTES_PER_PROCESS = 2 << 30


class Outcome(NamedTuple):
    result: str  # "pass", "declined" or "FAIL"
    error: float | None = None  # of the result that came nearest to its bound
    bound: float | None = None
    detail: str = ""


def best_backend(device: Device) -> str:
    if architecture := architecture_of(device):
        return architecture.backend
    return "torch" if device.kind == "cpu" else "triton"


def run(device: torch.device, families: Sequence[str] | None, timeout: int) -> None:
    gpu = describe(device)
    backend, names = best_backend(gpu), families or list(FAMILIES)
    workers = len(os.sched_getaffinity(0))
    if gpu.kind == "cpu":
        print("No GPU found: testing the CPU backend, which says nothing of the kernels.")
    else:
        workers = min(workers, torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_PER_PROCESS or 1)
    with ThreadPoolExecutor(workers) as pool:
        running = pool.map(partial(_isolated, backend, device, timeout), names)
        outcomes = list(tqdm(running, desc=f"testing {backend}", total=len(names), leave=False))

    timings: dict[str, Timing] = {}
    good = [name for name, x in zip(names, outcomes, strict=True) if x.result == "pass"]
    failures = sum(outcome.result == "FAIL" for outcome in outcomes)
    verdict = f"{failures} of {len(names)} failed" if failures else ""
    if (good := [name for name in good if name not in UNTIMED]) and gpu.kind != "cpu":
        print(f"Timing {len(good)} families.", file=sys.stderr)
        try:
            timings = _timed(backend, device, timeout, good)
        except ChildProcessError as error:
            verdict = verdict or f"The timing failed ({error})"

    rows = [(name, backend, *outcome) for name, outcome in zip(names, outcomes, strict=True)]
    tables = [tabulate(rows, headers=("family", "backend", *Outcome._fields), floatfmt=".1e")]
    slower: tuple[str, ...] = ()
    if timings:
        headers = ("family", f"{backend}, µs", "Triton", "cuBLAS, plain bf16")
        tables.append(tabulate([(n, *t[:3]) for n, t in timings.items()], headers, floatfmt=".1f"))
    if (architecture := architecture_of(gpu)) and not architecture.proven:
        slower = tuple({t.decides: 0 for t in timings.values() if t.decides and t.own > t.triton})
        tables += [f"Triton is faster, and stays the default, for {family}." for family in slower]
    report = "\n\n".join([machine(device), *tables]) + "\n"
    print(report)
    if verdict:
        forget_pass(gpu)
        raise SystemExit(f"{verdict}. Please report the text above.")
    if set(names) != set(FAMILIES) or gpu.kind == "cpu":
        print("Passed. Only a run of every family on a GPU is recorded.")
        return
    record_pass(gpu, report, slower)
    print(f"Passed, and recorded for {gpu.name} with these versions.")


def _child(timeout: int, module: str, *arguments: str) -> Any:
    """Runs a module, and parses the last line that it prints."""
    try:
        child = subprocess.run(
            [sys.executable, "-m", module, *arguments],
            env=os.environ | {"OMP_NUM_THREADS": "1", "HYBRID_BACKEND": ""},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise ChildProcessError(f"no answer in {timeout} s") from None
    if child.returncode:
        last_words = child.stderr.strip().rpartition("\n")[2][:200]
        raise ChildProcessError(f"exit status {child.returncode}: {last_words}")
    return json.loads(child.stdout.splitlines()[-1])


def _isolated(backend: str, device: torch.device, timeout: int, family: str) -> Outcome:
    try:
        return Outcome(*_child(timeout, __name__, family, backend, str(device)))
    except ChildProcessError as error:
        return Outcome("FAIL", detail=str(error))


def _timed(backend: str, device: torch.device, timeout: int, names: list[str]) -> dict[str, Timing]:
    rows = _child(timeout * len(names), Timing.__module__, backend, str(device), *names)
    return {name: Timing(*row) for name, row in zip(names, rows, strict=True)}


def _runs(trial: Trial, backend: str, gpu: Device) -> list[tuple[GemmConfig, int]]:
    """(config, sm_count): the heuristic's choice, its smallest and its largest tile, and its
    best split along K and swap of the operands.

    The choice also runs with a dynamic schedule, which on Blackwell is cluster launch control.
    """
    plan = explain(trial.call, backend=backend, sm_count=gpu.sm_count)
    problem = next((step.problem for step in plan.steps if step.problem), None)
    if problem is None:
        return [(GemmConfig(), gpu.sm_count)]
    configs = list(_backends.adapter(backend).candidates(problem, gpu, GemmConfig()))
    unsplit = [config for config in configs if config.split_k in (None, 1)]
    unsplit.sort(key=lambda c: (c.tile_m, c.tile_n, c.cluster_m, c.cluster_n))
    few = min(_FEW_SMS, gpu.sm_count)
    runs = [(configs[0], gpu.sm_count), (unsplit[0], few), (unsplit[-1], few)]
    split = [config for config in configs if config not in unsplit]
    swapped = [config for config in configs if config.swap_ab]
    runs += [(config, gpu.sm_count) for config in split[:1] + swapped[:1]]
    if backend in CUTE_BACKENDS and configs[0].persistent:
        runs.append((replace(configs[0], dynamic=True), gpu.sm_count))
    return list(dict.fromkeys(runs))


def check(family: str, backend: str, device: torch.device) -> Outcome:
    """Every result may be twice as far from float64 as PyTorch's own is."""
    torch.manual_seed(0)
    with device:
        trial = FAMILIES[family](CHECKED)
        exact, own = trial.expect(torch.float64), trial.expect(torch.bfloat16)
    bounds = [2 * worst_row_error(*pair) for pair in zip(own, exact, strict=True)]
    try:
        runs = _runs(trial, backend, describe(device))
    except ValueError as refusal:
        return Outcome("declined" if family in QUANTIZED else "FAIL", detail=str(refusal))

    measured, tiles = [], []
    for config, sm_count in runs:
        results = trial.call(backend=backend, config=config, sm_count=sm_count)
        for i, (got, expected, bound) in enumerate(zip(results, exact, bounds, strict=True)):
            error = worst_row_error(trial.read(got), expected)
            if not error <= bound:  # written so that NaN fails
                return Outcome("FAIL", error, bound, f"result {i}, {sm_count} SMs, {config}")
            measured.append((error, bound))
        tiles += [f"{config.tile_m}×{config.tile_n}"] if config.tile_m else []
    nearest = max(measured, key=lambda pair: pair[0] / pair[1] if pair[1] else 0)
    return Outcome("pass", *nearest, ", ".join(dict.fromkeys(tiles)))


if __name__ == "__main__":
    try:
        outcome = check(sys.argv[1], sys.argv[2], torch.device(sys.argv[3]))
    except Exception as error:  # a CUDA error names its cause on the first of several lines
        outcome = Outcome("FAIL", detail=repr(error)[:200])
    print(json.dumps(outcome))
