"""Which backend takes a call. CPU tensors stand in for those of a GPU described by hand."""

import asyncio
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.device import Device
from hybrid._plan.dispatch import forced_backend, light_backend
from tests.spies import pretend_to_be_on

KIB = 1024
GPUS = {
    "sm_80": Device("cuda", "A100", 0, (8, 0), 108, 163 * KIB),
    "sm_86": Device("cuda", "RTX 3090", 0, (8, 6), 82, 99 * KIB),
    "sm_89": Device("cuda", "L40S", 0, (8, 9), 142, 99 * KIB),
    "sm_90": Device("cuda", "H100", 0, (9, 0), 132, 227 * KIB),
    "sm_100": Device("cuda", "B200", 0, (10, 0), 148, 227 * KIB),
    "sm_120": Device("cuda", "RTX 5090", 0, (12, 0), 170, 99 * KIB),
    "gfx942": Device("hip", "MI300X", 0, (9, 4), 304, 64 * KIB),
    "gfx90a": Device("hip", "MI250", 0, (9, 0), 104, 64 * KIB),  # Hopper's numbers
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def misaligned(rows, cols):
    return empty(rows * cols + 1)[1:].view(rows, cols)


@pytest.fixture
def pretend(monkeypatch, stubs):
    return lambda gpu: pretend_to_be_on(monkeypatch, GPUS[gpu])


def every_kind_of_gemm():
    x, w = empty(512, 512), empty(4, 512, 512)
    cu, counts, idx = (empty(n, dtype=torch.int32) for n in (5, 4, 512))
    ops.gemm(x, x.T)
    ops.gemm(x.T, w)
    ops.gemm(x, w.mT, cu_seqlens_m=cu, a_idx=idx)
    ops.gemm(x.T, x, cu_seqlens_k=cu)
    ops.gemm(w, w.mT, masked_m=counts)
    ops.gemm_act(x, x.T, "swiglu")
    ops.gemm_dact(x, x, empty(512, 1024), "swiglu")
    ops.gemm_symmetric(x)


@pytest.mark.parametrize("gpu", GPUS)
def test_each_gpu_gets_its_best_backend(gpu, pretend, stubs):
    pretend(gpu)
    expected = "cute_sm90" if gpu == "sm_90" else "triton"
    steps = hybrid.explain(every_kind_of_gemm).steps
    assert not stubs
    for step in steps:
        assert step.backend == expected, step
        tuned = "cute_sm100" if gpu == "sm_100" else "cute_sm90"
        assert list(step.declined) == ([] if gpu == "sm_90" else [tuned])
        assert step.config.tile_m and step.config.tile_n
    every_kind_of_gemm()
    assert [backend for backend, _ in stubs] == [expected] * 8


def test_cpu_tensors_go_to_torch(stubs):
    every_kind_of_gemm()
    assert {backend for backend, _ in stubs} == {"torch"}


def test_what_tma_cannot_address_goes_to_triton(pretend):
    pretend("sm_90")
    b = empty(64, 64)
    for a in (misaligned(64, 64), empty(64, 128)[:, ::2], empty(64, 65)[:, :64]):
        plan = hybrid.explain(ops.gemm, a, b)
        assert plan.backend == "triton"
        assert plan.declined["cute_sm90"] in str(plan)
        with pytest.raises(ValueError, match="'cute_sm90' is forced") as error:
            ops.gemm(a, b, backend="cute_sm90")
        assert plan.declined["cute_sm90"] in str(error.value)
    assert hybrid.explain(ops.gemm, b.float(), b.float()).backend == "triton"


@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 64), (3, 1)), ((1, 64), (1, 1)), ((1, 8, 64), (7, 64, 1))]
)
def test_strides_that_no_element_uses_keep_the_tuned_path(shape, strides, pretend):
    pretend("sm_90")
    a = empty(512).as_strided(shape, strides)
    assert hybrid.explain(ops.gemm, a, empty(64, 64)).backend == "cute_sm90"


def test_torch_runs_on_a_gpu_only_when_asked(pretend, stubs):
    pretend("sm_90")
    ops.gemm(empty(8, 8), empty(8, 8), backend="torch")
    assert stubs[0][0] == "torch"


