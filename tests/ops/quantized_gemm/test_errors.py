"""Bad quantized calls are refused by name, and no gradient is dropped silently."""

from copy import deepcopy

import pytest
import torch

import hybrid
from hybrid import ops
from tests.helpers import DEVICE, HALF, indices, randn

from .cases import quantized as q

CASES = {
    "to int4": (
        ValueError,
        "quantize_to is 'int4'",
        lambda: ops.gemm_act(randn(4, 8), randn(8, 128), None, quantize_to="int4"),
    ),
    "b along N": (
        ValueError,
        "b has mxfp4 blocks.*along K",
        lambda: ops.gemm(randn(4, 64), q("mxfp4", 64, 64)),
    ),
    "a along M": (
        ValueError,
        "a has fp8_row blocks",
        lambda: ops.gemm(q("fp8_row", 8, 8).T, q("fp8_row", 8, 8).T),
    ),
    "K": (
        ValueError,
        r"b has shape \(64, 8\); expected \(32, 8\)",
        lambda: ops.gemm(randn(4, 32), q("mxfp4", 8, 64).T),
    ),
    "plain b": (
        TypeError,
        "b has type Tensor; expected a Quant",
        lambda: ops.gemm(q("mxfp8", 4, 32), randn(32, 8)),
    ),
    "bytes": (
        TypeError,
        "a has dtype torch.uint8",
        lambda: ops.gemm(q("mxfp4", 4, 64).data, q("mxfp4", 8, 32).T),
    ),
    "device": (
        ValueError,
        "b is on meta",
        lambda: ops.gemm(randn(4, 32), q("mxfp4", 8, 32).to("meta").T),
    ),
    "symmetric along M": (
        ValueError,
        "a has mxfp8 blocks.*along K",
        lambda: ops.gemm_symmetric(q("mxfp8", 32, 32).T),
    ),
    "name": (
        ValueError,
        "quantize_to is 'fp8'",
        lambda: ops.gemm_act(randn(4, 8), randn(8, 32), None, quantize_to="fp8"),
    ),
    "blocks": (
        ValueError,
        "postact has 16 values.*multiple of 32",
        lambda: ops.gemm_act(randn(4, 8), randn(8, 32), "glu", quantize_to="mxfp8"),
    ),
    "own output": (
        ValueError,
        "postact_out is a tensor",
        lambda: ops.gemm_act(
            randn(4, 8), randn(8, 32), None, postact_out=randn(4, 32), quantize_to="mxfp8"
        ),
    ),
    "weight along N": (
        ValueError,
        "weight has mxfp4 blocks",
        lambda: ops.linear(randn(4, 64), q("mxfp4", 64, 64).T),
    ),
    "plain weight": (
        TypeError,
        "weight has type Tensor",
        lambda: ops.linear(randn(4, 32), randn(8, 32), activation_format="mxfp8"),
    ),
    "activations": (
        ValueError,
        "activation_format is 'int4'",
        lambda: ops.linear(randn(4, 128), q("mxfp4", 8, 128), activation_format="int4"),
    ),
    "negated": (
        ValueError,
        "a is a lazily negated",
        lambda: ops.gemm(torch.ones(4, 4, dtype=torch.cfloat).conj().imag, torch.ones(4, 4)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_refused(name):
    error, message, call = CASES[name]
    with pytest.raises(error, match=message):
        call()


def test_out_may_not_overlap_scales():
    w = q("fp8_row", 8, 16)
    with pytest.raises(ValueError, match="out overlaps b_scales"):
        ops.gemm(randn(1, 16), w.T, out=w.scales.T)


def leaf(*shape):
    return torch.randn(shape, dtype=HALF, device=DEVICE, requires_grad=True)


def trained_later(*shape):
    weight = q("fp8_row", *shape)
    weight.scales.requires_grad_()
    return weight


GRADIENTS = {
    "a": lambda: ops.gemm(leaf(4, 32), q("mxfp8", 8, 32).T),
    "source": lambda: ops.gemm(randn(4, 32), ops.quantize(leaf(8, 32), "mxfp8").T),
    "quantize_to": lambda: ops.gemm_act(leaf(4, 8), randn(8, 32), None, quantize_to="mxfp8")[
        1
    ].dequantize(),
    "scales, in moe": lambda: ops.moe(
        randn(4, 32),
        indices([[0]] * 4),
        randn(4, 1),
        trained_later(1, 64, 32),
        q("mxfp8", 1, 32, 32),
    ),
    "scales, in dequantize": lambda: trained_later(8, 32).dequantize(),
    "a copy": lambda: ops.linear(randn(4, 32), deepcopy(ops.quantize(leaf(8, 32), "mxfp8"))),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_backward_raises(name):
    with hybrid.use_backend("torch"):
        result = GRADIENTS[name]()
    with pytest.raises(NotImplementedError, match="no backward"):
        result.sum().backward()


@pytest.mark.parametrize("asked", range(2))
def test_backward_raises_whichever_wrapped_parameter_is_asked_for(asked):
    weight = q("fp8_row", 8, 32)
    parts = [torch.nn.Parameter(t.clone()) for t in (weight.data, weight.scales.flatten())]
    wrapped = hybrid.QuantizedTensor(*parts, "fp8_row")
    assert torch.equal(deepcopy(wrapped).dequantize(), weight.dequantize())
    result = ops.linear(randn(4, 32), wrapped, backend="torch")
    with pytest.raises(NotImplementedError, match="no backward"):
        result.sum().backward(inputs=[parts[asked]])
