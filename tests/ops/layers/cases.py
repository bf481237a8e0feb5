"""The layers in plain PyTorch, inputs for them, and the comparison of outputs and gradients."""

import math

import torch
import torch.nn.functional as F

from tests import reference
from tests.helpers import DEVICE, HALF

# The same for most tests, so that they share compiled kernels.
TOKENS, EXPERTS, TOP_K, HIDDEN, INNER = 75, 5, 3, 96, 64


def linear(x, weight, bias=None, *, activation=None, gate_interleave=None):
    bias = None if bias is None else bias.to(x.dtype)
    return reference.activation(F.linear(x, weight, bias), activation, gate_interleave)


def mlp(x, w1, w2, *, activation="swiglu", b1=None, b2=None, gate_interleave=None, row_scale=None):
    hidden = linear(x, w1, b1, activation=activation, gate_interleave=gate_interleave)
    if row_scale is not None:
        hidden = (hidden * row_scale[..., None]).to(x.dtype)
    return linear(hidden, w2, b2)


def moe(x, topk_ids, topk_weights, w1, w2, *, b1=None, b2=None, **options):
    """Runs every expert on every token, and keeps the chosen ones."""
    out = 0
    for e in range(len(w1)):
        biases = {name: b[e] for name, b in (("b1", b1), ("b2", b2)) if b is not None}
        share = topk_weights.where(topk_ids == e, 0).sum(-1, keepdim=True)
        out = out + (share * mlp(x, w1[e], w2[e], **biases, **options)).to(x.dtype)
    return out


def normal(*shape, scale=1.0, dtype=HALF):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def mlp_inputs(tokens=TOKENS, experts=(), *, gated=True, bias=False, transposed=False, **sizes):
    hidden, inner = sizes.pop("hidden", HIDDEN), sizes.pop("inner", INNER)
    inputs = {"x": normal(tokens, hidden, **sizes)}
    for layer, (n, k) in (("1", (inner * (1 + gated), hidden)), ("2", (hidden, inner))):
        weight = normal(*experts, n, k, scale=k**-0.5, **sizes)
        inputs[f"w{layer}"] = weight.mT.contiguous().mT if transposed else weight
        if bias:
            inputs[f"b{layer}"] = normal(*experts, n, **sizes)
    return inputs


def moe_inputs(tokens=TOKENS, experts=EXPERTS, top_k=TOP_K, *, router_dtype=HALF, **options):
    weights, ids = torch.randn(tokens, experts, device=DEVICE).softmax(-1).topk(top_k)
    routing = {"topk_ids": ids, "topk_weights": weights.to(router_dtype)}
    return mlp_inputs(tokens, (experts,), **options) | routing


def evaluate(function, inputs, grad, trained=None, dtype=None):
    """The output, as "out", and the gradient of each `trained` input (by default, every float)."""
    floats = [name for name, t in inputs.items() if torch.is_tensor(t) and t.is_floating_point()]
    trained = floats if trained is None else trained
    leaves = {
        name: inputs[name].detach().to(dtype or inputs[name].dtype).requires_grad_(name in trained)
        for name in floats
    }
    out = function(**inputs | leaves)
    grads = torch.autograd.grad(out, [leaves[name] for name in trained], grad.to(out.dtype))
    return {"out": out.detach(), **dict(zip(trained, grads, strict=True))}


def assert_results_accurate(got, exact, own):
    assert got.keys() == exact.keys()
    for name, value in got.items():
        assert value.dtype == own[name].dtype, name
        triple = (value, exact[name], own[name])
        if name in (
            "topk_weights",
            "row_scale",
        ):  # a few sums that cancel in each row, so judged as one row
            triple = (t.flatten() for t in triple)
        reference.assert_accurate(*triple, name, depth=HIDDEN)


def check(op, plain, inputs, trained=None, grad=None):
    """Holds `op`'s output and gradients to twice the error of `plain` against itself in float64."""
    if grad is None:
        grad = torch.randn_like(plain(**inputs))
    exact = evaluate(plain, inputs, grad, trained, torch.float64)
    own = evaluate(plain, inputs, grad, trained)
    poison_free_memory()
    got = evaluate(op, inputs, grad, trained)
    assert_results_accurate(got, exact, own)
    return got


def poison_free_memory(value=math.nan):
    """Fills blocks of many sizes and frees them, for the allocator to hand out again."""
    sizes = [2**power for power in range(7, 19) for _ in range(8)]
    return len([torch.full((size,), value, dtype=HALF, device=DEVICE) for size in sizes])