def test_a_backend_for_another_device_raises(pretend):
    x = empty(64, 64)
    with pytest.raises(ValueError, match="'cute_sm90' is forced"):
        ops.activation(x, "relu", backend="cute_sm90")
    pretend("sm_80")
    with pytest.raises(ValueError, match="'cute_sm90' is forced"):
        ops.gemm(x, x, backend="cute_sm90")


def test_config_and_sm_count_reach_the_backend(pretend, stubs):
    pretend("sm_90")
    x = empty(1024, 1024)
    wanted = hybrid.GemmConfig(tile_m=128, tile_n=128, raster="n")
    config = hybrid.explain(ops.gemm, x, x, config=wanted).config
    assert (config.tile_m, config.tile_n, config.raster) == (128, 128, "n")
    ops.gemm(x, x)
    ops.gemm(x, x, sm_count=100)
    assert [problem.sm_count for _, problem in stubs] == [132, 100]
    with pytest.raises(ValueError, match="sm_count is 133; expected at most the 132"):
        ops.gemm(x, x, sm_count=133)


def test_a_large_problem_that_loses_the_tuned_path_warns_once(pretend):
    pretend("sm_90")
    b = empty(1024, 1024)
    on_triton = hybrid.GemmConfig(tile_m=16)  # so that padding a would not help
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ops.gemm(misaligned(8, 1024), b)  # small
        ops.gemm(misaligned(2048, 1024), b, backend="triton")  # intended
        ops.gemm(b.float(), b.float())  # has no CuTe kernel
        assert not caught
        ops.gemm(misaligned(2048, 1024), b, config=on_triton)
        ops.gemm(misaligned(4096, 1024), b, config=on_triton)
        pretend("sm_80")
        ops.gemm(empty(3000, 1024), b)
    (warning,) = caught
    assert "runs on triton" in str(warning.message)
    assert warning.filename == __file__


def test_argument_beats_use_backend_beats_environment(monkeypatch, pretend, stubs):
    pretend("sm_90")
    x = empty(64, 64)
    ops.gemm(x, x)
    monkeypatch.setenv("HYBRID_BACKEND", "triton")
    ops.gemm(x, x)
    with hybrid.use_backend("torch"):
        ops.gemm(x, x)
        ops.gemm(x, x, backend="cute_sm90")
        with hybrid.use_backend(None):
            ops.gemm(x, x)
    with pytest.raises(KeyError), hybrid.use_backend("torch"):
        raise KeyError
    ops.gemm(x, x)
    ran = [backend for backend, _ in stubs]
    assert ran == ["cute_sm90", "triton", "torch", "cute_sm90", "triton", "triton"]


def test_backward_keeps_the_backend_of_forward(pretend, stubs):
    pretend("sm_90")
    x = empty(64, 64).requires_grad_()
    with hybrid.use_backend("triton"):
        y = ops.gemm(x, x)
    y.sum().backward()
    assert [backend for backend, _ in stubs] == ["triton"] * 3


def test_backward_of_a_sum_keeps_the_tuned_path(pretend, stubs):
    pretend("sm_90")
    x, w, bias = (empty(*shape).requires_grad_() for shape in ((64, 64), (2, 64, 64), (2, 64)))
    cu, idx = torch.tensor([0, 30, 64]), torch.arange(64)
    ops.gemm(x, w[0].T).sum().backward()
    ops.gemm(x, w.mT, cu_seqlens_m=cu, a_idx=idx, bias=bias).sum().backward()
    assert [backend for backend, _ in stubs] == ["cute_sm90"] * 7


