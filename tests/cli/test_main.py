import re
import sys

import pytest
import torch

from hybrid import __version__, ops
from hybrid.__main__ import main
from hybrid._cli import demo
from tests.conftest import HAS_GPU, HOPPER

BEST = "cute_sm90" if HOPPER else "triton" if HAS_GPU else "torch"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["hybrid", *arguments])
        main()
        return capsys.readouterr().out

    return run


def test_info_names_the_backend_of_each_op(command):
    text = command("info")
    assert torch.__version__.split("+")[0] in text
    rows = {line.split("  ")[0]: line for line in text.splitlines()}
    for name in ("gemm", "gemm_act", "gemm_dact", "gemm_symmetric", "mlp", "moe"):
        assert BEST in rows[name]


def test_info_gives_each_reason_once(command):
    table, _, notes = command("info").partition("\n[1] ")
    reasons = dict(re.findall(r"^(\[\d+\]) (.*)", f"[1] {notes}", re.MULTILINE))
    assert set(re.findall(r"\[\d+\]", table)) == set(reasons)
    assert len(set(reasons.values())) == len(reasons)
    assert not any(reason in table for reason in reasons.values())


def test_the_version_is_that_of_the_running_code(command, capsys):
    assert re.search(rf"^hybrid-kernels +{__version__}$", command("info"), re.MULTILINE)
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"hybrid {__version__}\n"


def test_info_says_why_a_forced_backend_cannot_run(command, monkeypatch):
    monkeypatch.setenv("HYBRID_BACKEND", "cute_sm90")
    lines = [line for line in command("info").splitlines() if "is forced, but cannot run" in line]
    assert lines and len({line.split(": ", 1)[1] for line in lines}) == len(lines)


def test_demo_checks_and_times(command):
    text = command("demo", "--tokens", "64")
    assert f"Backend: {BEST}." in text
    assert ("No GPU found" in text) == (not HAS_GPU)
    assert "grad w2" in text and "TFLOP/s" in text


def test_demo_fails_on_a_wrong_result(monkeypatch):
    gemm = ops.gemm
    monkeypatch.setattr(ops, "gemm", lambda a, b: gemm(a, b, alpha=1.05))
    with pytest.raises(SystemExit, match="more than twice"):
        demo.run(torch.device("cpu"), 16)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--tokens", "0"], "0 is not a positive number"),
        (["compile", "--arch", "sm_90a", "--sizes", "1,2,x"], "x is not a positive number"),
        (["compile", "--arch", "sm_90a", "--ptx-dir", __file__], "is a file; expected a folder"),
    ],
)
def test_bad_arguments_are_refused(command, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert message in capsys.readouterr().err
