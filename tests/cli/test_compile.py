"""``python -m hybrid compile`` builds the very kernels that real calls then ask for."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from hybrid import use_backend
from hybrid.__main__ import main
from hybrid._backends.cute import sm90 as cute_sm90
from hybrid._cli.compile import OPS, PASSES, Size, Workload
from hybrid._cli.dry_run import kernels
from hybrid._core.architectures import ARCHITECTURES
from tests.conftest import HOPPER
from tests.spies import forget_plans, pretend_to_be_on

cache = pytest.importorskip("hybrid.cute_kernels.cache")
H100 = ARCHITECTURES["sm_90a"]


def compile_without_a_gpu(folder, *options):
    return subprocess.check_output(
        [sys.executable, "-m", "hybrid", "compile", "--arch", "sm_90a", *options],
        env=os.environ | {"HYBRID_CACHE_DIR": str(folder), "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """A process that has loaded nothing yet, and may only read the cache in `tmp_path`."""
    monkeypatch.setenv("HYBRID_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compile_kernel", lambda v, *_: pytest.fail(f"compiled {v}"))
    monkeypatch.setattr(cache, "_loaded", {})
    forget_plans(monkeypatch)


@pytest.mark.offline
@pytest.mark.parametrize("bias", [False, True])
def test_the_list_is_what_eager_calls_ask_for(bias, monkeypatch):
    """Real tensors go through the real dispatcher and plans, as far as the kernel cache."""
    sizes = [Size(3, 2048, 64, 4, 2), Size(900, 256, 520, 4, 2)]
    workload = Workload(OPS, PASSES, ["bfloat16"], ["swiglu", "gelu"], bias, sizes)
    listed = kernels(workload, H100, any_size=False)
    for_any_size = kernels(replace(workload, sizes=None), H100, any_size=True)

    asked = set()
    plan = "hybrid._backends.cute.launch"
    monkeypatch.setattr(f"{plan}.load_kernel", lambda v, arch: asked.add(v) or (lambda *_: None))
    monkeypatch.setattr(f"{plan}.plan_schedule", lambda *_: None)
    monkeypatch.setattr(f"{plan}.plan_finish", lambda *_: lambda *_: None)
    monkeypatch.setattr(f"{plan}.current_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    pretend_to_be_on(monkeypatch, H100.example)
    forget_plans(monkeypatch)
    assert cute_sm90.unavailable(H100.example) is None
    workload()
    assert asked == set(listed) <= set(for_any_size)


@pytest.mark.offline
def test_the_command_fills_the_cache_and_writes_ptx(tmp_path, no_compiler):
    options = ["--ops", "linear", "--passes", "inference", "--sizes", "64,128,128"]
    output = compile_without_a_gpu(tmp_path, *options, "--ptx-dir", str(tmp_path / "ptx"))
    assert "1 kernels for sm_90a" in output
    layer = Workload(["linear"], ["inference"], ["bfloat16"], ["silu"], False, [Size(64, 128, 128)])
    (variant,) = kernels(layer, H100, any_size=False)
    assert callable(cache.load_kernel(variant, "sm_90a"))
    (ptx,) = (tmp_path / "ptx").iterdir()
    assert ".target sm_90a" in ptx.read_text() and "wgmma.mma_async" in ptx.read_text()


@pytest.mark.parametrize(
    ("size", "message"), [("8,8", "2"), ("8,0,8", "2"), ("8,9,9", "cannot run")]
)
def test_bad_sizes_are_refused(size, message, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["hybrid", "compile", "--arch", "sm_90a", "--sizes", size])
    with pytest.raises(SystemExit, match=message):
        main()


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
@pytest.mark.timeout(240)
def test_a_cache_filled_with_no_gpu_is_all_that_training_needs(tmp_path, no_compiler, device):
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    options = ["--ops", "mlp", "moe", "--passes", "training", "--sizes", "512,256,384,4,2"]
    compile_without_a_gpu(tmp_path, *options, "--sm-count", str(sms), "--jobs", "6")
    size = Size(512, 256, 384, 4, 2)
    with device, use_backend("cute_sm90"):
        Workload(["mlp", "moe"], ["training"], ["bfloat16"], ["swiglu"], False, [size])()
    torch.cuda.synchronize()
    assert len(cache._loaded) == len(list(tmp_path.glob("*.o"))) >= 8