def test_use_backend_is_local_to_a_thread_and_to_a_task():
    with hybrid.use_backend("triton"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(forced_backend, None).result() is None

    async def task(name):
        with hybrid.use_backend(name):
            await asyncio.sleep(0)
            return forced_backend(None)

    async def both():
        return await asyncio.gather(task("triton"), task("torch"))

    assert asyncio.run(both()) == ["triton", "torch"]


def test_light_ops_are_triton_under_any_gpu_backend():
    gpu = torch.device("cuda", 0)
    chosen = [light_backend(gpu, name) for name in (None, "cute_sm90", "triton", "torch")]
    assert chosen == ["triton", "triton", "triton", "torch"]
    assert light_backend(torch.device("cpu"), None) == "torch"


def test_explain_follows_a_composite_op_and_writes_nothing():
    x, w1, w2 = torch.ones(4, 8), torch.ones(16, 8), torch.ones(8, 8)
    plan = hybrid.explain(ops.mlp, x, w1, w2)
    assert [step.what for step in plan.steps] == ["gemm_act 4×16×8", "gemm 4×8×8"]
    assert hybrid.explain(ops.route, torch.ones(4, 2, dtype=torch.int32), 2).backend == "torch"
    out = torch.zeros(4, 8)
    hybrid.explain(ops.gemm, x, w2, out=out)
    assert not out.any()
    with pytest.raises(ValueError, match="runs no hybrid kernel"):
        hybrid.explain(torch.mm, x, w2)


def run_python(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.offline
def test_import_is_light_and_a_missing_dsl_falls_to_triton():
    run_python(f"""
import sys, torch, hybrid
assert "cutlass" not in sys.modules and not torch.cuda.is_initialized()

from hybrid._core.device import Device
sys.modules["cutlass"] = None
hybrid._core.device.describe = lambda device: {GPUS["sm_90"]!r}
x = torch.empty(64, 64, dtype=torch.bfloat16)
plan = hybrid.explain(hybrid.ops.gemm, x, x)
assert plan.backend == "triton" and "cutlass" in plan.declined["cute_sm90"], plan
""")


@pytest.mark.parametrize("backend", [None, "cute_sm90"])
@pytest.mark.parametrize("shape", [(0, 64), (0, 8, 64)])
def test_explain_takes_an_empty_result(pretend, backend, shape):
    pretend("sm_90")
    plan = hybrid.explain(ops.gemm, empty(*shape), empty(64, 64), backend=backend)
    assert "launches nothing" in repr(plan) and plan.config is None


def test_explain_leaves_a_saved_output_usable():
    weight, out = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4)
    loss = (weight * out).sum()
    hybrid.explain(ops.gemm, torch.ones(4, 8), torch.ones(8, 4), out=out)
    assert torch.equal(torch.autograd.grad(loss, weight)[0], out)


@pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
def test_leaving_sms_free_takes_persistent_ctas(pretend, gpu):
    pretend(gpu)
    x, config = empty(4096, 4096), hybrid.GemmConfig(persistent=False)
    assert hybrid.explain(ops.gemm, x, x.T, config=config, sm_count=8).config.persistent
    assert not hybrid.explain(ops.gemm, x, x.T, config=config).config.persistent


@pytest.mark.parametrize("side", ["tile_m", "tile_n"])
def test_triton_completes_a_config_to_one_that_it_takes(pretend, side):
    pretend("sm_90")
    x = empty(4096, 4096)
    explain = partial(hybrid.explain, ops.gemm, x, x.T, backend="triton")
    config = explain(config=hybrid.GemmConfig(**{side: 256})).config
    assert getattr(config, side) == 256 and explain(config=config).config == config


BACKWARD = {  # the shapes of a and w, and whether the gradient arrives column-major
    "odd column-major gradient": ((1001, 1024), (1024, 1024), True),
    "a shared by the batch": ((7, 64), (3, 64, 64), False),
    "b shared by the batch": ((3, 7, 64), (64, 64), False),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_backward_keeps_the_tuned_kernel(pretend, stubs, name):
    pretend("sm_90")
    *shapes, column_major = BACKWARD[name]
    a, w = (empty(*shape).requires_grad_() for shape in shapes)
    y = ops.gemm(a, w.mT)
    y.backward(empty(*y.mT.shape).mT if column_major else torch.empty_like(y))
    assert [backend for backend, _ in stubs] == ["cute_sm90"] * 3


def test_a_forced_cute_backend_differentiates_an_fp32_result(pretend, stubs):
    pretend("sm_90")
    bias, cu = empty(2, 64).requires_grad_(), empty(3, dtype=torch.int32)
    options = {"bias": bias, "cu_seqlens_m": cu, "out_dtype": torch.float32, "backend": "cute_sm90"}
    ops.gemm(empty(64, 64), empty(2, 64, 64), **options).sum().backward()
    assert [backend for backend, _ in stubs] == ["cute_sm90", "triton"]
