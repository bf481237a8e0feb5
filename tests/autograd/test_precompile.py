"""`precompile` finds and builds the very kernels that the real calls then launch."""

from functools import partial

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.architectures import ARCHITECTURES
from hybrid.triton_kernels import loading
from hybrid.triton_kernels.launch import Launcher
from tests.helpers import DEVICE, GPU
from tests.spies import forget_plans, pretend_to_be_on

cache = pytest.importorskip("hybrid.cute_kernels.cache")
zeros = partial(torch.zeros, dtype=torch.bfloat16, device=DEVICE)


def serving(format=None, of_x=None, size=256):
    w1, w2 = zeros(4, 2 * size, size), zeros(4, size, size)
    w1, w2 = (ops.quantize(w, format, backend="torch") if format else w for w in (w1, w2))

    def run(n):
        routing = torch.arange(2 * n, device=DEVICE).view(n, 2) % 4, zeros(n, 2)
        return ops.moe(zeros(n, size), *routing, w1, w2, activation_format=of_x)

    return run


def training():
    w1, w2 = zeros(512, 256, requires_grad=True), zeros(256, 256, requires_grad=True)
    return lambda n: ops.mlp(zeros(n, 256, requires_grad=True), w1, w2).sum().backward()


def accumulating(size=1024):
    w1, w2 = zeros(4, 2 * size, size, requires_grad=True), zeros(4, size, size, requires_grad=True)
    w1.main_grad, w2.main_grad = (torch.zeros_like(w, dtype=torch.float32) for w in (w1, w2))

    def run(n):
        routing = torch.zeros(n, 2, dtype=torch.int64), zeros(n, 2)
        y = ops.moe(zeros(n, size), *routing, w1, w2, fuse_wgrad_accumulation=True)
        torch.autograd.grad(y, (w1, w2), y, allow_unused=True)

    return run


def quantized_input(format, size=1024):
    quantize = partial(ops.quantize, format=format, backend="torch")
    weight = quantize(zeros(size, size))
    return lambda n: ops.linear(quantize(zeros(n, size)), weight)


def column_major_out():
    return lambda n: ops.linear(zeros(n, 256), zeros(256, 256), out=zeros(256, 64).T[:n])


def gemms():
    def run(n):
        cu_seqlens = torch.tensor([0, 1, n], dtype=torch.int32, device=DEVICE)
        ops.gemm(zeros(n, 64), zeros(2, 64, 64), cu_seqlens_m=cu_seqlens, alpha=2.0)
        ops.gemm(zeros(n, 65)[:, 1:], zeros(64, 64), out=zeros(n, 64))

    return run


@pytest.mark.skipif(GPU, reason="pretends to have one")
@pytest.mark.parametrize(
    ("make", "sizes", "later"),
    [
        (serving, [1, 1100], [1, 3, 9, 70, 600, 1100]),
        (partial(serving, "fp8_128x128", "fp8_1x128"), [12, 40], [12, 17, 40]),
        (training, [50, 130], [50, 100, 130]),
        (accumulating, [1, 3000], [3, 20, 70, 130, 300, 700, 1100, 2000]),
        (partial(quantized_input, "fp8_tensor"), [1, 1100], [20, 300, 700]),
        (partial(quantized_input, "fp8_128x128"), [1, 1100], [20, 300, 700]),
        (column_major_out, [40], [40]),
        (gemms, [5, 300], [5, 300]),
    ],
)
def test_it_lists_what_the_real_calls_ask_for(monkeypatch, make, sizes, later):
    run, found, asked = make(), [], set()
    pretend_to_be_on(monkeypatch, ARCHITECTURES["sm_90a"].example)
    monkeypatch.setattr("hybrid._plan.layers.layer.light_backend", lambda *_: "triton")
    forget_plans(monkeypatch)
    monkeypatch.setattr("hybrid._autograd.precompile._build", found.append)
    hybrid.precompile(run, sizes)

    def triton(launcher, *leading):
        asked.add(launcher._specialize(leading[1:] if launcher.grid is None else leading))

    plan = "hybrid._backends.cute.launch"
    monkeypatch.setattr(f"{plan}.load_kernel", lambda v, arch: asked.add(v) or (lambda *_: None))
    monkeypatch.setattr(f"{plan}.current_stream", lambda gpu: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(Launcher, "__call__", triton)
    for n in later:
        run(n)
    (listed,) = found
    assert asked <= {*listed.cute_kernels, *listed.triton_kernels}
    assert asked & {*listed.cute_kernels}
    assert sizes != later or len(asked) == len(listed.cute_kernels) + len(listed.triton_kernels)


def test_the_torch_backend_has_nothing_to_build():
    x, results = torch.ones(4, 4), []
    hybrid.precompile(lambda n: results.append(ops.linear(x[:n], x)), iter([1, 3]))
    assert [result.tolist() for result in results] == [[[4.0] * 4] * n for n in (1, 3)]


def test_the_torch_backend_fills_out():
    x, out = torch.ones(2, 3, 4), torch.zeros(2, 3, 3)
    hybrid.precompile(lambda n: ops.linear(x, x[0], out=out), [1])
    assert (out == 4).all()


@pytest.mark.parametrize(
    ("run", "sizes", "error", "message"),
    [
        (None, [1], TypeError, "run is None"),
        (print, 8, TypeError, "sizes is 8"),
        (print, [1.5], TypeError, "an entry of sizes is 1.5"),
        (print, [-1], ValueError, "an entry of sizes is -1"),
    ],
)
def test_bad_arguments_are_refused(run, sizes, error, message):
    with pytest.raises(error, match=message):
        hybrid.precompile(run, sizes)


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("formats", ["mxfp4", "int4", "fp8_128x128 fp8_1x128"])
def test_no_token_count_compiles_afterwards(formats, monkeypatch, capfd):
    monkeypatch.setenv("HYBRID_COMPILE_JOBS", "4")
    monkeypatch.setattr(cache, "_loaded", {})
    forget_plans(monkeypatch)
    run = serving(*formats.split())
    hybrid.precompile(run, [1, 8192])
    assert "compiling: 100%" in capfd.readouterr().err
    monkeypatch.setattr(cache, "_fetch", lambda variant, _: pytest.fail(f"built {variant}"))
    monkeypatch.setattr(loading, "_load", lambda kernel: pytest.fail(f"built {kernel}"))
    for n in range(1, 8193):
        out = run(n)
    assert not out.any()
