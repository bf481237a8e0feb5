"""Fits the Hopper cost model's rates, and reports how often it picks a config near the best.

  python -m bench.fit --measure 120    on an H100: time random model-like problems, then fit
  python -m bench.fit                  anywhere: fit to the timings saved by that

--rates chooses another set: that of short plain products, or of plain FP8 ones.
Every fourth problem is kept out of the fit, to judge it. The rates are printed, not installed.
"""

import pickle
import random
from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import exp, log
from statistics import geometric_mean
from typing import NamedTuple

from numpy import average

import hybrid
from hybrid import GemmConfig, ops
from hybrid._backends.cute import sm90 as cute_sm90
from hybrid._backends.cute.sm90 import heuristic as cute_sm90_heuristic
from hybrid._backends.cute.sm90.cost import (
    FP8_RATES,
    RATES,
    SHORT_RATES,
    Rates,
    nanoseconds,
    rates_for,
)
from hybrid._backends.cute.sm90.swap import oriented
from hybrid._core.problem import Problem

from . import inputs, runner
from .case import Case
from .measure import label, make_inputs
from .models import PROJECTIONS
from .suites import dense, drawn, gemm_case, quantized

_RIVALS = 10  # of the model's own best configs, timed for each problem
_WIDTHS = (512, 768, 896, 1024, 1536, 2048, 2560, 2880, 3072, 3584, 4096, 5120, 7168)
_STIFFNESS = 0.03  # the price of moving a rate, which holds those that no problem tests


class Sample(NamedTuple):
    name: str
    problem: Problem
    seconds: dict[GemmConfig, float]


