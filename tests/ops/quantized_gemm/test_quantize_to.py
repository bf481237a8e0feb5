"""Results that come back quantized."""

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._core.formats import NAMES
from tests import reference
from tests.conftest import on_hopper
from tests.helpers import DEVICE, cumulative, factors, indices, operands, randn

from .cases import OUT, check, values, weights


def assert_quantized(got, exact, format):
    """As close to `exact` as quantizing the exact answer comes, row by row."""
    assert (got.format, got.shape, got.block_dim) == (format, exact.shape, -1)
    best = values(ops.quantize(exact.float(), format, backend="torch"))
    errors, least = ((x - exact).norm(dim=-1) for x in (values(got), best))
    # A value that was rounded first can move its block to the next scale, which shows in one row.
    assert (errors <= 1.5 * least + 2**-7 * exact.norm(dim=-1)).all()
    assert errors.norm() <= 1.05 * least.norm()


def test_an_empty_result_still_signals():
    signals = indices([0, 0])
    call = {"masked_m": indices([0, 0]), "signals": signals, "sm_count": 1, "quantize_to": "mxfp8"}
    _, postact = ops.gemm_act(randn(2, 0, 64), randn(2, 64, 64), "relu", **call)
    assert postact.shape == (2, 0, 64)
    assert signals.tolist() == [1, 1]


@pytest.mark.parametrize("format", [name for name in NAMES if name != "int4"])
@pytest.mark.usefixtures("always_fused")
def test_postact_is_the_next_operand(backend, format):
    a, b = operands(139, 768, 64)
    amax = torch.zeros(1, device=DEVICE)
    preact, postact = ops.gemm_act(a, b, "swiglu", quantize_to=format, amax=amax)
    exact = reference.gemm_act(a, b, "swiglu")
    reference.assert_accurate(preact, exact[0], a @ b)
    assert_quantized(postact, exact[1], format)
    torch.testing.assert_close(amax[0].double(), exact[1].abs().max(), rtol=2**-7, atol=0)
    check(ops.gemm, postact, weights(format, 168, 384).T, ran=backend)


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp8", "nvfp4"])
@pytest.mark.usefixtures("always_fused")
def test_dpreact_in_row_groups(backend, format):
    a, b, preact = randn(40, 64), randn(3, 64, 128, scale=0.1), randn(40, 256)
    terms = {"row_scale": factors(40), "cu_seqlens_m": cumulative([20, 0, 13])}
    dpreact, postact, _ = ops.gemm_dact(a, b, preact, "swiglu", quantize_to=format, **terms)
    exact, own = (
        reference.gemm_dact(a, b, preact, "swiglu", **terms, dtype=t)
        for t in (torch.float64, a.dtype)
    )
    assert_quantized(dpreact, exact[0], format)
    reference.assert_accurate(postact, exact[1], own[1])
    assert not values(dpreact)[33:].any()


@pytest.mark.parametrize("format", ["fp8_1x128", "mxfp4"])
def test_masked_rows_dequantize_to_zero(backend, format):
    a, w = randn(3, 24, 128), weights(format, 3, 128, 128).mT
    q = ops.quantize(a, format)
    masked_m, signals = indices([24, 0, 5]), indices([0, 0, 0])
    groups = {"masked_m": masked_m, "signals": signals, "sm_count": 4}
    _, got = ops.gemm_act(q, w, "relu", store_preact=False, quantize_to=format, **groups, **OUT)
    exact = reference.gemm_act(values(q), values(w), "relu", masked_m=masked_m)[1]
    assert_quantized(got, exact, format)
    assert signals.tolist() == [4, 4, 4] and not values(got)[2, 5:].any()


@on_hopper
@pytest.mark.parametrize("grouping", ["cu_seqlens_m", "masked_m"])
def test_few_rows_are_quantized_by_a_pass_after_a_narrow_tile(grouping):
    a, w = randn(2, 8, 4096), weights("fp8_128x128", 2, 256, 4096).mT
    masked = grouping == "masked_m"
    q = ops.quantize(a if masked else a[0], "fp8_1x128")
    groups = {grouping: indices([8, 3]) if masked else cumulative([2, 5])}
    call = {"store_preact": False, "quantize_to": "fp8_1x128", **groups}
    call["config"] = hybrid.GemmConfig(split_k=1)
    steps = hybrid.explain(ops.gemm_act, q, w, "swiglu", **call).steps
    assert [step.backend for step in steps] == ["cute_sm90", "triton"]
    exact = reference.gemm_act(values(q), values(w), "swiglu", **groups)[1]
    assert_quantized(ops.gemm_act(q, w, "swiglu", **call)[1], exact, "fp8_1x128")


def test_no_rows():
    _, got = ops.gemm_act(*operands(0, 64, 16), "swiglu", quantize_to="nvfp4")
    assert got.dequantize().shape == (0, 32)
