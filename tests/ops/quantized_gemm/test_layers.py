"""Layers on checkpoints' quantized weights: eager, compiled and in CUDA graphs."""

from unittest import mock

import pytest
import torch

import hybrid
from hybrid import QuantizedTensor, ops
from hybrid.triton_kernels.launch import Launcher
from tests import reference
from tests.autograd.test_compile import Recorder
from tests.helpers import DEVICE, HALF, assert_same_bits, indices, randn
from tests.ops.layers.cases import poison_free_memory

from .cases import values, weights

EXPERTS = 4


def routed(tokens, width):
    ids = torch.randint(-1, EXPERTS, (tokens, 2), device=DEVICE)
    return randn(tokens, width), ids, torch.rand(tokens, 2, device=DEVICE)


def plain_moe(
    dtype, x, ids, gates, w1, w2, activation="swiglu", b1=None, b2=None, gate_interleave=None
):
    total = torch.zeros_like(x, dtype=dtype)
    for e in range(EXPERTS):
        preact = x.to(dtype) @ values(w1[e]).to(dtype).T + (0 if b1 is None else b1[e].to(dtype))
        y = reference.activation(preact, activation, gate_interleave) @ values(w2[e]).to(dtype).T
        total += (gates * (ids == e)).sum(1, keepdim=True).to(dtype) * (
            y + (0 if b2 is None else b2[e].to(dtype))
        )
    return total


