"""What a worker process does with a case: compile for it, or check it and time it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

import hybrid

from . import checks
from .case import DEVICE, DTYPE, GPU, Case, Inputs, Peer, Run
from .failures import gpu_is_usable, summary
from .timing import fastest, race

Config = hybrid.GemmConfig | None
OURS, AGAIN = "ours", "ours again"
PEER_SLACK = 4  # a peer within this multiple of our error bound is less accurate, but not wrong


@dataclass
class Result:
    """One row of the report. Times are in seconds.

    Attributes:
        noise: the relative difference between two timings of ours, raced as separate contenders.
        peers: for each peer, its time; `variants` has the config in which it was fastest.
        goal, recorded: the case's.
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
    goal: float | None = None
    recorded: float | None = None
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
        return (self.goal or 1) * min(self.peers.values()) / self.seconds

    @property
    def strongest(self) -> str:
        return min(self.peers, key=self.peers.__getitem__, default="")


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
    """Imports hybrid's backends and `modules`, and starts CUDA and autograd. Compiles nothing."""
    x = torch.ones(64, 64, dtype=DTYPE, device=DEVICE)
    hybrid.explain(hybrid.ops.gemm, x, x)
    torch.autograd.grad(x.requires_grad_() * 2, x, x.detach())
    for module in modules:
        import_module(module)


def _bound(case: Case, peer: Peer, prepared: Inputs) -> Run:
    return (peer.bind or case.bind)(peer.function, prepared)


def warm(case: Case, contender: Peer | Config) -> None:
    """Calls one contender once, to fill its disk cache."""
    inputs = make_inputs(case)
    if isinstance(contender, Peer):
        inputs = contender.prepare(inputs)
    torch.cuda.empty_cache()  # the other workers share this GPU
    if isinstance(contender, Peer):
        _bound(case, contender, inputs)()
    elif contender is None or not _declines(case, contender, inputs):
        case.bind(ours(case, contender), inputs)()
    synchronize()
    del inputs
    torch.cuda.empty_cache()


@contextmanager
def _surviving(result: Result, what: str) -> Iterator[None]:
    try:
        yield
        synchronize()
    except Exception as error:
        if not gpu_is_usable():
            raise RuntimeError(f"{what}: {summary(error)}") from None
        result.errors.append(f"{what}: {summary(error)}")


def _verify(check: Callable[[Any], None], output: Any) -> None:
    try:
        check(output)
    finally:
        for tensor in checks.tensors(output):
            tensor.zero_()  # or the next contender could inherit right answers with this memory


def _checked(
    case: Case, configs: list[Config], inputs: Inputs, check: checks.Check, result: Result
) -> dict[str, Run]:
    """Our contenders: the default, and those of `configs` that run and are right."""
    run = case.bind(ours(case), inputs)
    output = run()
    result.work = case.work(inputs, output)
    with _surviving(result, "wrong result"):
        _verify(check, output)
    result.wrong = bool(result.errors)
    runs = {OURS: run, AGAIN: run}
    for config in configs:
        with _surviving(result, label(config)):
            if reason := _declines(case, config, inputs):
                result.notes.append(f"{label(config)} is declined: {reason}")
                continue
            run = case.bind(ours(case, config), inputs)
            _verify(check, run())
            runs[label(config)] = run
    return runs


def _check_peer(
    peer: Peer, inputs: Inputs, check: checks.Check, result: Result, output: Any
) -> None:
    assert peer.restore is not None
    output = peer.restore(output, inputs)
    try:
        check(output)
    except AssertionError:
        check(output, PEER_SLACK)
        note = f"{peer.name} misses our error bound, by less than a factor of {PEER_SLACK}"
        result.notes += [note] * (note not in result.notes)


def _best_variants(
    case: Case, inputs: Inputs, check: checks.Check, result: Result
) -> dict[Peer, Run]:
    """Of the peers with each name whose results are right, the one that wins a short race."""
    variants: dict[str, dict[str, Run]] = {}
    peers = {(peer.name, peer.variant): peer for peer in case.peers}
    prepare = cache(lambda function: function(inputs))  # variants share their repacked weights
    for peer in peers.values():
        with _surviving(result, str(peer)):
            run = _bound(case, peer, prepare(peer.prepare))
            output = run()
            if peer.restore is not None:
                _verify(partial(_check_peer, peer, inputs, check, result), output)
            variants.setdefault(peer.name, {})[peer.variant] = run
    best = {name: fastest(runs, case.burst) for name, runs in variants.items()}
    return {peers[name, variant]: variants[name][variant] for name, variant in best.items()}


def measure(suite: str, case: Case, configs: list[Config], seconds: float) -> Result:
    if GPU and torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()  # loading a kernel needs memory that PyTorch does not hold
    inputs = make_inputs(case)
    plan = hybrid.explain(ours(case), **inputs)
    backends = {step.backend for step in plan.steps if step.config} or {plan.backend}
    result = Result(suite, case.name, "+".join(sorted(backends)), label(plan.config))
    result.unit, result.goal, result.recorded = case.unit, case.goal, case.recorded
    check = case.checker(inputs)
    runs = _checked(case, configs, inputs, check, result)
    swept = [name for name in runs if name not in (OURS, AGAIN)]
    if case.kept:
        result.kept = case.kept(inputs)
    rivals = _best_variants(case, inputs, check, result)
    del check  # and its reference results
    runs |= {peer.name: run for peer, run in rivals.items()}

    timings = race(runs, seconds, 5, case.burst)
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
