"""What lies past an edge, or under a beta of 0, reaches no result of the Hopper kernel."""

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from tests import reference
from tests.conftest import on_hopper
from tests.helpers import factors, operands, poisoned, randn
from tests.ops.quantized_gemm import cases as fp8

pytestmark = [pytest.mark.gpu, on_hopper]
M, K = 200, 256


def run(op, *args, **kwargs):
    """In one launch of the kernel, with no quantization before or after it."""
    steps = hybrid.explain(op, *args, backend="cute_sm90", **kwargs).steps
    assert [step.backend for step in steps] == ["cute_sm90"]
    return op(*args, backend="cute_sm90", **kwargs)


@pytest.mark.parametrize(("name", "width"), [("gelu", 136), ("swiglu", 272)])
def test_a_group_whose_beta_is_zero_ignores_its_preact(name, width):
    a, b = operands(M, 136, K, groups=2)
    preact, beta = randn(2, M, width), factors(2)
    beta[1] = 0
    terms = {"beta": beta, "row_scale": factors(2, M)}
    exact, own = (
        reference.gemm_dact(a, b, preact, name, **terms, dtype=t) for t in (torch.float64, a.dtype)
    )
    preact[1] = poisoned(M, width)
    results = run(ops.gemm_dact, a, b, preact, name, **terms)
    for compared in zip(results, exact, own, strict=True):
        reference.assert_accurate(*(x.flatten(0, 1) for x in compared))


def assert_block_scales(got, exact):
    padded = torch.nn.functional.pad(exact.abs(), (0, -exact.shape[-1] % 128))
    expected = padded.unflatten(-1, (-1, 128)).amax(-1) / 448
    torch.testing.assert_close(got.scales.double(), expected, rtol=2**-6, atol=0)


@pytest.mark.parametrize("width", [16, 144, 192])
@pytest.mark.parametrize("name", [None, "swiglu"])
@pytest.mark.usefixtures("always_fused")
def test_a_partial_block_takes_its_scale_from_its_own_columns(name, width):
    """A 256-wide tile rereads b's first columns in place of those past the edge."""
    sides = 2 if name else 1
    a, b = operands(M, sides * width, K)
    bias = randn(sides * width)
    for first in range(0, sides * width, width):
        b[:, first : first + width // 128 * 128] *= 16
    config = GemmConfig(tile_m=128, tile_n=256, pingpong=False, split_k=1)
    _, got = run(ops.gemm_act, a, b, name, bias=bias, quantize_to="fp8_1x128", config=config)
    assert_block_scales(got, reference.gemm_act(a, b, name, bias=bias)[1])


@pytest.mark.parametrize(("name", "interleave"), [("silu", None), ("swiglu", 1), ("swiglu", 32)])
@pytest.mark.usefixtures("always_fused")
def test_a_partial_block_of_dpreact(name, interleave):
    sides = 2 if interleave else 1
    a, b = operands(M, 192 // sides, K)
    b[:, : 128 // sides] *= 16
    call = a, b, randn(M, 192), name
    got, *_ = run(ops.gemm_dact, *call, gate_interleave=interleave, quantize_to="fp8_1x128")
    assert_block_scales(got, reference.gemm_dact(*call, gate_interleave=interleave)[0])


@pytest.mark.parametrize("k", [64, 192, 1232])
@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("weights", ["fp8_128x128", "fp8_1x128"])
def test_fp8_with_a_partial_last_block_of_k(weights, split_k, k):
    a, w = fp8.rows_of("fp8_1x128", M, k), fp8.weights(weights, 256, k)
    config = GemmConfig(split_k=split_k)
    fp8.check(ops.gemm, a, w.T, config=config, backend="cute_sm90", ran="cute_sm90")
