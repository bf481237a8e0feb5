"""torch.compile and torch.library. Compiled code must give the bits that eager code gives."""

import pytest
import torch
import torch._inductor.config
from torch.utils._python_dispatch import TorchDispatchMode

import hybrid
from hybrid import ops
from tests.helpers import HALF, assert_same_bits

CONFIG = hybrid.GemmConfig(tile_m=128, pingpong=False, raster="m")


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def compile_once(function, compiler):
    """Compiled for dynamic shapes. A call that needs a second compilation raises."""
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)

    def call(*inputs):
        with torch._dynamo.config.patch(error_on_recompile=True):
            return compiled(*inputs)

    return call


def inference(x, w, ids, out, amax, signals):
    """Every op, with every kind of argument that is written in place."""
    cu, a_idx, _ = ops.route(ids, len(w))
    groups = {"cu_seqlens_m": cu, "a_idx": a_idx}
    preact, postact = ops.gemm_act(x, w, "swiglu", gate_interleave=1, amax=amax, **groups)
    scale = postact[:, 0].float()
    dact = ops.gemm_dact(x, w[..., :8], preact, "swiglu", row_scale=scale, alpha=amax, **groups)
    ops.gemm_dact(x, w, preact, "gelu", dpreact_out=preact, **groups)
    ops.gemm(x, w[0], c=out, out=out, beta=0.5, config=CONFIG)
    return (
        preact,
        *dact,
        ops.gemm(x.T, preact, cu_seqlens_k=cu, a_idx=a_idx, out_dtype=torch.float32),
        ops.gemm(x, w, masked_m=cu[1:], signals=signals, sm_count=3),
        ops.gemm_act(x, w[0], "relu", store_preact=False)[1],
        ops.gemm_symmetric(x, alpha=2),
        ops.dactivation(postact, preact, "geglu"),
        ops.cu_seqlens(ids[:, 0]),
    )


def inference_inputs(tokens):
    torch.manual_seed(tokens)
    x, w, out = torch.randn(tokens, 12), torch.randn(3, 12, 16), torch.randn(tokens, 16)
    ids = torch.randint(3, (tokens, 2))
    return x, w, ids, out, torch.zeros(3), torch.zeros(3, dtype=torch.int32)


def training(x, w1, w2, bias, cu, a_idx):
    hidden = ops.gemm(x, w1.mT, cu_seqlens_m=cu, a_idx=a_idx, bias=bias)
    return ops.gemm(ops.activation(hidden, "swiglu"), w2.T)


def training_inputs(tokens, device="cpu", dtype=torch.float32):
    shapes = ((tokens, 24), (3, 32, 24), (40, 16), (3, 32))
    leaves = [torch.randn(s, device=device, dtype=dtype).requires_grad_() for s in shapes]
    cu = torch.tensor([0, 5, 5, 2 * tokens - 1], device=device, dtype=torch.int32)
    return *leaves, cu, torch.randint(tokens, (2 * tokens,), device=device, dtype=torch.int32)


def with_gradients(function, inputs):
    y = function(*inputs)
    return y.detach(), *torch.autograd.grad(y, inputs[:4], y.detach())


@pytest.mark.offline
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})  # saves a minute of C++ probes
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_every_op_compiles_once_for_all_token_counts(compiler):
    compiled = compile_once(inference, compiler)
    for tokens in (7, 10, 33):
        ours, eager = inference_inputs(tokens), inference_inputs(tokens)
        assert_same_bits(compiled(*ours), inference(*eager))
        assert_same_bits(ours, eager)
        assert ours[-1].tolist() == [3, 3, 3]


@pytest.mark.offline
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_may_be_views_at_dynamic_offsets(mode):
    def into_views(a, b, buffer, amax):
        ops.gemm(a, b, c=buffer[1], out=buffer[1])
        ops.gemm(a[2:], b, out=buffer[2, 2:])
        ops.gemm_act(a, b, "relu", postact_out=buffer[3], amax=amax[len(a) - 1 :][:1])
        temporary = torch.zeros_like(buffer)
        ops.gemm(a, b, out=temporary[2])
        return temporary

    def inputs(rows):
        torch.manual_seed(rows)
        return torch.randn(rows, 16), torch.randn(16, 9), torch.randn(5, rows, 9), torch.zeros(40)

    compiled = compile_once(into_views, "inductor")
    for rows in (7, 12):
        with mode():
            ours, eager = inputs(rows), inputs(rows)
            assert_same_bits(compiled(*ours), into_views(*eager))
        assert_same_bits(ours, eager)


