"""``python -m hybrid selftest`` passes good kernels, fails bad ones, and records only a pass."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from hybrid import explain, ops, use_backend
from hybrid._cli import selftest
from hybrid._cli.selftest_timing import Timing, measure
from hybrid._core import records as _records
from hybrid._core.architectures import ARCHITECTURES
from hybrid._core.device import Device
from hybrid._plan.selftest_record import family_of, passed, record_pass
from tests.spies import forget_plans, pretend_to_be_on

CPU = torch.device("cpu")
B200 = ARCHITECTURES["sm_100a"].example


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path / "cache"))


@pytest.mark.offline
@pytest.mark.parametrize("family", selftest.FAMILIES)
def test_each_reference_agrees_with_the_cpu_backend(family):
    outcome = selftest.check(family, "torch", CPU)
    assert outcome.result == "pass" and 0 < outcome.error <= outcome.bound < 0.1, outcome


@pytest.mark.offline
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_the_tuned_backend_takes_each_family_in_several_configs(arch, monkeypatch):
    pytest.importorskip("cutlass")
    backend, gpu = ARCHITECTURES[arch].backend, ARCHITECTURES[arch].example
    monkeypatch.setattr("hybrid._core.device.describe", lambda device: gpu)
    for family, make in selftest.FAMILIES.items():
        if family == "few_tokens":
            continue
        with FakeTensorMode():
            trial = make(selftest.CHECKED)
        runs = selftest._runs(trial, backend, gpu)
        for config, sm_count in runs:
            plan = explain(trial.call, backend=backend, config=config, sm_count=sm_count)
            assert (plan.backend, plan.config) == (backend, config), family
        assert len({config for config, _ in runs}) > 1, family
        if family == "column_major":
            assert any(config.swap_ab for config, _ in runs) == (arch == "sm_90a")
        if family == "few_rows":
            assert {config.split_k > 1 for config, _ in runs} == {False, True}


@pytest.mark.parametrize(("family", "step"), [("few_tokens", "gemv"), ("unaligned", "copy")])
def test_a_family_takes_the_path_that_it_is_named_for(family, step, monkeypatch):
    pytest.importorskip("cutlass")
    pretend_to_be_on(monkeypatch, ARCHITECTURES["sm_90a"].example)
    with use_backend("triton" if family == "few_tokens" else None):
        steps = explain(selftest.FAMILIES[family](selftest.CHECKED).call).steps
    assert steps[0].what.startswith(step) and steps[-1].what.startswith(step), steps


@pytest.mark.parametrize("fault", [1.03, torch.nan])
def test_one_wrong_row_fails(fault, monkeypatch):
    def gemm(*args, real=ops.gemm, **kwargs):
        out = real(*args, **kwargs)
        out[-1] *= fault
        return out

    monkeypatch.setattr(ops, "gemm", gemm)
    assert selftest.check("few_rows", "torch", CPU).result == "FAIL"


def test_a_backend_that_cannot_run_fails():
    outcome = selftest.check("few_rows", "cute_sm90", CPU)
    assert outcome.result == "FAIL" and "compute capability 9.0" in outcome.detail


def test_each_gpu_tests_its_best_backend():
    expected = {(8, 0): "triton", (9, 0): "cute_sm90", (10, 3): "cute_sm100", (12, 0): "triton"}
    assert {c: selftest.best_backend(Device("cuda", capability=c)) for c in expected} == expected
    assert selftest.best_backend(Device("hip", capability=(9, 0))) == "triton"


@pytest.mark.parametrize(
    ("script", "detail"),
    [("exec sleep 30", "no answer in 1 s"), ("echo fault >&2; exit 3", "exit status 3: fault")],
)
def test_a_hang_or_a_crash_is_reported(script, detail, tmp_path, monkeypatch, capsys, own_cache):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(SystemExit, match="1 of 1 failed"):
        selftest.run(CPU, ["dense"], timeout=1)
    assert detail in capsys.readouterr().out


def test_only_a_whole_pass_is_recorded_and_a_failure_revokes_it(monkeypatch, own_cache):
    results = dict.fromkeys(selftest.FAMILIES, "pass")
    monkeypatch.setattr(selftest, "describe", lambda device: B200)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    monkeypatch.setattr(selftest, "_isolated", lambda *call: selftest.Outcome(results[call[-1]]))
    monkeypatch.setattr(selftest, "_timed", lambda *call: {})
    selftest.run(CPU, ["dense"], timeout=1)
    assert not passed(B200)
    selftest.run(CPU, None, timeout=1)
    assert passed(B200)
    results["masked"] = "FAIL"
    with pytest.raises(SystemExit):
        selftest.run(CPU, None, timeout=1)
    assert not passed(B200)


def test_a_family_that_is_slower_than_triton_stays_on_triton(monkeypatch, capsys, own_cache):
    pytest.importorskip("cutlass")
    pretend_to_be_on(monkeypatch, B200)
    forget_plans(monkeypatch)
    a = torch.empty(1024, 1024, dtype=torch.bfloat16)
    q = ops.quantize(a, "mxfp8", backend="torch")
    calls = {"dense": (a, a), "few_rows": (a[:5], a), "mxfp8": (q, q.T)}
    timings = {
        name: Timing(10.0, 10.0 if name == "dense" else 9.0, 8.0, family_of(plan.steps[0].problem))
        for name, call in calls.items()
        for plan in [explain(ops.gemm, *call, backend="cute_sm100")]
    }
    monkeypatch.setattr(selftest, "describe", lambda device: B200)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 1 << 30))
    monkeypatch.setattr(selftest, "_isolated", lambda *call: selftest.Outcome("pass"))
    monkeypatch.setattr(selftest, "_timed", lambda *call: timings)
    selftest.run(CPU, None, timeout=1)
    assert "stays the default, for products of few rows" in capsys.readouterr().out
    plans = [explain(ops.gemm, *call) for call in calls.values()]
    backends = [[step.backend for step in plan.steps] for plan in plans]
    assert backends == [["cute_sm100"], ["triton"], ["triton"]]
    assert all("found Triton faster" in plan.declined["cute_sm100"] for plan in plans[1:])
    assert explain(ops.gemm, a[:5], a, backend="cute_sm100").backend == "cute_sm100"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["masked", "to_mxfp8"])
def test_a_family_is_timed(family, device):
    backend = selftest.best_backend(selftest.describe(device))
    assert all(1 < time < 1e5 for time in measure(family, backend, device, selftest.CHECKED)[:3])


def test_a_record_holds_for_one_gpu_model_and_one_set_of_versions(monkeypatch, own_cache):
    record_pass(B200, "report")
    assert passed(replace(B200, index=3)) and not passed(replace(B200, name="GB200"))
    with monkeypatch.context() as patch:
        patch.setitem(_records.versions(), "nvidia-cutlass-dsl", "99")
        assert not passed(B200)
    monkeypatch.setattr(_records, "sources", lambda: "edited kernels")
    assert not passed(B200)


@pytest.mark.parametrize("name", ["triton", "triton_rocm", "pytorch_triton_rocm", "pytorch_triton"])
def test_triton_is_found_under_each_of_its_names(name, tmp_path, monkeypatch):
    installed = tmp_path / f"{name}-9.8.7.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text(f"Name: {name}\nVersion: 9.8.7\n")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path)])
        found = _records.versions.__wrapped__()
    assert (found["triton"], found["torch"]) == ("9.8.7", "not installed")


@pytest.mark.timeout(240)
def test_the_command(device):
    command = [sys.executable, "-m", "hybrid", "selftest", "--families", "few_rows"]
    row = subprocess.check_output(command, text=True).split("few_rows")[1].split()
    assert row[:2] == [selftest.best_backend(selftest.describe(device)), "pass"]
