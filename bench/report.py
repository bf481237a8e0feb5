"""Results as JSON, tables and a chart."""

import json
import platform
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from tabulate import tabulate

from .case import GPU
from .measure import Result
from .suites import SUITES

MAX_KEPT = 1.1  # of the preactivation's bytes, for backward
_PACKAGES = {"torch", "triton", "nvidia-cutlass-dsl", "quack-kernels", "transformers"}


def machine() -> str:
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name in _PACKAGES}
    device = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU at tiny sizes"
    return ", ".join([device, *sorted(versions)])


def _rate(result: Result, seconds: float | None) -> str:
    if seconds is None:
        return ""
    if result.suite == "compile":
        return f"{seconds:.3g} s"
    if result.suite == "host" or not result.work:
        return f"{seconds * 1e6:.1f} µs"
    rate = result.work / seconds / 1e12
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _verdict(name: str, results: list[Result]) -> tuple[float | None, str]:
    suite, ratios = SUITES[name], [r.ratio for r in results if r.ratio]
    figure = geometric_mean(ratios) if ratios else None
    if any(r.wrong or r.seconds is None for r in results):
        return figure, "FAILED"
    if figure is None:
        return None, "no peer"
    if any(r.kept and r.kept > MAX_KEPT for r in results):
        verdict = "keeps too much"
    elif figure < suite.floor:
        verdict = "under the floor"
    elif min(ratios) < suite.worst * suite.floor:
        verdict = "a case is too slow"
    else:
        verdict = "target met" if suite.target and figure >= suite.target else "floor met"
    rivals = {peer.name for case in suite.cases for peer in case.peers}
    complete = len(ratios) >= len(suite.cases)
    complete &= name == "compile" or all(r.peers.keys() == rivals for r in results)
    return figure, verdict if complete else f"{verdict} (cases or peers missing)"


@dataclass
class Report:
    machines: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)

    @classmethod
    def merge(cls, paths: list[Path]) -> "Report":
        """A later file's result replaces an earlier one's for the same case."""
        saved = [json.loads(path.read_text()) for path in paths]
        rows = {(row["suite"], row["case"]): row for file in saved for row in file["results"]}
        results = [
            Result(**{k: v for k, v in row.items() if k != "ratio"}) for row in rows.values()
        ]
        return cls(sorted({name for file in saved for name in file["machines"]}), results)

    def save(self, path: Path) -> None:
        rows = [asdict(result) | {"ratio": result.ratio} for result in self.results]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machines": self.machines, "results": rows}, indent=1))

    @property
    def failed(self) -> bool:
        return any(result.errors for result in self.results)

    def _by_suite(self) -> dict[str, list[Result]]:
        suites = {name: [r for r in self.results if r.suite == name] for name in SUITES}
        return {name: results for name, results in suites.items() if results}

    def remarks(self) -> str:
        """Each note and error once, with the cases that it concerns."""
        cases = defaultdict(list)
        for result in self.results:
            for remark in [*result.notes, *(f"ERROR {error}" for error in result.errors)]:
                cases[remark].append(f"{result.suite} {result.case}")
        return "\n".join(
            f"[{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}] {remark}"
            for remark, names in cases.items()
        )

    def tables(self) -> str:
        """Markdown: a row for each case, and then one for each suite."""
        cases: list[list[Any]] = []
        suites: list[list[Any]] = []
        for name, results in self._by_suite().items():
            for r in results:
                case = r.case + (f" (keeps {r.kept:.2f}× preact)" if r.kept else "")
                peers = ", ".join(f"{peer} {_rate(r, time)}" for peer, time in r.peers.items())
                ours = "WRONG" if r.wrong else _rate(r, r.seconds) or "FAILED"
                unit = f" {r.unit}" * ours[-1].isdigit()
                cases.append([name, case, r.backend, ours + unit, peers, r.ratio, r.noise])
            figure, verdict = _verdict(name, results)
            worst = min((r.ratio for r in results if r.ratio), default=None)
            noise = max((r.noise for r in results if r.noise is not None), default=None)
            suite = SUITES[name]
            suites.append([name, figure, worst, noise, suite.floor, suite.target, verdict])
        case_headers = ["suite", "case", "backend", "ours", "peers", "ratio", "noise"]
        suite_headers = ["suite", "ratio", "worst", "noise", "floor", "target", "verdict"]
        parts = [
            tabulate(cases, case_headers, "github", floatfmt=[""] * 5 + [".3f", ".1%"]),
            tabulate(
                suites, suite_headers, "github", floatfmt=["", ".3f", ".3f", ".1%", ".2f", ".2f"]
            ),
            "A ratio is the fastest peer's time over ours. " + "; ".join(self.machines),
        ]
        return "\n\n".join(parts)

    def chart(self, path: Path) -> None:
        from matplotlib.figure import Figure

        suites = {
            name: ratios
            for name, results in self._by_suite().items()
            if SUITES[name].target and (ratios := [r.ratio for r in results if r.ratio])
        }
        rows = range(len(suites))
        figure = Figure(figsize=(8, 1.6 + 0.36 * len(suites)), layout="constrained")
        axes = figure.subplots()
        means = [geometric_mean(ratios) for ratios in suites.values()]
        axes.barh(rows, means, height=0.6, color="#9ecae1", label="geometric mean")
        points = [(ratio, row) for row, ratios in enumerate(suites.values()) for ratio in ratios]
        axes.scatter([x for x, _ in points], [y for _, y in points], 12, "#08519c", label="case")
        for goal, color in (("floor", "#d95f02"), ("target", "#1b9e77")):
            goals = [getattr(SUITES[name], goal) for name in suites]
            axes.scatter(goals, rows, 260, color, marker="|", label=goal)
        axes.axvline(1, color="0.4", linewidth=0.8)
        axes.set_yticks(
            rows, [f"{name}  {mean:.2f}" for name, mean in zip(suites, means, strict=True)]
        )
        axes.invert_yaxis()
        axes.set_xlabel("the fastest peer's time over hybrid's (higher is better)")
        axes.set_title("; ".join(name.partition(",")[0] for name in self.machines))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=150)