def gpt_oss(rows, k):
    """Wrapped from (E, rows, K/32, 16) blocks, as the checkpoint has them."""
    q = weights("mxfp4", EXPERTS, rows, k)
    return QuantizedTensor(q.data.unflatten(-1, (k // 32, 16)), q.scales, "mxfp4")


def deepseek():
    return weights("fp8_128x128", EXPERTS, 256, 256), weights("fp8_128x128", EXPERTS, 256, 128)


def assert_moe(got, *arguments, **options):
    expected = (plain_moe(t, *arguments, **options) for t in (torch.float64, torch.bfloat16))
    reference.assert_accurate(got, *expected)


def test_gpt_oss_experts(backend):
    arguments = (*routed(9, 160), gpt_oss(192, 160), gpt_oss(160, 96))
    options = {
        "activation": "swiglu_oai",
        "gate_interleave": 1,
        "b1": randn(EXPERTS, 192),
        "b2": randn(EXPERTS, 160),
    }
    plan = hybrid.explain(ops.moe, *arguments, **options)
    assert [step.backend for step in plan.steps if step.config] == [backend] * 2
    assert_moe(ops.moe(*arguments, **options), *arguments, **options)


def test_deepseek_experts(backend):
    arguments = (*routed(9, 256), *deepseek())
    assert hybrid.explain(ops.moe, *arguments).backend == backend
    assert_moe(ops.moe(*arguments), *arguments)


def test_deepseek_experts_with_fp8_activations(backend):
    x, *rest = (*routed(9, 256), *deepseek())
    plan = hybrid.explain(ops.moe, x, *rest, activation_format="fp8_1x128")
    gemms = [step for step in plan.steps if step.config]
    assert [(g.backend, "fp8_1x128 by fp8_128x128" in g.what) for g in gemms] == [
        (backend, True)
    ] * 2
    got = ops.moe(x, *rest, activation_format="fp8_1x128")
    exact = plain_moe(torch.float64, values(ops.quantize(x, "fp8_1x128")), *rest)
    # What remains is the rounding of the hidden activations to e4m3, by at most 2^-4 each.
    assert got.dtype == x.dtype and ((got - exact).norm(dim=1) <= 2**-4 * exact.norm(dim=1)).all()


def test_linear_and_mlp(backend):
    x, w1, w2 = randn(2, 7, 384), weights("mxfp4", 768, 384), weights("mxfp4", 168, 384)

    def expected(function):
        return [
            function(x.to(t), values(w1).to(t), values(w2).to(t))
            for t in (torch.float64, torch.bfloat16)
        ]

    assert hybrid.explain(ops.mlp, x, w1, w2).backend == backend
    reference.assert_accurate(ops.linear(x, w2), *expected(lambda x, _, w: x @ w.T))
    gated = expected(lambda x, w, _: reference.activation(x @ w.T, "swiglu"))
    reference.assert_accurate(ops.linear(x, w1, activation="swiglu"), *gated)
    both = expected(lambda x, up, down: reference.activation(x @ up.T, "swiglu") @ down.T)
    reference.assert_accurate(ops.mlp(x, w1, w2), *both)


def serve(x, ids, gates, w1, w2):
    return ops.moe(x, ids, gates, w1, w2, activation_format="fp8_1x128") + ops.linear(x, w1[0])


def test_compiles_once_for_all_token_counts():
    torch._dynamo.reset()
    compiled, experts = (
        torch.compile(serve, fullgraph=True, dynamic=True, backend="aot_eager"),
        deepseek(),
    )
    for tokens in (9, 11):
        x, ids, gates = routed(tokens, 256)
        arguments = (x.contiguous(), ids, gates, *experts)
        with torch._dynamo.config.patch(error_on_recompile=tokens > 9):
            assert_same_bits(compiled(*arguments), serve(*arguments))


@pytest.mark.offline
def test_opcheck():
    x, ids, gates = routed(9, 256)
    arguments = (x.contiguous(), ids, gates, *deepseek())
    with Recorder() as recorder:
        serve(*arguments)
    assert torch.ops.hybrid.moe.default in recorder.calls
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args)


def test_compiled_backward_raises_for_a_weight_that_requires_a_gradient():
    x, w = (torch.randn(n, 32, dtype=HALF, device=DEVICE, requires_grad=True) for n in (4, 8))
    function = torch.compile(
        lambda x, w: ops.linear(x, ops.quantize(w, "mxfp8"), backend="torch"),
        fullgraph=True,
        backend="aot_eager",
    )
    with pytest.raises(NotImplementedError, match="has no backward"):
        function(x, w).sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_routing(backend):
    inputs, experts = routed(9, 256), deepseek()
    serve(*inputs, *experts)  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = serve(*inputs, *experts)
    for old, new in zip(inputs, routed(9, 256), strict=True):
        old.copy_(new)
    graph.replay()
    assert_same_bits(got, serve(*inputs, *experts))


ACTIVATION_FORMATS = {
    "fp8_tensor": "fp8_tensor",
    "fp8_row": "fp8_row",
    "fp8_1x128": "fp8_128x128",
    "fp8_128x128": "fp8_128x128",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
}


@pytest.mark.parametrize("format", ACTIVATION_FORMATS)
@pytest.mark.parametrize("junk", [torch.nan, 6e4])
def test_a_token_with_no_expert_reaches_no_scale(format, junk, backend):
    w1, w2 = (weights(ACTIVATION_FORMATS[format], EXPERTS, n, 128) for n in (256, 128))
    x, ids, gates = routed(9, 128)
    ids[3], x[3] = indices([-1, EXPERTS]), 0
    clean = ops.moe(x, ids, gates, w1, w2, activation_format=format)
    x[3], gates[3] = junk, junk
    poison_free_memory(junk)
    assert_same_bits(ops.moe(x, ids, gates, w1, w2, activation_format=format), clean)
    assert clean.isfinite().all() and clean.any() and not clean[3].any()


@pytest.mark.sanitize
@pytest.mark.parametrize(("hidden", "inner"), [(256, 192), (208, 80)])
@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128"])
def test_fp8_experts_whose_last_blocks_are_partial(hidden, inner, format, backend):
    shapes = ((2 * inner, hidden), (hidden, inner))
    x, *rest = (*routed(9, hidden), *(weights("fp8_128x128", EXPERTS, *shape) for shape in shapes))
    assert hybrid.explain(ops.moe, x, *rest, activation_format=format).backend == backend
    poison_free_memory()
    got = ops.moe(x, *rest, activation_format=format)
    live = x.masked_fill((rest[0] < 0).all(1, keepdim=True), 0)
    exact = plain_moe(torch.float64, values(ops.quantize(live, format)), *rest)
    assert ((got - exact).norm(dim=1) <= 2**-4 * exact.norm(dim=1)).all()


@pytest.mark.gpu
def test_padding_is_zeroed_up_to_the_real_rows_and_not_the_buckets(backend):
    w1, w2 = (weights("fp8_128x128", EXPERTS, n, 128) for n in (256, 128))
    launch = Launcher.__call__
    with mock.patch.object(Launcher, "__call__", autospec=True, side_effect=launch) as spy:
        for tokens in (17, 20, 18):
            ops.moe(*routed(tokens, 128), w1, w2, activation_format="fp8_128x128")
    launchers = [call.args[0] for call in spy.call_args_list]
    limits = [x.trailing[0].limit for x in launchers if x.kernel.__name__ == "schedule_kernel"]
    assert limits == [34, 40, 36]
