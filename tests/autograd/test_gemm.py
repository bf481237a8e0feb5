"""Gradients and autocast of `ops.gemm` and `ops.activation`, and the refusals of the other ops."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from hybrid import ops
from tests import reference
from tests.helpers import DEVICE, HALF, assert_same_bits, cumulative, indices

M, N, K, G = 40, 24, 32, 3


def leaf(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device).requires_grad_()


def gradients(function, tensors, grad, dtype=None):
    leaves = {name: t.detach().to(dtype).requires_grad_() for name, t in tensors.items()}
    result = function(**leaves)
    return torch.autograd.grad(result, list(leaves.values()), grad.to(result.dtype))


def assert_gradients(tensors, options, grad):
    """Returns the gradients, once they are seen to be accurate and reproducible."""
    got = gradients(partial(ops.gemm, **options), tensors, grad)
    exact, own = (
        gradients(partial(reference.gemm, **options, dtype=dtype), tensors, grad, dtype)
        for dtype in (torch.float64, tensors["a"].dtype)
    )
    for name, *results in zip(tensors, got, exact, own, strict=True):
        assert results[0].dtype == tensors[name].dtype
        reference.assert_accurate(*results, f"grad {name}", depth=G * M)
    assert_same_bits(gradients(partial(ops.gemm, **options), tensors, grad), got)
    return got


@pytest.mark.parametrize("mode", ["dense", "grouped", "gathered"])
def test_gradients_on_each_backend(mode, backend):
    new = partial(leaf, dtype=HALF, device=DEVICE)
    options = {} if mode == "dense" else {"cu_seqlens_m": cumulative([13, 0, 22])}
    if mode == "gathered":
        options["a_idx"] = indices([7 * row % 11 for row in range(M)])
    w = new(N, K) if mode == "dense" else new(G, N, K)
    _, grad_b = assert_gradients({"a": new(M, K), "b": w.mT}, options, new(M, N))
    assert grad_b.mT.is_contiguous()  # like the weight, so that autograd need not copy it


@pytest.mark.parametrize("per_group", [False, True])
@pytest.mark.parametrize("b_major", ["row", "col"])
@pytest.mark.parametrize(
    ("a_batch", "b_batch", "c_batch", "bias_batch"),
    [
        ((G,), (G,), (G,), (G,)),
        ((G,), (), (), ()),
        ((), (G,), (G,), ()),
        ((1,), (G,), (), (G,)),
        ((G,), (1,), (G,), ()),
    ],
)
def test_batched_gradients(a_batch, b_batch, c_batch, bias_batch, b_major, per_group):
    a, c, bias = leaf(*a_batch, M, K), leaf(*c_batch, M, N), leaf(*bias_batch, N)
    b = leaf(*b_batch, K, N) if b_major == "row" else leaf(*b_batch, N, K).mT
    alpha, beta = (torch.rand(G), torch.rand(G)) if per_group else (0.5, -2.0)
    grad = torch.randn(G, M, N)

    def exact(a, b, c, bias):
        scale = [torch.as_tensor(factor).view(-1, 1, 1) for factor in (alpha, beta)]
        return scale[0] * (a @ b) + scale[1] * c + bias.unsqueeze(-2)

    tensors = {"a": a, "b": b, "c": c, "bias": bias}
    got = gradients(partial(ops.gemm, alpha=alpha, beta=beta), tensors, grad)
    expected = gradients(exact, tensors, grad, torch.float64)
    torch.testing.assert_close(got, expected, check_dtype=False, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("gather", [False, True])
@pytest.mark.parametrize("per_group", [False, True])
def test_rows_outside_every_group_reach_no_gradient(gather, per_group):
    options = {"cu_seqlens_m": torch.tensor([0, 13, 13, 35]), "alpha": 0.5, "beta": 3.0}
    if per_group:
        options |= {"alpha": torch.rand(G), "beta": torch.rand(G)}
    if gather:
        options["a_idx"] = torch.randint(-2, 35, (M,))
    tensors = {"a": leaf(M, K), "b": leaf(G, K, N), "c": leaf(M, N)}
    tensors["bias"] = leaf(G, N) if per_group else leaf(N)
    grad = torch.randn(M, N)
    clean = assert_gradients(tensors, options, grad)
    for tensor in (tensors["a"], tensors["c"], grad):
        tensor.detach()[35:] = math.nan
    assert_same_bits(gradients(partial(ops.gemm, **options), tensors, grad), clean)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((0, K), (K, N)), ((M, 0), (0, N)), ((0, M, K), (K, N)), ((1, M, K), (K, 1))],
)
def test_gradients_of_degenerate_shapes(a_shape, b_shape):
    tensors = {"a": leaf(*a_shape), "b": leaf(*b_shape), "bias": leaf(b_shape[-1])}
    grad = torch.randn_like(tensors["a"] @ tensors["b"])
    expected = gradients(lambda a, b, bias: a @ b + bias, tensors, grad)
    torch.testing.assert_close(gradients(ops.gemm, tensors, grad), expected)


def test_no_rows_give_zero_gradients_on_each_backend(backend):
    new = partial(leaf, dtype=HALF, device=DEVICE)
    tensors = {"a": new(0, K), "b": new(G, K, N), "bias": new(G, N)}
    function = partial(ops.gemm, cu_seqlens_m=cumulative([0] * G))
    for got, tensor in zip(gradients(function, tensors, new(0, N)), tensors.values(), strict=True):
        assert torch.equal(got, torch.zeros_like(tensor))


def test_only_the_needed_gradient_is_computed_or_kept_for(stubs):
    x, frozen, saved = leaf(M, K), torch.randn(K, N), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = ops.gemm(x, frozen)
    y.sum().backward()
    assert [t.shape for t in saved] == [frozen.shape]
    assert [(problem.m, problem.n, problem.k) for _, problem in stubs] == [(M, N, K), (M, K, N)]


def test_dense_gemm_has_a_second_derivative():
    a, b = leaf(M, K), leaf(K, N)

    def second(product):
        (first,) = torch.autograd.grad(product(a, b).square().mean(), a, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (a, b))

    torch.testing.assert_close(second(ops.gemm), second(torch.matmul))


def test_autocast_computes_in_half_and_returns_fp32_gradients(device):
    x, w = leaf(M, K, device=device), leaf(N, K, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y, own = ops.gemm(x, w.T), x @ w.T
        assert ops.activation(y, "swiglu").dtype == y.dtype == torch.bfloat16
        got = torch.autograd.grad(y, (x, w), torch.ones_like(y))
    torch.testing.assert_close(y, own)
    expected = torch.autograd.grad(own, (x, w), torch.ones_like(y))
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=1e-5)


@pytest.mark.parametrize(("name", "interleave"), [("gelu", None), ("swiglu", 1)])
def test_activation_gradient(name, interleave, backend):
    tensors = {"x": leaf(2, 5, 64, dtype=HALF, device=DEVICE)}
    grad = torch.randn_like(reference.activation(tensors["x"], name, interleave))
    (got,) = gradients(
        partial(ops.activation, activation=name, gate_interleave=interleave), tensors, grad
    )
    exact, own = (
        reference.dactivation(grad.to(dtype), tensors["x"].to(dtype), name, interleave)
        for dtype in (torch.float64, HALF)
    )
    reference.assert_accurate(got, exact, own)


def written(x):
    buffer = torch.zeros(2, 8, 8)
    ops.gemm(x, x.detach(), out=buffer[0])
    return buffer


NO_BACKWARD = {
    "ops.gemm_act": lambda x: ops.gemm_act(x, x, "relu", store_preact=False)[1],
    "ops.gemm_dact": lambda x: ops.gemm_dact(x.detach(), x.detach(), x, "relu")[0],
    "ops.gemm_symmetric": ops.gemm_symmetric,
    "ops.dactivation": lambda x: ops.dactivation(x, x, "silu"),
    "ops.gemm with cu_seqlens_k": lambda x: ops.gemm(x, x, cu_seqlens_k=torch.tensor([0, 8])),
    "ops.gemm with masked_m": lambda x: ops.gemm(x[None], x, masked_m=torch.tensor([8])),
    "ops.gemm with an output argument": written,
    "The alpha of ops.gemm": lambda x: ops.gemm(x.detach(), x.detach(), alpha=x[0, 0]),
}


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.offline)])
@pytest.mark.parametrize("what", NO_BACKWARD)
def test_a_missing_backward_raises_when_reached(what, compiled):
    function, x = NO_BACKWARD[what], leaf(8, 8)
    expected = function(x.detach())
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    result = function(x)
    assert torch.equal(result, expected)
    with pytest.raises(NotImplementedError, match=f"{what} has no backward"):
        result.sum().backward()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("route", ["eager", "subclass", "dispatch mode"])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, w: ops.gemm(x, w), id="gemm"),
        pytest.param(lambda x, w: ops.gemm(w, w, c=x), id="c"),
        pytest.param(lambda x, w: ops.gemm(x, w, out=torch.empty_like(w)), id="out"),
        pytest.param(lambda x, w: ops.gemm_act(x, w, "relu")[1], id="gemm_act"),
        pytest.param(lambda x, w: ops.activation(x, "relu"), id="activation"),
        pytest.param(lambda x, w: ops.dactivation(w, x, "relu"), id="dactivation"),
        pytest.param(lambda x, w: ops.linear(x, w), id="linear"),
        pytest.param(lambda x, w: ops.mlp(x, w, w, activation="relu"), id="mlp"),
        pytest.param(lambda x, w: ops.grouped_mm(x, w, offs=torch.tensor([3, 8])), id="grouped_mm"),
        pytest.param(lambda x, w: ops.quantize(x, "fp8_row").dequantize(x.dtype), id="quantize"),
    ],
)
def test_forward_mode_tangents_are_not_dropped(function, route):
    x, w = torch.randn(2, 8, 8, dtype=torch.bfloat16)
    expected = function(x, w)
    x = x.clone().as_subclass(Subclass if route == "subclass" else torch.Tensor)
    mode = FlopCounterMode(display=False) if route == "dispatch mode" else nullcontext()
    with forward_ad.dual_level(), mode:
        assert torch.equal(function(x, w), expected)  # no tangent, so nothing to refuse
        with pytest.raises(NotImplementedError, match="jvp"):
            function(forward_ad.make_dual(x, w), w)


def test_a_leaf_that_requires_grad_is_not_overwritten():
    x, parameter = torch.randn(8, 8), torch.zeros(8, 8, requires_grad=True)
    for out in (parameter, parameter.T):
        with pytest.raises(ValueError, match="out is a leaf that requires grad"):
            ops.gemm(x, x, out=out)
    assert not parameter.any()
    with torch.no_grad():
        ops.gemm(x, x, out=parameter)
    torch.testing.assert_close(parameter, x @ x)


def test_autograd_sees_writes_in_place(stubs):
    x, out, amax = torch.randn(8, 8), torch.zeros(8, 8), torch.zeros(1)
    stale = [leaf(1) * tensor for tensor in (out, amax)]
    ops.gemm_act(x, x, "relu", postact_out=out, amax=amax)  # no kernel runs to bump a version
    for result in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_inference_mode():
    w = leaf(8, 8)
    with torch.inference_mode():
        x, out = torch.randn(8, 8), torch.empty(8, 8)
        torch.testing.assert_close(ops.gemm(x, w, out=out), x @ w)


def test_an_output_that_autograd_cannot_follow_is_refused_unwritten():
    buffer = torch.zeros(2 * M, N)
    with pytest.raises(ValueError, match="out is a view from chunk"):
        ops.gemm(torch.ones(M, K), leaf(K, N), out=buffer.chunk(2)[0])
    assert not buffer.any()
    with torch.no_grad():
        ops.gemm(torch.ones(M, K), leaf(K, N), out=buffer.chunk(2)[0])
    assert buffer[:M].all() and not buffer[M:].any()
