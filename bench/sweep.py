"""Times an op under many configs, beside its default. Prints a ranking and writes sweep.json.

CONFIGS is a JSON file that holds a list of GemmConfig fields, or a Python expression for such a
list. In an expression, grid() gives every combination of the values that are lists:

  python -m bench.sweep dense act --configs \\
      "grid(tile_m=128, tile_n=[128, 192], pingpong=True) + grid(tile_m=256, swizzle=[4, 8])"
"""

import json
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from hybrid import GemmConfig

from . import runner
from .measure import Config, Result
from .report import Report, machine
from .suites import dense


def grid(**knobs: Any) -> list[dict[str, Any]]:
    choices = [value if isinstance(value, list) else [value] for value in knobs.values()]
    return [dict(zip(knobs, values, strict=True)) for values in product(*choices)]


def configs(text: str) -> list[Config]:
    listed = (
        json.loads(Path(text).read_text()) if text.endswith(".json") else eval(text, {"grid": grid})
    )
    return list(dict.fromkeys(GemmConfig(**knobs) for knobs in listed))


def shape(text: str) -> tuple[int, int, int]:
    m, n, k = map(int, text.replace("×", "x").split("x"))
    return m, n, k


def ranking(result: Result, top: int) -> str:
    """Each contender's speed, as a multiple of the default's."""
    title = f"{result.suite} {result.case}"
    if not result.seconds or not result.work:
        return f"{title}: FAILED"
    lines = [
        f"{title}: {'WRONG, ' * result.wrong}{result.seconds * 1e6:.1f} µs ±{result.noise:.1%}, "
        f"{result.work / result.seconds / 1e12:.4g} {result.unit}, {result.backend} {result.config}"
    ]
    entries = sorted(result.configs.items(), key=lambda entry: entry[1])[:top]
    entries += [(f"{name} {result.variants[name]}", time) for name, time in result.peers.items()]
    lines += [f"  {result.seconds / time:.3f}  {name}" for name, time in entries]
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser(
        "python -m bench.sweep", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help="suites of GEMM ops")
    parser.add_argument("--configs", type=configs, default=[])
    parser.add_argument("--shapes", nargs="+", type=shape, default=[], metavar="MxNxK")
    parser.add_argument("--backend", help="force this backend")
    parser.add_argument("--peers", nargs="*", metavar="NAME", help="time these peers, or all")
    parser.add_argument("--top", type=int, default=5, help="configs to print for each case")
    runner.add_options(parser)
    options = parser.parse_args(argv)

    jobs = [runner.Job("shape", dense(sizes)) for sizes in options.shapes]
    if options.suites or not jobs:
        jobs += runner.select(parser, options.suites, options.match)
    for job in jobs:
        if job.suite == "compile" or not job.case.op.__name__.startswith("gemm"):
            parser.error(f"{job.suite} has no config to sweep")
        named = options.peers or [peer.name for peer in job.case.peers if options.peers is not None]
        peers = tuple(peer for peer in job.case.peers if peer.name in named)
        job.case = replace(job.case, peers=peers, backend=options.backend or job.case.backend)
        job.configs = options.configs

    report = Report([machine()])
    for result in runner.run(jobs, options):
        report.results.append(result)
        report.save(options.out / "sweep.json")
        tqdm.write(ranking(result, options.top))
    print(report.remarks())
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
