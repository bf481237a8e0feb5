"""Results as JSON, tables and a chart."""

import json
import platform
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import distributions
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from tabulate import tabulate

from .case import GPU, MICROSECONDS, Case
from .measure import Result
from .models import Draw
from .suites import SUITES, suites

MAX_KEPT = 1.1  # of the preactivation's bytes, for backward
_PACKAGES = {
    *("torch", "triton", "nvidia-cutlass-dsl", "transformers"),
    *("quack-kernels", "sgl-deep-gemm", "sonic-moe", "humming-kernels"),
}
_RECORDED = "recorded on an H100"


def machine() -> str:
    versions = {f"{d.name} {d.version}" for d in distributions() if d.name in _PACKAGES}
    device = torch.cuda.get_device_name() if GPU else f"{platform.machine()} CPU at tiny sizes"
    return ", ".join([device, *sorted(versions)])


def _rate(result: Result, seconds: float | None) -> str:
    if seconds is None:
        return ""
    if result.suite == "compile":
        return f"{seconds:.3g} s"
    if result.unit == MICROSECONDS or not result.work:
        return f"{seconds * 1e6:.1f} µs"
    rate = result.work / seconds / 1e12
    return f"{rate:.0f}" if rate >= 100 else f"{rate:.3g}"


def _verdict(name: str, results: list[Result], cases: list[Case]) -> tuple[float | None, str]:
    suite, ratios = SUITES[name], [r.ratio for r in results if r.ratio]
    figure = geometric_mean(ratios) if ratios else None
    if any(r.wrong or r.seconds is None for r in results):
        return figure, "FAILED"
    if figure is None:
        return None, "no peer"
    if suite.floor is None:
        verdict = "no goal"
    elif any(r.kept and r.kept > MAX_KEPT for r in results):
        verdict = "keeps too much"
    elif figure < suite.floor:
        verdict = "under the floor"
    elif min(ratios) < suite.worst * suite.floor:
        verdict = "a case is too slow"
    else:
        verdict = "target met" if suite.target and figure >= suite.target else "floor met"
    if name == "compile":
        complete = len(ratios) >= 2 * len(suite.cases)
    else:
        timed = {(r.case, peer) for r in results for peer in r.peers}
        complete = all((case.name, peer.name) in timed for case in cases for peer in case.peers)
    return figure, verdict if complete else f"{verdict} (cases or peers missing)"


def _case_row(r: Result) -> list[Any]:
    case = r.case + (f" (keeps {r.kept:.2f}× preact)" if r.kept else "")
    ours = "WRONG" if r.wrong else _rate(r, r.seconds) or "FAILED"
    ours += f" {r.unit}" * ours[-1].isdigit()
    if r.goal and r.ratio:
        ours += f", {r.goal / r.ratio:.2f}× the peer's (goal {r.goal:g}×)"
    peers = [
        f"{peer} {_rate(r, time)}" for peer, time in sorted(r.peers.items(), key=lambda p: p[1])
    ]
    strongest, *others = peers or [""]
    if r.recorded:
        others.append(f"[{_RECORDED}, not in this run: {_rate(r, r.recorded)}]")
    return [r.suite, case, r.backend, ours, strongest, ", ".join(others), r.ratio, r.noise]


def _with_recorded(r: Result) -> Result:
    return replace(r, peers=r.peers | {_RECORDED: r.recorded}) if r.recorded else r


