"""Compiles every contender in parallel, and then times the cases one at a time on a quiet GPU."""

import os
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue

from tqdm import tqdm

from . import peers
from .case import GPU, Case, Peer
from .first_call import FirstCalls
from .measure import Config, Result, label, measure, preload, warm
from .suites import SUITES
from .worker import Failed, Lost, Worker

# What the timing process imports while it waits for the compilers.
_PRELOAD = {
    "quack": "quack.gemm_interface",
    "transformers": "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "torch": "torch._inductor.compile_fx",
}


@dataclass
class Job:
    """A case, and which of its contenders can run. A config of None is our default."""

    suite: str
    case: Case
    configs: list[Config] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lost: dict[Peer | Config, str] = field(default_factory=dict)


def add_options(parser: ArgumentParser) -> None:
    jobs = min(16, os.cpu_count() or 1) if GPU else 0
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--out", type=Path, default="bench-results", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, help="how long to time each case")
    parser.add_argument("--jobs", type=int, default=jobs, help="processes that compile beforehand")
    parser.add_argument("--timeout", type=float, default=90, help="seconds until a call is hung")


def select(parser: ArgumentParser, suites: list[str], match: str) -> list[Job]:
    if unknown := [name for name in suites if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]}; choose from {', '.join(SUITES)}")
    cases = [(name, case) for name in dict.fromkeys(suites) for case in SUITES[name].cases]
    jobs = [
        Job(name, case)
        for name, case in cases
        if match.replace("×", "x") in case.name.replace("×", "x")
    ]
    if not jobs:
        parser.error("no case is selected")
    return jobs


def _drop_missing_peers(job: Job) -> None:
    reasons = {peer: peers.unavailable(peer) for peer in job.case.peers}
    job.notes += {f"{peer.name} is skipped: {why}" for peer, why in reasons.items() if why}
    job.case = replace(job.case, peers=tuple(peer for peer, why in reasons.items() if not why))


def _compile_tasks(jobs: list[Job]) -> list[tuple[Job, Peer | Config]]:
    """Slowest first. Cases of one suite are kept apart, or they would wait for the same kernel."""
    slow, rest, kernels, position = [], [], set(), Counter[str]()
    for job in jobs:
        position[job.suite] += 1
        contenders: list[Peer | Config] = [None, *job.configs]
        for peer in job.case.peers:
            if peer.compiles and peer.kernel is None:
                slow.append((job, peer))
            elif peer.compiles and (peer.kernel, peer.variant) not in kernels:
                kernels.add((peer.kernel, peer.variant))
                contenders.append(peer)
        rest += [(position[job.suite], job, contender) for contender in contenders]
    slow.sort(key=lambda task: task[1].needs != "transformers")
    return [*slow, *(task[1:] for task in sorted(rest, key=lambda task: task[0]))]


def _compile_all(jobs: list[Job], processes: int, timeout: float) -> None:
    tasks = _compile_tasks(jobs)
    workers = [Worker(timeout) for _ in range(min(processes, len(tasks)))]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    progress = tqdm(total=len(tasks), desc="compiling", mininterval=2)

    def work(job: Job, contender: Peer | Config) -> None:
        worker = idle.get()
        try:
            worker.call(warm, job.case, contender)
        except Lost as error:
            job.lost[contender] = str(error)
        except Failed:  # perhaps only because the GPU is shared; if not, timing will report it
            worker.close()  # which frees its memory
        finally:
            idle.put(worker)
            progress.update()

    with progress, ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(work, *zip(*tasks, strict=True)))
        list(pool.map(Worker.close, workers))


def _time(job: Job, timer: Worker, seconds: float | None) -> Result:
    """Leaves out the contenders that hung or faulted while compiling."""
    case = replace(job.case, peers=tuple(p for p in job.case.peers if p not in job.lost))
    configs = [config for config in job.configs if config not in job.lost]
    result = Result(job.suite, case.name)
    if None not in job.lost:
        result = timer.call(measure, job.suite, case, configs, seconds or 0.3 + 0.04 * len(configs))
    for who, error in job.lost.items():
        name = f"{who.name} {who.variant}" if isinstance(who, Peer) else label(who) or "ours"
        result.errors.append(f"{name}: {error}")
    result.notes += job.notes
    return result


def run(jobs: list[Job], options: Namespace) -> Iterator[Result]:
    """Yields each result as soon as it is known. A failure is a result too."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workers are the parallelism
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
        print(
            "No GPU: tiny sizes run on the CPU, and their times say nothing about hybrid's speed."
        )
    raced = [job for job in jobs if job.suite != "compile"]
    firsts = {job.case.name: FirstCalls(options.timeout) for job in jobs if job.suite == "compile"}
    for job in raced:
        _drop_missing_peers(job)
    modules = {_PRELOAD[peer.needs] for job in raced for peer in job.case.peers if peer.compiles}

    with closing(Worker(options.timeout)) as timer:
        with ThreadPoolExecutor(1 + len(firsts)) as pool:
            pool.submit(timer.call, preload, modules)
            prepared = {name: pool.submit(first.prepare) for name, first in firsts.items()}
            if options.jobs and raced:
                _compile_all(raced, options.jobs, options.timeout)
        for job in tqdm(jobs, desc="timing", mininterval=2):
            try:
                if job.suite == "compile":
                    timer.close()  # which frees its memory
                    prepared[job.case.name].result()
                    yield from firsts[job.case.name].measure(job.case)
                else:
                    yield _time(job, timer, options.seconds)
            except Failed as error:
                yield Result(job.suite, job.case.name, errors=[str(error)])
