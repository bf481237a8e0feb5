"""The disk cache survives crowds, a killed writer, damage, read-only folders and upgrades."""

import ctypes
import multiprocessing
import signal

import pytest
import torch

from tests.processes import damaged, exit_codes, obey_permissions

from . import cache_user as user
from . import descriptor_user
from .mock_gpu import build_library

pytestmark = pytest.mark.timeout(600)
context = multiprocessing.get_context("spawn")  # a fork could inherit an interpreting Triton


class Machine:
    """A cache folder, and a mock of libcuda if there is no GPU."""

    def __init__(self, root):
        self.cache = root / "cache"
        self.library = None if torch.cuda.is_available() else build_library(root)
        self.checksum = context.Value(ctypes.c_uint32, 0)

    def builds(self, prepare=None, *, count=1, status=0):
        """How many of `count` new processes compile the kernel that they run."""
        total = context.Value("i", 0)
        arguments = (self.cache, self.library, self.checksum, total, prepare)
        assert exit_codes(context, user.main, arguments, count) == [status] * count
        return total.value

    def set_mode(self, mode):
        for path in (self.cache, *self.cache.iterdir()):
            path.chmod(mode)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return Machine(tmp_path)


def test_eight_processes_share_a_cold_cache(machine):
    assert machine.builds(context.Barrier(8).wait, count=8) >= 1
    assert machine.builds() == 0


def test_a_killed_writer_leaves_no_entry(machine):
    machine.builds(user.die_before_publishing, status=-signal.SIGKILL)
    assert list(machine.cache.glob("*/*.cubin"))
    assert (machine.builds(), machine.builds()) == (1, 0)


@pytest.mark.parametrize("files", ["*.cubin", "[!_]*.json", "__grp__*"])
def test_a_damaged_entry_is_never_launched_and_is_replaced(machine, files):
    assert machine.builds() == 1
    (path,) = machine.cache.glob(f"*/{files}")
    emptied, cut, flipped = damaged(path.read_bytes())
    for content in (emptied, cut, flipped) if files == "*.cubin" else (cut,):
        path.write_bytes(content)
        assert machine.builds() == 1
        machine.builds()  # stores the entry again, if the last process only deleted it
    assert machine.builds() == 0


def test_a_read_only_folder_is_read_and_never_needed(machine):
    machine.cache.mkdir(mode=0o555)
    assert machine.builds(obey_permissions) == 1
    assert not list(machine.cache.iterdir())

    machine.set_mode(0o755)
    assert machine.builds() == 1
    (checksum,) = machine.cache.glob("*/*.crc32")
    checksum.unlink()  # as for a kernel that was compiled ahead of time, and never loaded
    machine.set_mode(0o555)
    assert machine.builds(obey_permissions) == 0

    machine.cache /= "cannot be made"
    assert machine.builds(obey_permissions) == 1
    assert not machine.cache.exists()


def test_no_home_is_needed(machine):
    assert machine.builds(user.lose_home) == 1


def test_a_moved_folder_still_works(machine):
    assert machine.builds() == 1
    machine.cache = machine.cache.rename(machine.cache.with_name("moved"))
    machine.builds()  # Triton's entries hold absolute paths, so this may compile
    assert machine.builds() == 0


def test_an_upgrade_builds_again(machine):
    assert machine.builds() == 1
    assert machine.builds(user.upgrade_triton) == 1
    assert machine.builds() == 0


def test_keys_do_not_depend_on_which_kernel_came_first(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    keys = context.SimpleQueue()
    for seed in range(2):
        assert exit_codes(context, user.plan_every_kernel, (seed, keys), 1) == [0]
    first, second = keys.get(), keys.get()
    assert "gemm_kernel" in first and list(first) != list(second)
    assert first == second


@pytest.mark.skipif(torch.cuda.is_available(), reason="reads what the mock of libcuda is given")
def test_descriptors_reach_a_fresh_kernel_and_a_cached_one(machine):
    for cached in (False, True):
        arguments = (machine.cache, machine.library, cached)
        assert exit_codes(context, descriptor_user.main, arguments, 1) == [0]