@dataclass
class Report:
    machines: list[str] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=lambda: [Draw()])

    @classmethod
    def merge(cls, paths: list[Path]) -> "Report":
        """A later file's result replaces an earlier one's for the same case."""
        saved = [json.loads(path.read_text()) for path in paths]
        rows = {(row["suite"], row["case"]): row for file in saved for row in file["results"]}
        results = [
            Result(**{k: v for k, v in row.items() if k != "ratio"}) for row in rows.values()
        ]
        machines = {name for file in saved for name in file["machines"]}
        draws = {Draw(*draw) for file in saved for draw in file.get("draws", [])}
        return cls(sorted(machines), results, sorted(draws) or [Draw()])

    def save(self, path: Path) -> None:
        rows = [asdict(result) | {"ratio": result.ratio} for result in self.results]
        path.parent.mkdir(parents=True, exist_ok=True)
        saved = {"machines": self.machines, "draws": self.draws, "results": rows}
        path.write_text(json.dumps(saved, indent=1))

    @property
    def failed(self) -> bool:
        return any(result.errors for result in self.results)

    def _by_suite(self) -> dict[str, list[Result]]:
        grouped = {name: [r for r in self.results if r.suite == name] for name in SUITES}
        return {name: results for name, results in grouped.items() if results}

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

    def _suite_row(self, name: str, results: list[Result], note: str = "") -> list[Any]:
        cases = [case for draw in self.draws for case in suites(draw)[name].cases]
        figure, verdict = _verdict(name, results, cases)
        worst = min((r.ratio for r in results if r.ratio), default=None)
        noise = max((r.noise for r in results if r.noise is not None), default=None)
        wins = Counter(r.strongest for r in results if r.peers).most_common()
        strongest = ", ".join(f"{peer} ({count})" if wins[1:] else peer for peer, count in wins)
        suite = SUITES[name]
        return [name + note, strongest, figure, worst, noise, suite.floor, suite.target, verdict]

    def tables(self) -> str:
        """Markdown: a row for each case, and then one for each suite."""
        cases: list[list[Any]] = []
        totals = []
        comparable = all("H100" in name for name in self.machines)
        for name, results in self._by_suite().items():
            cases += map(_case_row, results)
            totals.append(self._suite_row(name, results))
            if comparable and any(r.recorded for r in results):
                both = [_with_recorded(r) for r in results]
                totals.append(self._suite_row(name, both, ", counting recorded times"))
        case_headers = ["suite", "case", "backend", "ours", "strongest peer", "others"]
        suite_headers = ["suite", "strongest peer", "ratio", "worst", "noise", "floor", "target"]
        suite_formats = ["", "", ".3f", ".3f", ".1%", ".2f", ".2f"]
        draws = " and ".join(f"seed {seed}, count {count}" for seed, count in self.draws)
        parts = [
            tabulate(cases, [*case_headers, "ratio", "noise"], "github", [""] * 6 + [".3f", ".1%"]),
            tabulate(totals, [*suite_headers, "verdict"], "github", suite_formats),
            "A ratio is the strongest peer's time over ours, times the case's goal if it has one. "
            f"Drawn with {draws}. " + "; ".join(self.machines),
        ]
        return "\n\n".join(parts)

    def chart(self, path: Path) -> None:
        from matplotlib.figure import Figure

        charted = {
            name: ratios
            for name, results in self._by_suite().items()
            if SUITES[name].target and (ratios := [r.ratio for r in results if r.ratio])
        }
        rows = range(len(charted))
        figure = Figure(figsize=(8, 1.6 + 0.36 * len(charted)), layout="constrained")
        axes = figure.subplots()
        means = [geometric_mean(ratios) for ratios in charted.values()]
        axes.barh(rows, means, height=0.6, color="#9ecae1", label="geometric mean")
        points = [(ratio, row) for row, ratios in enumerate(charted.values()) for ratio in ratios]
        axes.scatter([x for x, _ in points], [y for _, y in points], 12, "#08519c", label="case")
        for goal, color in (("floor", "#d95f02"), ("target", "#1b9e77")):
            goals = [getattr(SUITES[name], goal) for name in charted]
            axes.scatter(goals, rows, 260, color, marker="|", label=goal)
        axes.axvline(1, color="0.4", linewidth=0.8)
        axes.set_yticks(
            rows, [f"{name}  {mean:.2f}" for name, mean in zip(charted, means, strict=True)]
        )
        axes.invert_yaxis()
        axes.set_xlabel("the fastest peer's time over hybrid's (higher is better)")
        axes.set_title("; ".join(name.partition(",")[0] for name in self.machines))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, dpi=150)
