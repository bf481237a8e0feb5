"""What a worker process does with a case: compile for it, or check it and time it."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch

import hybrid

from . import checks
from .case import DEVICE, DTYPE, GPU, Case, Inputs, Peer, Run
from .timing import race

Config = hybrid.GemmConfig | None
OURS, AGAIN = "ours", "ours again"


@dataclass
class Result:
    """One row of the report. Times are in seconds.

    Attributes:
        noise: the relative difference between two timings of ours, raced as separate contenders.
        peers: for each peer, its time; `variants` has the config in which it was fastest.
        configs: in a sweep, our time under each config that ran and was right.
        wrong: whether our result failed its check, which keeps the row out of every figure.
        errors: what failed. `notes` has what was skipped, or should be known.
    """

    suite: str
    case: str
    backend: str = ""
    config: str = ""
    seconds: float | None = None
    noise: float | None = None
    work: float | None = None
    unit: str = ""
    kept: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    variants: dict[str, str] = field(default_factory=dict)
    configs: dict[str, float] = field(default_factory=dict)
    wrong: bool = False
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        if self.wrong or not self.seconds or not self.peers:
            return None
        return min(self.peers.values()) / self.seconds


def label(config: Config) -> str:
    knobs = asdict(config).items() if config else ()
    return " ".join(f"{name}={value}" for name, value in knobs if value is not None)


def synchronize() -> None:
    if GPU:
        torch.cuda.synchronize()


def make_inputs(case: Case) -> Inputs:
    torch.manual_seed(0)
    inputs = case.inputs()
    if case.backend == "triton" and not GPU:  # Triton's interpreter gets bf16 wrong
        return inputs | {k: x.half() for k, x in inputs.items() if getattr(x, "dtype", 0) == DTYPE}
    return inputs


def ours(case: Case, config: Config = None) -> Any:
    settings = {"backend": case.backend, "config": config}
    return partial(case.op, **{name: value for name, value in settings.items() if value})


def _declines(case: Case, config: Config, inputs: Inputs) -> str | None:
    """Why the backend that takes this case by default does not take it under `config`."""
    backend = hybrid.explain(ours(case), **inputs).backend
    try:
        hybrid.explain(ours(case, config), **inputs, backend=backend)
    except ValueError as error:
        return str(error).partition("cannot run")[2].partition(": ")[2] or str(error)
    return None


def preload(modules: Iterable[str] = ()) -> None:
    """Imports `modules` and hybrid's backends, and starts CUDA. Compiles nothing."""
    for module in modules:
        import_module(module)
    x = torch.ones(64, 64, dtype=DTYPE, device=DEVICE)
    hybrid.explain(hybrid.ops.gemm, x, x)


def warm(case: Case, contender: Peer | Config) -> None:
    """Calls one contender once, to fill its disk cache."""
    inputs = make_inputs(case)
    if isinstance(contender, Peer):
        case.bind(contender.function, contender.prepare(inputs))()
    elif contender is None or not _declines(case, contender, inputs):
        case.bind(ours(case, contender), inputs)()
    synchronize()
    del inputs
    torch.cuda.empty_cache()  # the other workers share this GPU


@contextmanager
def _surviving(result: Result, what: str) -> Iterator[None]:
    try:
        yield
        synchronize()
    except AssertionError as error:
        result.errors.append(f"{what}: {error or traceback.format_exc(-3)}")
    except Exception:
        result.errors.append(f"{what}: {traceback.format_exc(-3)}")
        synchronize()  # raises again if the GPU has faulted, which ends the case


def _checked(case: Case, configs: list[Config], inputs: Inputs, result: Result) -> dict[str, Run]:
    """Our contenders: the default, and those of `configs` that run and are right."""
    check = case.checker(inputs)

    def verify(output: Any) -> None:
        try:
            check(output)
        finally:
            for tensor in checks.tensors(output):
                tensor.zero_()  # or the next config could inherit right answers with this memory

    run = case.bind(ours(case), inputs)
    output = run()
    result.work = case.work(inputs, output)
    with _surviving(result, "wrong result"):
        verify(output)
    result.wrong = bool(result.errors)
    runs = {OURS: run, AGAIN: run}
    for config in configs:
        with _surviving(result, label(config)):
            if reason := _declines(case, config, inputs):
                result.notes.append(f"{label(config)} is declined: {reason}")
                continue
            run = case.bind(ours(case, config), inputs)
            verify(run())
            runs[label(config)] = run
    return runs


def _best_variants(case: Case, inputs: Inputs, result: Result) -> dict[Peer, Run]:
    """Of the peers with each name, the one that wins a short race."""
    variants: dict[str, dict[str, tuple[Peer, Run]]] = {}
    for peer in case.peers:
        with _surviving(result, f"{peer.name} {peer.variant}"):
            run = case.bind(peer.function, peer.prepare(inputs))
            run()
            variants.setdefault(peer.name, {})[peer.variant] = peer, run
    best = []
    for rivals in variants.values():
        if len(rivals) > 1:
            timings = race({name: run for name, (_, run) in rivals.items()}, 0.08, 3, case.host)
            best.append(rivals[min(timings, key=lambda name: timings[name].seconds)])
        else:
            best += rivals.values()
    return dict(best)


def measure(suite: str, case: Case, configs: list[Config], seconds: float) -> Result:
    if GPU and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # loading a kernel needs memory that PyTorch does not hold
    inputs = make_inputs(case)
    plan = hybrid.explain(ours(case), **inputs)
    backends = {step.backend for step in plan.steps if step.config} or {plan.backend}
    result = Result(
        suite, case.name, "+".join(sorted(backends)), label(plan.config), unit=case.unit
    )
    runs = _checked(case, configs, inputs, result)
    swept = [name for name in runs if name not in (OURS, AGAIN)]
    if case.kept:
        result.kept = case.kept(inputs)
    rivals = _best_variants(case, inputs, result)
    runs |= {peer.name: run for peer, run in rivals.items()}

    timings = race(runs, seconds, 5, case.host)
    first, second = timings[OURS].seconds, timings[AGAIN].seconds
    result.seconds = (first + second) / 2
    result.noise = abs(first - second) / result.seconds
    result.configs = {name: timings[name].seconds for name in swept}
    for peer in rivals:
        scale = result.work / peer.moves if peer.moves and result.work else 1
        result.peers[peer.name] = timings[peer.name].seconds * scale
        result.variants[peer.name] = peer.variant
    if starved := [name for name, timing in timings.items() if timing.starved > 0.4]:
        result.notes.append(f"the GPU may have waited for the host in: {', '.join(starved)}")
    return result
