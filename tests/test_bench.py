"""The benchmarks' plumbing, at tiny sizes on the CPU."""

import json
import os
import pickle
import sys
import time
from dataclasses import replace
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bench import binds, first_call, fit, inputs, peers, runner, sweep
from bench.__main__ import main
from bench.case import GPU, Peer
from bench.measure import Result, measure
from bench.models import MAX_ROWS, Draw, Model
from bench.peers import moe_glue, pytorch, quack
from bench.report import Report
from bench.suites import SUITES, suites
from bench.worker import Failed, Hung, Lost, Worker
from hybrid import GemmConfig, explain, ops
from hybrid._backends.cute import sm90 as cute_sm90
from hybrid._backends.cute.sm90.cost import RATES, nanoseconds
from hybrid._cli.dry_run import problems
from hybrid._core.architectures import ARCHITECTURES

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


@pytest.mark.parametrize("case", SUITES["host"].cases, ids=lambda case: case.name)
def test_each_host_case_is_held_to_its_own_goal(case):
    result = measure("host", case, [], 0.01)
    assert not result.errors, result.errors[0]
    (pytorch_seconds,) = result.peers.values()
    assert result.ratio == pytest.approx(case.goal * pytorch_seconds / result.seconds)
    assert f"(goal {case.goal:g}×)" in Report(["here"], [result]).tables()


def test_batch_invariant_cases_are_explained_in_that_mode():
    case = next(c for c in SUITES["batch_invariant"].cases if c.op.__name__ == "moe")
    x = case.inputs()
    plans = (explain(op, **x) for op in (case.op, case.peers[0].function))
    ours, default = ({s.problem.batch_invariant for s in p.steps if s.problem} for p in plans)
    assert (ours, default) == ({True}, {False})


def test_no_token_count_comes_twice():
    counts, x = [], inputs.moe(Model(100, 8, 2, 32, 32))
    run = binds.new_token_counts(lambda x, ids, weights, w1, w2: counts.append(len(ids)), x)
    with pytest.raises(StopIteration):
        while True:
            run()
    assert sorted(counts) == list(range(40, 101))


def test_only_first_steps_count_as_waiting_for_a_compiler(monkeypatch):
    seen, clock = set(), [0.0]

    def moe(x, *others):
        clock[0] += 1 if len(x) in seen else 3
        seen.add(len(x))
        return ops.moe(x, *others)

    monkeypatch.setattr(first_call, "perf_counter", lambda: clock[0])
    result = first_call._further_token_counts(replace(SUITES["compile"].cases[-1], op=moe))
    assert result.seconds == 2 * len(seen) > 2 and result.ratio == 5 / result.seconds


def test_draws_follow_their_seed_and_cover_all_row_counts():
    def names(draw):
        return [case.name for case in suites(draw)["fp8_block"].cases]

    assert names(Draw(1, 7)) != names(Draw(2, 7)) and len(names(Draw(1, 7))) == 7
    problems = Draw(5, 14).problems("any", 128)
    assert problems == Draw(5, 14).problems("any", 128)
    assert all(2**i <= rows <= 2 ** (i + 1) <= MAX_ROWS for i, (rows, _) in enumerate(problems))
    assert all(projection.k % 128 == 0 for _, projection in problems)


def test_a_wrong_result_and_a_broken_peer_are_reported():
    def off_by_a_little(a, b):
        return ops.gemm(a, b, alpha=1.01)

    rivals = (pytorch.CUBLAS, Peer("broken", lambda a, b: 1 / 0))
    case = replace(SUITES["dense"].cases[0], op=off_by_a_little, peers=rivals)
    report = Report(["here"], [measure("dense", case, [], 0.01)])
    assert report.failed and report.results[0].ratio is None
    assert list(report.results[0].peers) == ["cuBLAS"]
    assert "wrong rows" in report.remarks() and "ZeroDivisionError" in report.remarks()
    assert "WRONG" in report.tables() and "FAILED" in report.tables()


