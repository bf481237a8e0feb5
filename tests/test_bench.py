"""The benchmarks' plumbing, at tiny sizes on the CPU."""

import json
import os
import time
from dataclasses import replace
from itertools import product
from unittest import mock

import pytest
import torch

from bench import fit, peers, sweep
from bench.__main__ import main
from bench.case import GPU, Peer
from bench.measure import Result, measure
from bench.report import Report
from bench.suites import SUITES
from bench.worker import Failed, Lost, Worker
from hybrid import GemmConfig, ops
from hybrid._rehearsal import TARGETS, problems
from hybrid.backends import cute_sm90
from hybrid.backends.cute_sm90_cost import RATES, nanoseconds

pytestmark = pytest.mark.skipif(GPU, reason="on a GPU, run the benchmarks themselves")


@pytest.mark.parametrize("suite", [name for name in SUITES if name != "compile"])
def test_each_suite_checks_and_times_its_last_case(suite):
    case = SUITES[suite].cases[-1]
    rivals = tuple(peer for peer in case.peers if not peers.unavailable(peer))
    result = measure(suite, replace(case, peers=rivals), [], 0.01)
    assert not result.errors, result.errors[0]
    assert result.seconds > 0 and result.work > 0
    assert result.backend == (case.backend or "torch")
    assert result.peers.keys() == {peer.name for peer in rivals}


def test_a_wrong_result_and_a_broken_peer_are_reported():
    def off_by_a_little(a, b):
        return ops.gemm(a, b, alpha=1.01)

    rivals = (peers.CUBLAS, Peer("broken", lambda a, b: 1 / 0))
    case = replace(SUITES["dense"].cases[0], op=off_by_a_little, peers=rivals)
    report = Report(["here"], [measure("dense", case, [], 0.01)])
    assert report.failed and report.results[0].ratio is None
    assert list(report.results[0].peers) == ["cuBLAS"]
    assert "wrong rows" in report.remarks() and "ZeroDivisionError" in report.remarks()
    assert "WRONG" in report.tables() and "FAILED" in report.tables()


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.0, 1.1, 1.1], "target met"),
        ([0.9, 0.9, 0.9], "floor met"),
        ([0.7, 1.5, 1.5], "a case is too slow"),
        ([0.8, 0.8, 0.9], "under the floor"),
        ([1.1], "target met (cases or peers missing)"),
    ],
)
def test_verdicts(ratios, verdict):
    results = [Result("skinny", "case", seconds=1.0, peers={"cuBLAS": ratio}) for ratio in ratios]
    assert f"| {verdict} " in Report(["here"], results).tables()


def test_a_worker_is_replaced_only_when_it_is_lost():
    worker = Worker(timeout=120)
    first = worker.call(os.getpid)
    with pytest.raises(Failed, match="ValueError"):
        worker.call(int, "x")
    assert worker.call(os.getpid) == first
    with pytest.raises(Lost, match="died"):
        worker.call(os._exit, 1)
    worker._timeout = 0.1
    with pytest.raises(Lost, match="hung"):
        worker.call(time.sleep, 60)


@pytest.fixture
def out(tmp_path):
    with mock.patch.dict(os.environ):  # a run sets variables for its workers
        yield f"--out={tmp_path}"


def test_run_and_merge(out, tmp_path, capsys):
    assert main(["dense", "compile", "--match=4096x4096", "--jobs=1", out]) == 0
    printed = capsys.readouterr().out
    assert "quack is skipped" in printed and "warm" in printed
    assert (tmp_path / "results.png").stat().st_size > 0
    newer = Result("dense", "4096×4096×4096", seconds=1.0, peers={"cuBLAS": 1.25})
    Report(["elsewhere"], [newer]).save(tmp_path / "newer.json")
    merged = Report.merge([tmp_path / "results.json", tmp_path / "newer.json"])
    assert [result.suite for result in merged.results] == ["dense", "compile", "compile"]
    assert merged.results[0].ratio == 1.25 and len(merged.machines) == 2


def test_sweep(out, tmp_path, capsys):
    configs = "grid(tile_m=[32, 64], tile_n=64) + grid(tile_m=48)"
    args = ["--shapes", "64x64x64", "--backend", "triton", "--peers", "--configs", configs]
    assert sweep.main([*args, out]) == 0
    assert "tile_m=48 is declined" in capsys.readouterr().out
    (result,) = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert list(result["configs"]) == ["tile_m=32 tile_n=64", "tile_m=64 tile_n=64"]
    assert result["backend"] == "triton" and list(result["peers"]) == ["cuBLAS"]


def test_the_fit_learns_a_gpu_on_which_splitting_k_costs_more():
    truth, device = RATES._replace(split=3 * RATES.split), TARGETS["sm_90a"].device

    def products():
        for m, n, k in product((8, 100), (512, 1024, 2048), (2048, 4096)):
            ops.gemm(*(torch.empty(shape, dtype=torch.bfloat16) for shape in ((m, k), (k, n))))

    samples = []
    for problem in problems(products, device):
        seconds = {
            config: nanoseconds(problem, cute_sm90.variant(problem, config), config.split_k, truth)
            / 1e9
            for config in cute_sm90.candidates(problem, device, GemmConfig())[:16]
        }
        samples.append(fit.Sample(str(problem), problem, seconds))
    assert min(fit.chosen_speed(sample, RATES) for sample in samples) < 0.95
    fitted = fit.fit(samples)
    assert min(fit.chosen_speed(sample, fitted) for sample in samples) > 0.98


def test_the_fit_times_and_saves_its_problems(tmp_path, capsys):
    fit.main(["--measure", "2", "--no-fit", "--seconds", "0.01", "--out", str(tmp_path)])
    measured = capsys.readouterr().out.splitlines()[-1]
    fit.main(["--no-fit", "--out", str(tmp_path)])
    assert " of 2, " in measured and capsys.readouterr().out.splitlines() == [measured]
