"""The disk cache survives crowds, a killed writer, damage, read-only folders and upgrades."""

import ctypes
import multiprocessing
import signal
import subprocess
from pathlib import Path

import pytest
import torch

from tests.processes import damaged, exit_codes, obey_permissions
from tests.triton import cache_user as user
from tests.triton import descriptor_user

pytestmark = pytest.mark.timeout(600)
context = multiprocessing.get_context("spawn")  # a fork could inherit an interpreting Triton


class Machine:
    """A cache folder, and a mock of libcuda if there is no GPU."""

    def __init__(self, root):
        self.cache, self.library = root / "cache", None
        self.checksum = context.Value(ctypes.c_uint32, 0)
        if not torch.cuda.is_available():
            self.library = root / "libcuda.so.1"
            source = Path(__file__).with_name("mock_cuda.c")
            flags = ["-shared", "-fPIC", f"-Wl,-soname,{self.library.name}"]
            subprocess.run(["cc", *flags, "-o", self.library, source], check=True)

    def builds(self, prepare=None, *, count=1, status=0):
        """How many of `count` new processes ask Triton's compiler for the kernel that they run."""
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
    assert machine.builds(user.die_before_publishing, status=-signal.SIGKILL) == 1
    assert (machine.builds(), machine.builds()) == (1, 0)


def test_a_damaged_entry_is_replaced_though_tritons_is_damaged_too(machine):
    assert machine.builds() == 1
    files = [path for path in machine.cache.glob("*/*") if path.suffix != ".so"]
    assert {".kernel", ".cubin", ".json"} <= {path.suffix for path in files}
    for contents in zip(*(damaged(path.read_bytes()) for path in files), strict=True):
        for path, content in zip(files, contents, strict=True):
            path.write_bytes(content)
        assert machine.builds() == 1
    assert machine.builds() == 0


def test_a_read_only_folder_is_read_and_never_needed(machine):
    machine.cache.mkdir(mode=0o555)
    assert machine.builds(obey_permissions) == 1
    assert not list(machine.cache.iterdir())

    machine.set_mode(0o755)
    assert machine.builds() == 1
    machine.set_mode(0o555)
    assert machine.builds(obey_permissions) == 0

    machine.cache /= "cannot be made"
    assert machine.builds(obey_permissions) == 1
    assert not machine.cache.exists()


def test_an_upgrade_builds_again(machine):
    assert machine.builds() == 1
    assert machine.builds(user.upgrade_triton) == 1
    assert machine.builds() == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="reads what the mock of libcuda is given")
def test_descriptors_reach_a_fresh_kernel_and_a_cached_one(machine):
    for cached in (False, True):
        arguments = (machine.cache, machine.library, cached)
        assert exit_codes(context, descriptor_user.main, arguments, 1) == [0]


def test_pointer_types_are_those_that_triton_would_choose():
    from triton.runtime.jit import mangle_type

    from hybrid.triton_kernels.launch import canonicalize_ptr_dtype

    floats = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2]
    for dtype in (*floats, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.int64):
        assert canonicalize_ptr_dtype(dtype, False) == mangle_type(torch.empty(1, dtype=dtype))
