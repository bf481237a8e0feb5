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
from hybrid.cute_kernels.formats.block_scaled import BlockScaled
from hybrid.triton_kernels.launch import Launcher
from tests.conftest import on_hopper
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


def asked_for(workload, monkeypatch):
    """Real tensors go through the real dispatcher and plans, as far as the kernel cache."""
    asked = set()
    plan = "hybrid._backends.cute.launch"
    monkeypatch.setattr(f"{plan}.load_kernel", lambda v, arch: asked.add(v) or (lambda *_: None))
    monkeypatch.setattr(f"{plan}.plan_schedule", lambda *_, **__: lambda *_: None)
    monkeypatch.setattr(f"{plan}.plan_finish", lambda *_: lambda *_: None)
    monkeypatch.setattr(f"{plan}.current_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    pretend_to_be_on(monkeypatch, H100.example)
    forget_plans(monkeypatch)
    assert cute_sm90.unavailable(H100.example) is None
    workload()
    return asked


@pytest.mark.offline
@pytest.mark.parametrize("bias", [False, True])
def test_the_list_is_what_eager_calls_ask_for(bias, monkeypatch):
    sizes = [Size(3, 2048, 64, 4, 2), Size(900, 256, 520, 4, 2)]
    workload = Workload(OPS, PASSES, ["bfloat16"], ["swiglu", "gelu"], bias, sizes)
    listed = kernels(workload, H100, any_size=False)
    for_any_size = kernels(replace(workload, sizes=None), H100, any_size=True)
    assert asked_for(workload, monkeypatch) == set(listed) <= set(for_any_size)


def workload_of(monkeypatch, arch, options):
    """What the command would compile."""
    given = []
    monkeypatch.setattr("hybrid._cli.compile.run", lambda _, workload, *__: given.append(workload))
    monkeypatch.setattr(sys, "argv", ["hybrid", "compile", "--arch", arch, *options.split()])
    main()
    return given[0]


@pytest.mark.offline
@pytest.mark.parametrize(
    ("options", "format"),
    [
        ("--formats fp8_128x128:fp8_1x128", "Fp8Blocks"),
        ("--formats nvfp4 --pairs --ops mlp", "Fp4Weights"),
        ("--formats int4 --group-size 64 --zero-points --dtypes float16", "Int4Weights"),
        ("--formats none mxfp4 --activations swiglu_oai", "Fp4Weights"),
        ("--recipes fp8", "Fp8Blocks"),
        ("--recipes fp8_16bit_wgrad --pairs --bias --ops mlp", "Fp8Blocks"),
    ],
)
def test_formats_and_recipes_are_listed_as_eager_calls_ask(options, format, monkeypatch):
    options = f"--ops moe {options} --sizes 40,256,384,4,2 2000,256,128"
    workload = workload_of(monkeypatch, "sm_90a", options)
    listed = kernels(workload, H100, any_size=False)
    for_any_size = kernels(replace(workload, sizes=None), H100, any_size=True)
    monkeypatch.setattr("hybrid._plan.layers.layer.light_backend", lambda *_: "triton")
    monkeypatch.setattr(Launcher, "__call__", lambda *_: None)
    assert asked_for(workload, monkeypatch) == set(listed) <= set(for_any_size)
    assert format in {type(variant.format).__name__ for variant in listed}


@pytest.mark.offline
def test_blackwell_gets_its_block_scaled_kernels_by_default(monkeypatch):
    workload = workload_of(monkeypatch, "sm_100a", "--ops linear --passes inference")
    listed = kernels(workload, ARCHITECTURES["sm_100a"], any_size=True)
    assert {BlockScaled("e8m0", 32), BlockScaled("e4m3", 16)} <= {each.format for each in listed}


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


@on_hopper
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