def test_peers_are_checked_and_the_strongest_is_named():
    def scaled(factor):
        return lambda a, b: (factor * a.float() @ b.float()).bfloat16()

    rivals = (Peer("wrong", scaled(1.05)), Peer("rough", scaled(1.006)), pytorch.CUBLAS)
    result = measure("dense", replace(SUITES["dense"].cases[0], peers=rivals), [], 0.01)
    assert result.peers.keys() == {"rough", "cuBLAS"} and not result.wrong
    assert [error.partition(":")[0] for error in result.errors] == ["wrong"]
    assert [note.partition(",")[0] for note in result.notes] == ["rough misses our error bound"]
    result.peers = {"rough": 2.0, "cuBLAS": 1.0}
    *_, row = Report(["here"], [result]).tables().split("\n\n")[1].splitlines()
    assert row.split("|")[2].strip() == "cuBLAS"


@pytest.mark.parametrize("index", [0, -1], ids=["contiguous", "masked"])
def test_deep_gemm_gets_its_layouts(index, monkeypatch):
    def values(operand, rows_per_scale):
        data, scales = operand
        scales = scales.repeat_interleave(rows_per_scale, -2).repeat_interleave(128, -1)
        assert rows_per_scale > 1 or (operand[1].stride(-2), operand[1].stride(-1) % 4) == (1, 0)
        return data.float() * scales

    def contiguous(a, b, out, layout):
        for start in range(0, len(out), 128):
            rows = slice(start, start + 128)
            out[rows] = values(a, 1)[rows] @ values(b, 128)[layout[start]].T

    def masked(a, b, out, masked_m, expected_m):
        assert masked_m.min() <= expected_m <= masked_m.max()
        out.copy_(values(a, 1) @ values(b, 128).mT)

    library = SimpleNamespace(
        m_grouped_fp8_gemm_nt_contiguous=contiguous, fp8_m_grouped_gemm_nt_masked=masked
    )
    monkeypatch.setitem(sys.modules, "deep_gemm", library)
    monkeypatch.setattr(inputs, "_size", lambda size: min(size, 256))  # two blocks each way
    result = measure("fp8_grouped", SUITES["fp8_grouped"].cases[index], [], 0.01)
    assert not result.errors and not result.notes and list(result.peers) == ["DeepGEMM"]


def test_quack_gets_gate_and_up_in_turn():
    x = torch.randn(3, 8, 4)
    mixed = quack.interleaved(x, 1)
    assert torch.equal(mixed[:, 0::2], x[:, :4]) and torch.equal(mixed[:, 1::2], x[:, 4:])
    assert torch.equal(quack.in_halves(mixed, 1), x)


@pytest.mark.parametrize(("tokens", "block"), [(1, 8), (40, 16), (2100, 24)])
def test_the_peers_routing_pads_each_expert_to_whole_blocks(tokens, block):
    ids = torch.randint(5, (tokens, 2), dtype=torch.int32)
    rows, experts = [], []
    for expert in range(6):
        mine = (ids.flatten() == expert).nonzero().flatten().tolist()
        mine += [ids.numel()] * (-len(mine) % block)
        rows += mine
        experts += [expert] * (len(mine) // block)
    sorted_ids, expert_ids, total = moe_glue.sort_into_blocks(ids, 6, block)
    assert sorted_ids[: total.item()].tolist() == rows
    assert expert_ids[: len(experts)].tolist() == experts


def test_the_peers_combine():
    y, weights = torch.randn(3, 4, 600), torch.rand(3, 4)
    exact = (y.double() * weights[..., None]).sum(1)
    torch.testing.assert_close(moe_glue.combine(y.flatten(0, 1), weights), exact.float())


def test_recorded_times_are_labelled_and_kept_out_of_the_ratio():
    result = Result("serve_4bit", "case", seconds=1.0, peers={"Humming": 1.5}, recorded=0.75)
    on_h100, elsewhere = (Report([gpu], [result]).tables() for gpu in ("NVIDIA H100", "B200"))
    assert result.ratio == 1.5
    assert "recorded on an H100, not in this run" in elsewhere and "0.750" not in elsewhere
    (row,) = (line for line in on_h100.splitlines() if "counting recorded times" in line)
    assert "0.750" in row and "under the floor" in row


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ([1.0, 1.1, 1.1], "target met"),
        ([0.9, 0.9, 0.9], "floor met"),
        ([0.8, 1.5, 1.5], "a case is too slow"),
        ([0.8, 0.8, 0.9], "under the floor"),
        ([1.1], "target met (cases or peers missing)"),
    ],
)
def test_verdicts(ratios, verdict):
    cases = zip(SUITES["skinny"].cases, ratios, strict=False)
    results = [Result("skinny", c.name, seconds=1.0, peers={"cuBLAS": ratio}) for c, ratio in cases]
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


