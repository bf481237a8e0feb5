"""Inference on very few tokens, which runs as two launches of matrix-vector products."""

from unittest import mock

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid.triton_kernels.launch import Launcher
from tests import reference
from tests.helpers import GPU
from tests.ops.quantized_gemm.cases import values, weights

from . import cases
from .cases import mlp_inputs, moe_inputs, poison_free_memory

EXPERTS = 6


@pytest.fixture(autouse=True)
def _triton():
    with hybrid.use_backend(None if GPU else "triton"):
        yield


def run(op, inputs):
    """The op's result, which must come from two launches of the kernel."""
    poison_free_memory()
    with mock.patch.object(
        Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
    ) as spy:
        out = op(**inputs)
    assert [call.args[0].kernel.__name__ for call in spy.call_args_list] == ["gemv_kernel"] * 2
    return out


def expected(dtype, x, w1, w2, topk_ids=None, topk_weights=None, activation_format=None, **options):
    """Computed in `dtype`. An activation is rounded to that of x before it is quantized."""

    def project(a, w, bias):
        if activation_format:
            a = values(ops.quantize(a.to(x.dtype), activation_format, backend="torch"))
        return cases.linear(a.to(dtype), values(w).to(dtype), bias)

    def mlp(w1, w2, b1, b2):
        gating = options.get("activation", "swiglu"), options.get("gate_interleave")
        return project(reference.activation(project(x, w1, b1), *gating), w2, b2)

    parameters = w1, w2, options.get("b1"), options.get("b2")
    if topk_ids is None:
        return mlp(*parameters)
    out = torch.zeros_like(x, dtype=dtype)
    for e in range(w1.shape[0]):
        share = topk_weights.where(topk_ids == e, 0).sum(-1, keepdim=True).to(dtype)
        out += share * mlp(*[None if t is None else t[e] for t in parameters])
    return out


def check(op, inputs):
    got = run(op, inputs)
    exact = expected(torch.float64, **inputs)
    # Against an exact first projection, so that few activations fall on the other side of a tie.
    own = exact.to(torch.bfloat16) if inputs.get("activation_format") else None
    own = expected(inputs["x"].dtype, **inputs) if own is None else own
    assert got.dtype == inputs["x"].dtype
    reference.assert_accurate(got, exact, own)
    return got


def quantize_weights(inputs, w1_format, w2_format):
    formats = {"w1": w1_format, "w2": w2_format}
    return inputs | {name: weights(f, *inputs[name].shape) for name, f in formats.items() if f}


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("activation", "gate_interleave"),
    [("swiglu", None), ("swiglu_oai", 1), ("geglu", 32), ("relu_sq", None), (None, None)],
)
def test_activations_and_gate_layouts(activation, gate_interleave):
    gated = "glu" in str(activation)
    inner = 64 if gate_interleave == 32 else 40
    inputs = moe_inputs(2, EXPERTS, 3, hidden=72, inner=inner, gated=gated, bias=True)
    check(ops.moe, inputs | {"activation": activation, "gate_interleave": gate_interleave})


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("w1_format", "w2_format", "activation_format"),
    [
        ("fp8_128x128", "fp8_128x128", None),
        ("fp8_128x128", "fp8_128x128", "fp8_1x128"),
        ("fp8_row", "fp8_tensor", "fp8_row"),
        ("mxfp4", "mxfp4", None),
        ("mxfp8", "mxfp4", "mxfp8"),
        ("nvfp4", "nvfp4", None),
        (None, "mxfp8_e5m2", None),
    ],
)
def test_formats(w1_format, w2_format, activation_format):
    inputs = moe_inputs(2 if GPU else 1, EXPERTS, 3, hidden=288, inner=160, bias=True)
    inputs["topk_ids"][0, 1] = -1
    inputs = quantize_weights(inputs, w1_format, w2_format)
    check(ops.moe, inputs | {"activation_format": activation_format})


@pytest.mark.sanitize
@pytest.mark.parametrize("activation_format", [None, "fp8_1x128"])
def test_mlp(activation_format):
    inputs = mlp_inputs(2, hidden=272, inner=48, bias=True)
    inputs |= {"w2": inputs["w2"][:104], "b2": inputs["b2"][:104]}
    if activation_format:
        inputs = quantize_weights(inputs, "fp8_128x128", "fp8_128x128")
    check(ops.mlp, inputs | {"activation_format": activation_format})
