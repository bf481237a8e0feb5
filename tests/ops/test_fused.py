"""Dense and batched `ops.gemm_act` and `ops.gemm_dact`: each activation, and pairs of features."""

import math

import pytest
import torch

from tests.helpers import GPU, assert_same_bits

from .calls import ACT, DACT, Case, cases

F16, F32 = torch.float16, torch.float32


def act(activation, words="", grouping="dense", **fields):
    return Case("gemm_act", grouping, words, activation, **fields)


def dact(activation, words="", grouping="dense", **fields):
    return Case("gemm_dact", grouping, words, activation, **fields)


@cases(
    act(None, "row_scale amax"),
    act("relu", "c floats", majors="crrr"),
    act("relu_sq", "no_preact bias32", dtype=F16),
    act("gelu", "biases per_group c", "batch", out_dtype=F32),
    act("gelu_tanh", "bias"),
    act("gelu_tanh_approx", "bias"),
    act("silu", "row_scale scalars", majors="rccr"),
    ACT,
    act("swiglu", "no_preact", dtype=F16),
    act("swiglu", "row_scale", interleave=1),
    act("swiglu", "c bias floats", interleave=32, majors="rrrr"),
    act("geglu", "c biases row_scale amax", "batch", majors="rrrr"),
    act("geglu", "no_preact amax", interleave=1, majors="cccr"),
    act("reglu", "group_order per_group out", "batch", interleave=32, out_dtype=F32),
    act("glu", "c bias", majors="rccc"),
    act("swiglu_oai", "bias c", interleave=1, majors="rrrr"),
    act("swiglu_oai", "no_preact row_scale", interleave=32, majors="rccr", dtype=F16),
)
def test_gemm_act(case, backend):
    case.check(backend)


@cases(
    dact(None, "row_scale floats"),
    dact("relu", "amax", majors="crrr"),
    dact("relu_sq", "scalars", majors="rccc"),
    dact("gelu", "row_scale per_group", "batch", out_dtype=F32),
    dact("gelu_tanh", majors="rrrr"),
    dact("silu", "row_scale", dtype=F16, majors="rcrc"),
    DACT,
    dact("swiglu", majors="rrrr", dtype=F16),
    dact("swiglu", "row_scale amax", interleave=1, majors="rrrr"),
    dact("swiglu", "floats out", interleave=32),
    dact("geglu", "row_scale amax group_order", "batch", interleave=32, majors="ccrr"),
    dact("reglu", "row_scale", majors="rccc"),
    dact("glu", "per_group", "batch", interleave=1, out_dtype=F32),
    dact("swiglu_oai", "row_scale", interleave=1, majors="rccc"),
)
def test_gemm_dact(case, backend):
    case.check(backend)


@cases(ACT, DACT)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 8, 1), (3, 264, 17)])
def test_small_sizes(case, m, n, k, backend):
    case.but(m=m, n=n, k=k).check(backend)


def test_postact_comes_from_the_unrounded_preact(backend):
    """Each preact is 1 + eps/4, which rounds to 1; the scale then lifts it past a tie."""
    call = act(None, "row_scale amax").build()
    a, b, _ = call.args
    eps = torch.finfo(a.dtype).eps
    a.zero_()[:, :2] = 1
    b.zero_()[0], b[1] = 1, eps / 4
    call.kwargs["row_scale"].fill_(1 + 3 * eps / 8)
    preact, postact = call.check(backend)
    assert (preact == 1).all() and (postact == 1 + eps).all()


@cases(act("gelu_tanh", "bias"), ACT, dact("gelu_tanh", majors="rrrr"), DACT)
def test_saturated_activations_stay_finite(case, backend):
    call = case.build()
    call.args[2 if case.op == "gemm_dact" else 0].mul_(200 if GPU else 25)
    call.check(backend)


@cases(act(None, "row_scale amax"), dact("relu", "amax", majors="crrr"))
def test_amax_only_rises_and_keeps_nan(case, backend):
    call = case.build()
    amax = call.kwargs["amax"].fill_(1e4)
    call.check(backend)
    assert amax.item() == 1e4
    call.args[0][-1, 0] = math.nan
    call()
    assert amax.isnan().item()
    call.args[0][-1, 0] = 0
    call()
    assert amax.isnan().item()


def test_amax_ignores_what_lies_past_the_edges(backend):
    """Rows past M have a zero product, so their preact would be the whole bias."""
    call = act("geglu", "c biases row_scale amax", "batch", majors="rrrr").build()
    call.kwargs["bias"].fill_(50)
    call.kwargs["c"].fill_(-50)
    call.check(backend)


def test_skipping_preact_does_not_change_postact(backend):
    call = act("gelu_tanh", "bias").build()
    assert_same_bits(call.check(backend, store_preact=False)[1], call()[1])