def test_every_case_can_be_sent_to_a_worker_and_has_its_own_name():
    for suite in SUITES.values():
        names = [case.name for case in pickle.loads(pickle.dumps(suite.cases))]
        assert len(set(names)) == len(names) or suite is SUITES["compile"]


def test_a_peer_that_fails_to_compile_is_left_out_of_its_case_only(out):
    broken = Peer("broken", int, compiles=1)  # int takes no such arguments
    first, second = (runner.Job("skinny", case) for case in SUITES["skinny"].cases[:2])
    first.case = replace(first.case, peers=(broken, pytorch.CUBLAS))
    options = SimpleNamespace(jobs=1, timeout=120, seconds=0.01)
    results = list(runner.run([first, second], options))
    assert [list(result.peers) for result in results] == [["cuBLAS"], ["cuBLAS"]]
    (error,) = results[0].errors + results[1].errors
    assert error.startswith("broken: TypeError") and len(error) < 200


def test_a_peer_that_hangs_twice_is_left_out_of_its_suite():
    stuck, tried = Peer("stuck", int, compiles=1), []

    def call(worker, function, case, contender):
        if contender is stuck:
            tried.append(case)
            raise Hung("hung")

    case = replace(SUITES["skinny"].cases[0], peers=(stuck, pytorch.CUBLAS))
    jobs = [runner.Job("skinny", case) for _ in range(5)]
    with mock.patch.object(Worker, "call", call):
        runner._compile_all(jobs, runner._compile_tasks(jobs), 1, 1)
    assert len(tried) == 2 and all(list(job.lost) == [stuck] for job in jobs)


def test_sweep(out, tmp_path, capsys):
    configs = "grid(tile_m=[32, 64], tile_n=64) + grid(tile_m=48)"
    args = ["--shapes", "64x64x64", "--backend", "triton", "--peers", "--configs", configs]
    assert sweep.main([*args, out]) == 0
    assert "tile_m=48 is declined" in capsys.readouterr().out
    (result,) = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert list(result["configs"]) == ["tile_m=32 tile_n=64", "tile_m=64 tile_n=64"]
    assert result["backend"] == "triton" and list(result["peers"]) == ["cuBLAS"]


def test_the_fit_learns_a_gpu_on_which_splitting_k_costs_more():
    truth, device = RATES._replace(split=3 * RATES.split), ARCHITECTURES["sm_90a"].example

    def products():
        for m, n, k in product((8, 100), (512, 1024, 2048), (2048, 4096)):
            ops.gemm(*(torch.empty(shape, dtype=torch.bfloat16) for shape in ((m, k), (k, n))))

    samples = []
    for problem in problems(products, device):
        seconds = {
            config: nanoseconds(problem, cute_sm90.variant(problem, config), config.split_k, truth)
            / 1e9
            for config in list(cute_sm90.candidates(problem, device, GemmConfig()))[:16]
        }
        samples.append(fit.Sample(str(problem), problem, seconds))
    assert min(fit.chosen_speed(sample, RATES) for sample in samples) < 0.95
    fitted = fit.fit(samples)
    assert min(fit.chosen_speed(sample, fitted) for sample in samples) > 0.98


def test_the_fit_times_and_saves_its_problems(tmp_path, capsys):
    fit.main(
        ["--rates=short", "--measure", "2", "--no-fit", "--seconds", "0.01", "--out", str(tmp_path)]
    )
    measured = capsys.readouterr().out.splitlines()[-1]
    fit.main(["--rates=short", "--no-fit", "--out", str(tmp_path)])
    assert " of 2, " in measured and capsys.readouterr().out.splitlines() == [measured]
