"""Calls that the tuned kernel declines, and empty ones: the default dispatch still gets them right.

Without a GPU they run on each backend in turn.
"""

import pytest
import torch

import hybrid
from hybrid import ops
from tests.helpers import DEVICE, GPU, HALF, check, cumulative, operands, poisoned, randn

from .calls import DENSE, FAMILIES, MASKED, VARLEN, WGRAD, Case, cases

F32 = torch.float32
SMALL = {"m": 133, "n": 72, "k": 88} if GPU else {}


@pytest.fixture(params=[None] if GPU else ["torch", "triton"])
def ran(request):
    """The backend that must end up with the call."""
    with hybrid.use_backend(request.param):
        yield request.param or "triton"


@cases(
    Case(dtype=F32, words="c bias floats"),
    Case("gemm_act", "batch", "row_scale", "swiglu", dtype=F32),
    Case("gemm_dact", "cu_seqlens_m", "a_idx row_scale", "gelu", dtype=F32),
    WGRAD.but(dtype=F32),
    Case(grouping="cu_seqlens_m", majors="ccrr"),
    Case(grouping="cu_seqlens_m", words="a_idx", majors="cccr"),
    Case(grouping="masked_m", majors="rccr"),
    WGRAD.but(majors="rcrr"),
    WGRAD.but(words="a_idx", majors="rrrr"),
)
def test_dtypes_and_majors(case, ran):
    case.but(**SMALL).check(ran)


@pytest.mark.gpu
def test_fp32_obeys_the_tf32_setting(ran):
    a, b = operands(512, 512, 512, dtype=F32)
    exact = check(ops.gemm, a, b, ran=ran)
    torch.set_float32_matmul_precision("high")
    try:
        rounded = check(ops.gemm, a, b, ran=ran)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (rounded - exact).abs().max() > 1e-4


LAYOUTS = {
    "odd_leading_stride": lambda *shape: randn(*shape, align=1),
    "odd_offset": lambda *shape: randn(*shape, offset=1),
    "no_unit_stride": lambda rows, cols: randn(rows, 2 * cols)[:, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sanitize
def test_unaddressable_tensors(layout, ran):
    m, n, k = 67, 44, 52
    a, b, c, out = (LAYOUTS[layout](*shape) for shape in ((m, k), (k, n), (m, n), (m, n)))
    check(ops.gemm, a, b, c=c, out=out, ran=ran)


@pytest.mark.parametrize("name", ["a", "b", "c", "out"])
def test_one_misaligned_tensor(name, ran):
    x = {key: randn(64, 64, offset=int(key == name)) for key in ("a", "b", "c", "out")}
    check(ops.gemm, x["a"], x["b"], c=x["c"], out=x["out"], ran=ran)


@cases(
    *(
        DENSE.but(m=m, n=n, k=k)
        for m, n, k in [(1, 1, 1), (1, 77, 130), (77, 1, 130), (129, 65, 63)]
    ),
    Case("gemm_act", "dense", "row_scale out", "swiglu", 1, m=67, n=36, k=40),
    Case("gemm_dact", "dense", "row_scale amax out", "swiglu", 1, m=67, n=37, k=40),
    VARLEN.but(n=37, k=40),
)
def test_outputs_whose_lines_end_off_a_boundary_keep_their_padding(case, ran):
    case.check(ran)


@pytest.mark.parametrize("major", ["row", "col"])
def test_odd_square_outputs_keep_their_padding(major, ran):
    a, b = operands(129, 129, 40)
    check(ops.gemm, a, b, out=poisoned(129, 129, major=major), ran=ran)
    out = check(ops.gemm_symmetric, a, out=poisoned(129, 129, major=major), ran=ran)
    assert torch.equal(out, out.T)


def test_contiguous_odd_sizes(ran):
    a, b = (x.contiguous() for x in operands(67, 45, 51))
    check(ops.gemm, a, b, ran=ran)
    check(ops.gemm_symmetric, a, ran=ran)


def test_expanded_operands(ran):
    a, c = randn(1, 40).expand(50, 40), randn(50, 1).expand(50, 24)
    check(ops.gemm, a, randn(40, 24), c=c, ran=ran)


def test_halves_that_start_off_a_boundary(ran):
    m, half, k = 67, 21, 40
    wide, narrow = poisoned(m, 2 * half), poisoned(m, half)
    outputs = {"postact_out": narrow, "ran": ran}
    check(ops.gemm_act, *operands(m, 2 * half, k), "swiglu", preact_out=wide, **outputs)
    preact = randn(m, 2 * half)
    check(ops.gemm_dact, *operands(m, half, k), preact, "swiglu", dpreact_out=wide, **outputs)


@cases(
    Case(words="out"),
    Case(words="c bias floats"),
    Case("gemm_act", "cu_seqlens_m", "biases amax", "swiglu"),
    Case("gemm_dact", "masked_m", "row_scale", "silu"),
)
def test_k_is_zero(case, ran):
    case.but(**SMALL | {"k": 0}).check(ran)


@cases(*FAMILIES)
def test_no_columns(case, ran):
    case.but(**SMALL | {"n": 0}).check(None)


@cases(*FAMILIES)
def test_no_rows(case, ran):
    case.but(**SMALL | {"m": 0}, lengths=(0, 0), spare=0).check(None)


@pytest.mark.parametrize("empty", [{"n": 0}, {"lengths": (0, 0), "spare": 0}], ids=["n", "m"])
def test_an_empty_product_still_signals(empty, ran):
    call = MASKED.but(**empty).build()
    signals = torch.zeros_like(call.extents)
    call.check(ran, signals=signals, sm_count=1)
    assert signals.tolist() == [1] * len(signals)


def test_no_k_in_any_group(ran):
    WGRAD.but(**SMALL, lengths=(0, 0), spare=0).check(ran)


def test_no_groups(ran):
    b = torch.empty(0, 16, 24, dtype=HALF, device=DEVICE)
    assert ops.gemm(b.new_empty(0, 8, 16), b).shape == (0, 8, 24)
    out = ops.gemm(randn(8, 16), b, cu_seqlens_m=cumulative([]))
    assert out.shape == (8, 24) and not out.any()
    assert ops.gemm_symmetric(b.new_empty(0, 16)).shape == (0, 0)
