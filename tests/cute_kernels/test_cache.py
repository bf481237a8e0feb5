"""The disk cache survives crowds, a killed writer, damage, read-only folders and upgrades."""

import multiprocessing
import platform
import re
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
from hybrid._core.activations import ACTIVATIONS
from hybrid.cute_kernels.operands import Operands, Storage
from hybrid.cute_kernels.variant import Variant
from tests.processes import damaged, exit_codes, obey_permissions

user = pytest.importorskip("tests.cute_kernels.cache_user")
pytestmark = pytest.mark.offline

PACKAGE = Path(hybrid.__file__).parent
ROWS, COLS = Storage("bfloat16"), Storage("bfloat16", row_major=False)
OPERANDS = Operands(ROWS, COLS, ROWS, table=Storage("int32"))
SMALL = Variant(OPERANDS, ACTIVATIONS[None], 64, 64, 64, pingpong=True)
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


def test_an_entry_deleted_between_the_check_and_the_load_is_compiled_again(machine):
    assert machine.compiles() == 1
    assert machine.compiles(user.delete_an_entry_as_it_is_loaded) == 1
    assert machine.compiles() == 0


def test_a_user_needs_no_home_folder(machine):
    assert machine.compiles(user.lose_the_home_folder) == 1
    assert not machine.cache.exists()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The real module, with nothing cached."""
    from hybrid.cute_kernels import cache

    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_loaded", {})
    return cache


def test_each_machine_type_has_its_own_entries(cache, monkeypatch):
    monkeypatch.setattr(cache, "_toolchain", cache._toolchain.__wrapped__)
    here = cache.entry(SMALL, "sm_90a")
    monkeypatch.setattr(platform, "machine", lambda: "another")
    assert cache.entry(SMALL, "sm_90a") != here


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 code")
@pytest.mark.skipif(not shutil.which("objdump"), reason="needs objdump")
def test_an_entry_runs_on_any_x86_cpu(cache):
    cache.load_kernel(SMALL, "sm_90a")
    code = subprocess.check_output(["objdump", "-d", cache.entry(SMALL, "sm_90a")], text=True)
    used = set(re.findall(r"\t([a-z]\w*) ", code))
    assert "mov" in used
    later = r"v\w+|k\w+|s[ah][lr]x|rorx|mulx|andn|bzhi|bextr|lzcnt|popcnt|pinsr[bdq]|pextr[bdq]"
    assert not [name for name in used if re.fullmatch(later, name)]


def test_ctrl_c_never_lands_inside_the_compiler(cache, monkeypatch):
    real, finished = cache.compile_kernel, []

    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finished.append(real(*arguments))
        return finished[0]

    monkeypatch.setattr(cache, "compile_kernel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cache.load_kernel(SMALL, "sm_90a")
    assert callable(cache.load_kernel(SMALL, "sm_90a")) and len(finished) == 1


def test_a_retry_works_after_running_out_of_memory(cache, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    errors = []  # as a notebook keeps them, with their frames
    for name in (
        "hybrid.cute_kernels.memory.tma.load_box",  # inside the TMA warp's loops
        "hybrid.cute_kernels.epilogue.pipeline.EpiloguePipeline.emit",
        "cutlass.cute.runtime.load_module",
    ):
        with monkeypatch.context() as patch, pytest.raises(MemoryError) as caught:
            patch.setattr(name, fail)
            cache.load_kernel(SMALL, "sm_90a")
        errors.append(caught)
    assert callable(cache.load_kernel(SMALL, "sm_90a"))


def test_threads_compile_real_kernels_once_each(cache, monkeypatch):
    compiled, real = [], cache.compile_kernel
    monkeypatch.setattr(cache, "compile_kernel", lambda v, *r: compiled.append(v) or real(v, *r))
    variants = [SMALL, replace(SMALL, tile_n=32)] * 4
    together = threading.Barrier(len(variants))

    def load(variant):
        together.wait()
        return cache.load_kernel(variant, "sm_90a")

    with ThreadPoolExecutor(len(variants)) as pool:
        loaded = list(pool.map(load, variants))
    assert len(compiled) == 2
    assert list(map(id, loaded)) == [id(loaded[0]), id(loaded[1])] * 4

    cache._loaded.clear()
    assert callable(cache.load_kernel(SMALL, "sm_90a")) and len(compiled) == 2


WITHOUT_THE_DSL = """
import sys
sys.modules["cutlass"] = None
import torch
from hybrid import GemmConfig, ops
from hybrid._plan import dispatch
from hybrid._cli.dry_run import problems
from hybrid._core.architectures import ARCHITECTURES
device = ARCHITECTURES["sm_90a"].example
x = torch.empty(256, 256, dtype=torch.bfloat16)
(problem,) = problems(lambda: ops.gemm(x, x), device)
print(dispatch.decide("gemm", problem, device, GemmConfig(), None))
"""


def test_without_the_dsl_hopper_runs_triton():
    command = [sys.executable, "-c", WITHOUT_THE_DSL]
    output = subprocess.check_output(command, cwd=PACKAGE.parent, text=True)
    assert "256×256×256: triton" in output
    assert "not cute_sm90: the CuTe DSL cannot be imported" in output
