"""The disk cache survives crowds, a killed writer, damage, read-only folders and upgrades."""

import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import hybrid
from hybrid.activations import ACTIVATIONS
from hybrid.cute_kernels.operands import Operands, Storage
from hybrid.cute_kernels.variant import Variant
from tests.processes import damaged, exit_codes, obey_permissions

user = pytest.importorskip("tests.cute.cache_user")
pytestmark = pytest.mark.offline

PACKAGE = Path(hybrid.__file__).parent
context = multiprocessing.get_context("forkserver")


class Machine:
    """A private copy of the kernels' source, and a cache folder."""

    def __init__(self, root):
        self.source, self.cache = root, root / "cache"
        shutil.copytree(PACKAGE / "cute_kernels", root / "cute_kernels")
        (root / "activation.py").write_text(user.ACTIVATION)

    def compiles(self, prepare=None, *, count=1, delay=0, status=0):
        """How many compiles it takes for `count` new processes to get a working function each."""
        total = context.Value("i", 0)
        arguments = (self.source, self.cache, total, prepare, delay)
        assert exit_codes(context, user.main, arguments, count) == [status] * count
        return total.value


@pytest.fixture
def machine(tmp_path):
    context.set_forkserver_preload(["torch", "tvm_ffi", "cutlass.cute", "cutlass.experimental"])
    return Machine(tmp_path)


def test_of_eight_processes_on_a_cold_cache_one_compiles(machine):
    together = context.Barrier(8)
    assert machine.compiles(together.wait, count=8, delay=1) == 1


def test_a_killed_writer_leaves_neither_an_entry_nor_a_lock(machine):
    assert machine.compiles(user.die_before_publishing, status=-signal.SIGKILL) == 1
    assert not list(machine.cache.rglob("*.o"))
    assert (machine.compiles(), machine.compiles()) == (1, 0)


def test_a_damaged_entry_is_replaced(machine):
    assert machine.compiles() == 1
    (entry,) = machine.cache.rglob("*.o")
    for contents in damaged(entry.read_bytes()):
        entry.write_bytes(contents)
        assert machine.compiles() == 1
    assert machine.compiles() == 0


def test_a_read_only_folder_is_read_and_never_needed(machine):
    machine.cache.mkdir(mode=0o555)
    assert machine.compiles(obey_permissions) == 1
    assert not list(machine.cache.iterdir())

    machine.cache.chmod(0o755)
    assert machine.compiles() == 1
    machine.cache.chmod(0o555)
    assert machine.compiles(obey_permissions) == 0

    machine.cache /= "cannot be made"
    assert machine.compiles(obey_permissions) == 1
    assert not machine.cache.exists()


def test_an_upgrade_compiles_again(machine):
    assert machine.compiles() == 1
    assert machine.compiles(user.upgrade_the_dsl) == 1
    for name in ("cute_kernels/sm90/mainloop.py", "activation.py"):
        with (machine.source / name).open("a") as file:
            file.write("# changed\n")
        assert machine.compiles() == 1
    assert machine.compiles() == 0


def test_threads_compile_real_kernels_once_each(tmp_path, monkeypatch):
    from hybrid.cute_kernels import cache

    compiled, real = [], cache.compile_kernel
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    monkeypatch.setattr(cache, "compile_kernel", lambda v, *r: compiled.append(v) or real(v, *r))
    rows, cols = Storage("bfloat16", True), Storage("bfloat16", False)
    operands = Operands(rows, cols, rows, table=Storage("int32"))
    small = Variant(operands, ACTIVATIONS[None], 64, 64, 64, pingpong=True)
    variants = [small, replace(small, tile_n=32)] * 4
    together = threading.Barrier(len(variants))

    def load(variant):
        together.wait()
        return cache.load_kernel(variant, "sm_90a")

    with ThreadPoolExecutor(len(variants)) as pool:
        loaded = list(pool.map(load, variants))
    assert len(compiled) == 2
    assert list(map(id, loaded)) == [id(loaded[0]), id(loaded[1])] * 4

    cache._loaded.clear()
    assert callable(cache.load_kernel(small, "sm_90a")) and len(compiled) == 2


WITHOUT_THE_DSL = """
import sys
sys.modules["cutlass"] = None
import torch
from hybrid import GemmConfig, dispatch, ops
from hybrid._rehearsal import TARGETS, problems
device = TARGETS["sm_90a"].device
x = torch.empty(256, 256, dtype=torch.bfloat16)
(problem,) = problems(lambda: ops.gemm(x, x), device)
print(dispatch.decide("gemm", problem, device, GemmConfig(), None))
"""


def test_without_the_dsl_hopper_runs_triton():
    command = [sys.executable, "-c", WITHOUT_THE_DSL]
    output = subprocess.check_output(command, cwd=PACKAGE.parent, text=True)
    assert "256×256×256: triton" in output
    assert "not cute_sm90: the CuTe DSL cannot be imported" in output