def _case(rng: random.Random, index: int) -> Case:
    def between(low: int, high: int) -> int:
        return round(exp(rng.uniform(log(low), log(high))))

    hidden, inner = rng.choice(_WIDTHS[3:]), rng.choice(_WIDTHS[:9])
    n, k = rng.choice(_WIDTHS) * rng.choice((1, 1, 2, 3)), rng.choice(_WIDTHS)
    experts, top = rng.choice((8, 16, 32, 64)), rng.choice((2, 4, 8))
    model = inputs.Model(between(64, 1500) * experts // top, experts, top, hidden, inner)
    serving = model._replace(tokens=between(8, 128), experts=2 * experts)
    few, many = between(4, 1000), between(1000, 12000)
    kinds = {
        "few rows": (ops.gemm, inputs.dense, few, n, k),
        "many rows": (ops.gemm, inputs.dense, many, n, k),
        "up": (ops.gemm, inputs.grouped, model, "up"),
        "gather": (ops.gemm_act, inputs.gather, model),
        "act": (ops.gemm_act, inputs.act, rng.choice(("swiglu", "gelu_tanh")), many, n, k),
        "down": (ops.gemm, inputs.grouped, model, "down"),
        "dact": (ops.gemm_dact, inputs.dact, many, n, k),
        "wgrad": (ops.gemm, inputs.wgrad, model),
        "large": (ops.gemm, inputs.dense, between(4000, 16000), 2 * hidden, 2 * inner),
        "symmetric": (ops.gemm_symmetric, inputs.symmetric, hidden, k),
        "serving": (ops.gemm_act, inputs.gather, serving),
    }
    if index % (len(kinds) + 1) == len(kinds):
        return quantized(dense((between(1, 500), n, 2 * k)), None, "mxfp4")
    kind, (op, make, *sizes) = list(kinds.items())[index % (len(kinds) + 1)]
    return gemm_case(f"{kind} {' '.join(map(str, sizes))}", op, partial(make, *sizes))


def _short_case(rng: random.Random, index: int) -> Case:
    rows, (_, n, k) = round(2 ** rng.uniform(0, 13)), rng.choice(PROJECTIONS)
    kinds = {"forward": (rows, n, k), "dgrad": (rows, k, n), "wgrad": (n, k, rows)}
    kind, sizes = list(kinds.items())[index % 3]
    return drawn.product(kind, *sizes)


def _fp8_case(rng: random.Random, index: int) -> Case:
    rows, (_, n, k) = round(2 ** rng.uniform(0, 13.5)), rng.choice(PROJECTIONS)
    if index % 3 == 2:
        return drawn.rowwise_product("fp8_row", rows, n, k)
    return drawn.fp8_block_product(rows, n, k)


_SETS = {
    "general": (RATES, _case),
    "short": (SHORT_RATES, _short_case),
    "fp8": (FP8_RATES, _fp8_case),
}


def measure(options: Namespace) -> Iterator[Sample]:
    rng, jobs, problems = random.Random(options.seed), [], []
    for index in range(options.measure):
        case = _SETS[options.rates][1](rng, index)
        problem = hybrid.explain(case.op, **make_inputs(case)).steps[-1].problem
        assert problem
        configs = list(cute_sm90_heuristic.ranked(problem, GemmConfig()))[:_RIVALS]
        jobs.append(runner.Job("fit", replace(case, peers=()), list(configs)))
        problems.append(problem)
    for job, problem, result in zip(jobs, problems, runner.run(jobs, options), strict=True):
        print(*result.errors, sep="\n", end="\n" * bool(result.errors))
        timed = {config: result.configs.get(label(config)) for config in job.configs if config}
        yield Sample(job.case.name, problem, {c: time for c, time in timed.items() if time})


def _modelled(sample: Sample, rates: Rates) -> list[float]:
    problem = sample.problem
    return [
        nanoseconds(oriented(problem, c), cute_sm90.variant(problem, c), c.split_k or 1, rates)
        for c in sample.seconds
    ]


def _residuals(sample: Sample, rates: Rates) -> list[float]:
    """Mostly ratios, among the configs that are fast or seem so. Absolute time sets the scale."""
    times, guesses = list(sample.seconds.values()), _modelled(sample, rates)
    pairs = list(zip(guesses, times, strict=True))
    errors = [log(guess / time / 1e9) for guess, time in pairs]
    weights = [max(min(times) / time, min(guesses) / guess) ** 8 for guess, time in pairs]
    mean = float(average(errors, weights=weights))
    return [mean / 8] + [w * (error - mean) for w, error in zip(weights, errors, strict=True)]


def fit(samples: list[Sample], start: Rates = RATES) -> Rates:
    from scipy.optimize import least_squares

    def rates(moves: list[float]) -> Rates:
        return Rates(*(rate * exp(move) for rate, move in zip(start, moves, strict=True)))

    def residuals(moves: list[float]) -> list[float]:
        trial = rates(moves)
        errors = [error for sample in samples for error in _residuals(sample, trial)]
        return errors + [_STIFFNESS * move for move in moves]

    found = least_squares(residuals, [0.0] * len(RATES), bounds=(-2, 1.2), max_nfev=30)
    return Rates(*(float(f"{rate:.3g}") for rate in rates(found.x)))


def chosen_speed(sample: Sample, rates: Rates) -> float:
    """Of the config that the model picks, as a share of the best one's."""
    _, seconds = min(zip(_modelled(sample, rates), sample.seconds.values(), strict=True))
    return min(sample.seconds.values()) / seconds


def verdict(samples: list[Sample], rates: Rates) -> str:
    speeds = [chosen_speed(sample, rates) for sample in samples]
    worst = samples[speeds.index(min(speeds))].name
    return (
        f"within 5% on {sum(speed >= 0.95 for speed in speeds)} of {len(speeds)}, "
        f"mean {geometric_mean(speeds):.3f}, worst {min(speeds):.3f} ({worst})"
    )


def main(argv: list[str] | None = None) -> None:
    parser = ArgumentParser(
        "python -m bench.fit", description=__doc__, formatter_class=RawDescriptionHelpFormatter
    )
    parser.add_argument("--measure", type=int, metavar="PROBLEMS")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-fit", action="store_true", help="only judge the present rates")
    parser.add_argument("--rates", choices=_SETS, default="general")
    runner.add_options(parser)
    options = parser.parse_args(argv)
    saved = options.out / "fit.pickle"
    if options.measure:
        options.out.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(pickle.dumps([tuple(sample) for sample in measure(options)]))
    samples = [Sample(*fields) for fields in pickle.loads(saved.read_bytes()) if fields[-1]]
    present = _SETS[options.rates][0]
    samples = [sample for sample in samples if rates_for(sample.problem) is present]
    print("present rates:", verdict(samples, present))
    if not options.no_fit:
        rates = fit([sample for index, sample in enumerate(samples) if index % 4], present)
        print("fitted rates:", verdict(samples, rates))
        print("kept out of the fit:", verdict(samples[::4], rates), rates, sep="\n")


if __name__ == "__main__":
    main()
