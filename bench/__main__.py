"""Times hybrid beside its peers. Prints tables, and writes results.json, .md and .png.

Exits with 1 if a case or a peer failed. A missed goal is reported, but is no failure.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

from . import runner
from .models import Draw
from .report import Report, machine
from .suites import SUITES


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--merge", nargs="+", type=Path, metavar="JSON", help="report saved runs")
    draw = Draw()
    parser.add_argument("--seed", type=int, default=draw.seed, help="of the drawn suites")
    parser.add_argument("--count", type=int, default=draw.size, help="shapes in each drawn suite")
    parser.add_argument(
        "--smoke", action="store_true", help="only each suite's first and last case"
    )
    runner.add_options(parser)
    options = parser.parse_args(argv)

    if options.merge:
        report = Report.merge(options.merge)
    else:
        draw = Draw(options.seed, options.count)
        report = Report([machine()], draws=[draw])
        jobs = runner.select(parser, options.suites or list(SUITES), options.match, draw)
        for result in runner.run(runner.first_and_last(jobs) if options.smoke else jobs, options):
            report.results.append(result)
            report.save(options.out / "results.json")
    report.save(options.out / "results.json")
    (options.out / "results.md").write_text(report.tables() + "\n")
    print(report.remarks(), report.tables(), sep="\n\n", flush=True)
    report.chart(options.out / "results.png")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
