"""Times hybrid beside its peers. Prints tables, and writes results.json, .md and .png.

Exits with 1 if a case or a peer failed. A missed goal is reported, but is no failure.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

from . import runner
from .report import Report, machine
from .suites import SUITES


def main(argv: list[str] | None = None) -> int:
    parser = ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--merge", nargs="+", type=Path, metavar="JSON", help="report saved runs")
    runner.add_options(parser)
    options = parser.parse_args(argv)

    if options.merge:
        report = Report.merge(options.merge)
    else:
        report = Report([machine()])
        jobs = runner.select(parser, options.suites or list(SUITES), options.match)
        for result in runner.run(jobs, options):
            report.results.append(result)
            report.save(options.out / "results.json")
    report.save(options.out / "results.json")
    (options.out / "results.md").write_text(report.tables() + "\n")
    print(report.remarks(), report.tables(), sep="\n\n", flush=True)
    report.chart(options.out / "results.png")
    return int(report.failed)


if __name__ == "__main__":
    sys.exit(main())