@pytest.mark.offline
@torch._inductor.config.patch({"cpp.vec_isa_ok": False})
def test_signals_are_never_raised_ahead_of_a_copy():
    def masked(a, buffer, counts, signals):
        ops.gemm(a, a.mT, out=buffer[1], masked_m=counts, signals=signals)

    a, buffer, signals = torch.ones(3, 5, 8), torch.zeros(2, 3, 5, 5), torch.zeros(3).int()
    with pytest.raises(Exception, match="out is a view whose offset depends on a dynamic size"):
        compile_once(masked, "aot_eager")(a, buffer, signals + 5, signals)
    assert not buffer.any() and not signals.any()

    def given_the_view(a, out, counts, signals):
        ops.gemm(a, a.mT, out=out, masked_m=counts, signals=signals)

    compile_once(given_the_view, "inductor")(a, buffer[1], signals + 5, signals)
    assert not buffer[0].any() and (buffer[1] == 8).all() and signals.all()


@pytest.mark.offline
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_gradients_with_a_row_count_that_depends_on_data():
    def kept_rows(a, b):
        return ops.gemm(a[a[:, 0] > 0], b).square().sum()

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, 16), (16, 8))]
    compiled = torch.compile(kept_rows, fullgraph=True, backend="aot_eager")
    assert_same_bits(with_gradients(compiled, inputs), with_gradients(kept_rows, inputs))


def test_training_compiles_once_for_all_token_counts(device):
    compiled = compile_once(training, "aot_eager")
    for tokens in (7, 10, 33):
        inputs = training_inputs(tokens, device, HALF)
        assert_same_bits(with_gradients(compiled, inputs), with_gradients(training, inputs))


@pytest.mark.offline
def test_batched_training_compiles_under_autocast():
    def layer(a, b, c, bias):
        with torch.autocast("cpu", torch.bfloat16):
            return ops.gemm(a, b, c=c, bias=bias, beta=0.5)

    compiled = compile_once(layer, "aot_eager")
    for batch, rows in ((2, 5), (3, 9)):
        shapes = ((batch, rows, 16), (16, 8), (batch, rows, 8), (8,))
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        assert_same_bits(with_gradients(compiled, inputs), with_gradients(layer, inputs))


@pytest.mark.offline
def test_compiled_code_follows_use_backend(stubs, monkeypatch):
    from hybrid._backends import triton

    monkeypatch.setattr(triton, "unavailable", lambda device: None)

    def inside(x):
        with hybrid.use_backend("triton"):
            y = ops.gemm(x, x)
        return ops.gemm(y, x)

    x = torch.randn(16, 16, requires_grad=True)
    outside = torch.compile(lambda x: ops.gemm(x, x), fullgraph=True, backend="aot_eager")
    outside(x)
    with hybrid.use_backend("triton"):
        y = outside(x)
    y.sum().backward()
    outside(x)
    torch.compile(inside, fullgraph=True, backend="aot_eager")(x)
    outside(x)
    ran = [backend for backend, _ in stubs]
    assert ran == ["torch", *["triton"] * 3, "torch", "triton", "torch", "torch"]


class Recorder(TorchDispatchMode):
    """Keeps the arguments of the first call of each hybrid op."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if op.namespace == "hybrid":
            self.calls.setdefault(op, args)
        return op(*args, **kwargs or {})


@pytest.mark.offline
def test_opcheck():
    with Recorder() as recorder:
        with_gradients(training, training_inputs(7))
        inference(*inference_inputs(7))
    names = {op.name().removeprefix("hybrid::") for op in recorder.calls}
    light = {"activation", "dactivation", "cu_seqlens", "route", "scatter_rows", "group_sums"}
    assert names == {"gemm", "gemm_into", *light}
    for op, args in recorder.calls.items():
        differentiable = op.name() in ("hybrid::gemm", "hybrid::activation")
        args = [
            arg.detach().requires_grad_(differentiable and arg.is_floating_point())
            if torch.is_tensor(arg)
            else arg
            for arg in args
        ]
        torch.library.opcheck(op, tuple(args))
