"""Compiles every contender in parallel, and then times the cases one at a time on a quiet GPU."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from queue import SimpleQueue

from tqdm import tqdm

from . import peers
from .case import GPU, Case, Peer
from .first_call import FirstCalls
from .measure import Config, Result, label, measure, preload, warm
from .models import Draw
from .suites import SUITES, suites
from .worker import Failed, Hung, Worker

_OURS_COMPILES = 6  # seconds, roughly
_OUT_OF_MEMORY = re.compile("out.?of.?memory|alloc", re.IGNORECASE)


@dataclass
class Job:
    """A case, and which of its contenders can run. A config of None is our default."""

    suite: str
    case: Case
    configs: list[Config] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lost: dict[Peer | Config, str] = field(default_factory=dict)


Task = tuple[Job, Peer | Config]


def add_options(parser: ArgumentParser) -> None:
    jobs = min(16, os.cpu_count() or 1) if GPU else 0
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--out", type=Path, default="bench-results", help="(default: %(default)s)")
    parser.add_argument("--seconds", type=float, help="how long to time each case")
    parser.add_argument("--jobs", type=int, default=jobs, help="processes that compile beforehand")
    parser.add_argument("--timeout", type=float, default=120, help="seconds until a call is hung")


def select(
    parser: ArgumentParser, names: list[str], match: str, draw: Draw | None = None
) -> list[Job]:
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"no suite is named {unknown[0]}; choose from {', '.join(SUITES)}")
    table = suites(draw or Draw())
    jobs = [
        Job(name, case)
        for name in dict.fromkeys(names)
        for case in table[name].cases
        if match.replace("×", "x") in case.name.replace("×", "x")
    ]
    if not jobs:
        parser.error("no case is selected")
    return jobs


def first_and_last(jobs: list[Job]) -> list[Job]:
    """Of each suite."""
    groups = [list(group) for _, group in groupby(jobs, lambda job: job.suite)]
    return [job for group in groups for job in group[:1] + group[1:][-1:]]


def _drop_missing_peers(job: Job) -> None:
    reasons = {peer: peers.unavailable(peer) for peer in job.case.peers}
    job.notes += {f"{peer.name} is skipped: {why}" for peer, why in reasons.items() if why}
    job.case = replace(job.case, peers=tuple(peer for peer, why in reasons.items() if not why))


def _compile_tasks(jobs: list[Job]) -> list[Task]:
    """Slowest first. Cases of one suite are kept apart, or they would wait for the same kernel."""
    tasks: list[tuple[float, int, Task]] = []
    kernels, position = set(), Counter[str]()
    for job in jobs:
        position[job.suite] += 1
        seconds: dict[Peer | Config, float] = dict.fromkeys([None, *job.configs], _OURS_COMPILES)
        if job.case.op.__name__ == "moe":
            seconds[None] *= 3
        for peer in job.case.peers:
            if peer.compiles and (peer.kernel, str(peer)) not in kernels:
                seconds[peer] = peer.compiles
                if peer.kernel:
                    kernels.add((peer.kernel, str(peer)))
        tasks += [(-time, position[job.suite], (job, who)) for who, time in seconds.items()]
    return [task for *_, task in sorted(tasks, key=lambda entry: entry[:2])]


def _give_up_on(peer: Peer, suite: str, jobs: list[Job]) -> None:
    """Leaves the peer out of its suite, where it would cost a timeout for each case."""
    for job in jobs:
        for variant in job.case.peers:
            if (job.suite, variant.name) == (suite, peer.name):
                job.lost.setdefault(variant, "left out, since it hung on other cases")


def _compile_all(jobs: list[Job], tasks: list[Task], processes: int, timeout: float) -> list[Task]:
    """Returns the tasks that ran out of the memory that the workers share."""
    workers = [Worker(timeout) for _ in range(min(processes, len(tasks)))]
    idle: SimpleQueue[Worker] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    progress = tqdm(total=len(tasks), desc="compiling", mininterval=2)
    crowded_out, hangs = [], Counter[tuple[str, str]]()

    def work(job: Job, contender: Peer | Config) -> None:
        worker = idle.get()
        try:
            if contender not in job.lost:
                worker.call(warm, job.case, contender)
        except Failed as error:
            if _OUT_OF_MEMORY.search(str(error)):
                worker.close()  # which frees its memory
                crowded_out.append((job, contender))
            else:
                job.lost[contender] = str(error)
                tqdm.write(f"[{job.suite} {job.case.name}] {_name(contender)}: {error}")
            if isinstance(error, Hung) and isinstance(contender, Peer):
                hangs[job.suite, contender.name] += 1
                if contender.kernel or hangs[job.suite, contender.name] > 1:
                    _give_up_on(contender, job.suite, jobs)
        finally:
            idle.put(worker)
            progress.update()

    with progress, ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(work, *zip(*tasks, strict=True)))
        list(pool.map(Worker.close, workers))
    return crowded_out


def _name(contender: Peer | Config) -> str:
    return str(contender) if isinstance(contender, Peer) else label(contender) or "ours"


def _time(job: Job, timer: Worker, seconds: float | None) -> Result:
    """Leaves out the contenders that failed while compiling."""
    lost = {_name(contender): error for contender, error in job.lost.items()}
    case = replace(job.case, peers=tuple(p for p in job.case.peers if str(p) not in lost))
    configs = [config for config in job.configs if config not in job.lost]
    result = Result(job.suite, case.name)
    if None not in job.lost:
        result = timer.call(measure, job.suite, case, configs, seconds or 0.3 + 0.04 * len(configs))
    result.errors += [f"{name}: {error}" for name, error in lost.items()]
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
    firsts = {
        id(job): FirstCalls(job.case, options.timeout) for job in jobs if job.suite == "compile"
    }
    for job in raced:
        _drop_missing_peers(job)
    # The timing process imports these while it waits for the compilers.
    modules = {peer.needs for job in raced for peer in job.case.peers}

    with closing(Worker(options.timeout)) as timer:
        with ThreadPoolExecutor(1 + len(firsts)) as pool:
            pool.submit(timer.call, preload, modules)
            prepared = {key: pool.submit(first.prepare) for key, first in firsts.items()}
            if options.jobs and raced:
                again = _compile_all(raced, _compile_tasks(raced), options.jobs, options.timeout)
                if again:  # what still does not fit is left to the timing process
                    _compile_all(raced, again, max(1, options.jobs // 4), options.timeout)
        for job in tqdm(jobs, desc="timing", mininterval=2):
            try:
                if job.suite == "compile":
                    timer.close()  # which frees its memory
                    prepared[id(job)].result()
                    yield from firsts[id(job)].measure()
                else:
                    yield _time(job, timer, options.seconds)
            except Failed as error:
                yield Result(job.suite, job.case.name, errors=[str(error)])
