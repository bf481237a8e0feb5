"""The helper process that builds an MoE layer's kernels. It needs no GPU, and must survive one."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from hybrid import ops
from hybrid._cli import dry_run
from hybrid._cli.compile import Size, Workload
from hybrid._core.architectures import ARCHITECTURES
from hybrid._plan.layers import prebuild
from tests.spies import forget_plans, pretend_to_be_on

pytest.importorskip("cutlass")
HOPPER = ARCHITECTURES["sm_90a"]


def moe(tokens, training=False):
    zeros = partial(torch.zeros, dtype=torch.bfloat16, requires_grad=training)
    ids = torch.zeros(tokens, 2, dtype=torch.int64)
    ops.moe(zeros(tokens, 512), ids, zeros(tokens, 2), zeros(8, 512, 512), zeros(8, 512, 256))


@pytest.fixture
def helper(monkeypatch, tmp_path, stubs):
    """Stands in for the helpers. GEMMs launch nothing, except in a dry run."""
    pretend_to_be_on(monkeypatch, HOPPER.example)
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("HYBRID_COMPILE_JOBS", "2")
    monkeypatch.setattr(prebuild, "SMALLEST_WEIGHT", 0)
    monkeypatch.setattr(prebuild, "_seen", set())
    monkeypatch.setattr(prebuild, "_MOST_TOKENS", 5120)
    monkeypatch.setattr("hybrid.triton_kernels.loading.load_kernels", lambda *_: ())
    with mock.patch.object(prebuild, "Helper") as stand_in:
        yield stand_in


@pytest.mark.offline
@pytest.mark.parametrize("training", [False, True])
def test_the_helper_gets_the_kernels_of_every_count_and_those_needed_now_first(helper, training):
    def needed(*counts):
        sizes = [Size(tokens, 512, 256) for tokens in counts]
        passes = ["training" if training else "inference"]
        workload = Workload(["moe"], passes, ["bfloat16"], ["swiglu"], False, sizes)
        return set(dry_run.kernels(workload, HOPPER, any_size=False))

    moe(100, training)
    now, later = ([task.args[0] for task in c.args[0]] for c in helper().submit.call_args_list)
    assert set(now) == needed(100)
    assert {*now, *later} >= needed(64, 300, 1000, 5000) > set(now)


def test_processes_that_share_a_cache_start_one_helper(helper, monkeypatch):
    moe(4), moe(100)
    prebuild._seen.clear()
    forget_plans(monkeypatch)
    moe(7)
    helper.assert_called_once()


@pytest.mark.parametrize(
    "setting",
    [
        ("HYBRID_COMPILE_JOBS", "0"),
        ("HYBRID_BACKEND", "torch"),
        ("HYBRID_CACHE_DIR", f"{__file__}/unwritable"),
    ],
)
def test_no_helper_starts_where_it_is_of_no_use(helper, stubs, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    moe(4)
    assert len(stubs) == 2
    helper.assert_not_called()


SCRIPT = """
import sys, pytest
from tests.plan.test_prebuild import HOPPER, moe, prebuild
from tests.spies import log_launches, pretend_to_be_on

with pytest.MonkeyPatch.context() as patch:
    pretend_to_be_on(patch, HOPPER.example)
    log_launches(patch, run=False)
    prebuild.SMALLEST_WEIGHT, prebuild._MOST_TOKENS = 0, 128
    patch.setattr("hybrid.triton_kernels.loading.load_kernels", lambda *_: ())
    moe(4, training=True)
print("ran", flush=True)
sys.stdin.read()
"""


def helpers(folder):
    """The ids of the running processes whose command names `folder`'s claims."""
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(folder / "layers") in command.read_bytes():
                found.append(int(command.parent.name))
    return found


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.timeout(400)
def test_a_script_with_no_main_guard_runs_once_and_takes_its_helper_with_it(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    settings = {"HYBRID_CACHE_DIR": str(tmp_path), "HYBRID_COMPILE_JOBS": "2"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, script], env=os.environ | settings, **pipes) as user:
        wait_until(lambda: any(tmp_path.glob("*.o")) or user.poll() is not None)
        assert helpers(tmp_path), user.communicate()
        user.send_signal(signal.SIGKILL)
        assert user.communicate()[0] == b"ran\n"
    wait_until(lambda: not helpers(tmp_path))
    assert not any(tmp_path.glob("layers/*"))
