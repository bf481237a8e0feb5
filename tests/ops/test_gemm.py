"""Dense and batched `ops.gemm`."""

import itertools
import math

import pytest
import torch

import hybrid
from hybrid import ops
from tests.helpers import (
    DEVICE,
    GPU,
    HALF,
    assert_same_bits,
    check,
    factors,
    operands,
    poisoned,
    randn,
)

from .calls import BATCH, DENSE, Case, K, M, N, cases

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32


@cases(*(DENSE.but(majors="".join(m) + "r") for m in itertools.product("rc", repeat=3)))
def test_major_orders(case, backend):
    case.check(backend)


@cases(
    Case(dtype=F16),
    Case(dtype=F16, out_dtype=F32, majors="crcr"),
    Case(dtype=F16, out_dtype=BF16, majors="rrrr"),
    Case(dtype=BF16, out_dtype=F16, majors="ccrr"),
    Case(dtype=BF16, out_dtype=F32),
)
def test_dtypes(case, backend):
    case.check(backend)


@cases(
    Case(words="c"),
    Case(words="bias floats"),
    Case(words="c bias32 scalars", majors="rrrc"),
    Case(words="in_place floats"),
    Case(words="in_place bias", majors="crcc", out_dtype=F32),
    Case(grouping="batch", majors="rrrr"),
    Case(grouping="batch", words="c biases per_group", majors="cccr"),
    Case(grouping="batch", words="bias group_order scalars out"),
)
def test_epilogue_terms(case, backend):
    case.check(backend)


SIZES = [(1, 8, 1), (1, 72, 130), (77, 8, 130), (77, 136, 1), (7, 8, 15), (129, 72, 63)]
if GPU:
    SIZES += [(128, 256, 64), (16, 4104, 2051), (3000, 24, 999), (641, 376, 8201), (4096,) * 3]


@pytest.mark.parametrize(("m", "n", "k"), SIZES)
def test_sizes(m, n, k, backend):
    DENSE.but(m=m, n=n, k=k).check(backend)


def test_fp32_result_of_a_long_sum(backend):
    Case(out_dtype=F32, k=8 * K).check(backend)


@pytest.mark.parametrize("shared", [0, 1])
def test_one_operand_is_shared_by_the_batch(shared, backend):
    pair = list(operands(M, N, K, groups=BATCH, majors=("row", "row")))
    pair[shared] = pair[shared][1]
    check(ops.gemm, *pair, ran=backend)


def test_views_into_larger_tensors(backend):
    a, b = operands(2 * M + 8, N + 16, K + 32)
    out = poisoned(M + 5, N + 24)[5:, 8:-16]
    check(ops.gemm, a[8::2, 16:-16], b[32:, 3:-13], out=out, ran=backend)


def test_batch_is_not_the_outermost_dimension(backend):
    a = randn(M, BATCH, K).transpose(0, 1)
    b = randn(K, BATCH, N, scale=K**-0.5).transpose(0, 1)
    check(ops.gemm, a, b, out=poisoned(M, BATCH, N).transpose(0, 1), ran=backend)


def test_beta_zero_does_not_read_c(backend):
    check(ops.gemm, *operands(M, N, K), c=poisoned(M, N), beta=0.0, ran=backend)


def test_a_group_whose_beta_is_zero_ignores_its_c(backend):
    call = Case(grouping="batch", words="c biases per_group", majors="cccr").build()
    call.kwargs["beta"][1] = 0
    call.kwargs["c"][1] = math.nan
    call.check(backend)


def test_strided_bias_and_factors(backend):
    call = Case(grouping="batch", words="c", majors="cccr").build()
    alpha, beta = factors(BATCH, 2).unbind(1)
    call.check(backend, bias=randn(BATCH, 2 * N + 1)[:, 1::2], alpha=alpha, beta=beta)


def test_nan_reaches_only_its_row_and_column(backend):
    a, b = operands(M, N, K)
    expected = check(ops.gemm, a, b, ran=backend)
    a[5, -1] = b[0, 7] = math.nan
    got = ops.gemm(a, b)
    expected[5] = expected[:, 7] = math.nan
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_small_integers_are_exact(backend):
    a, b = (torch.randint(-3, 4, shape, device=DEVICE).to(HALF) for shape in ((M, K), (N, K)))
    got = check(ops.gemm, a, b.T, out_dtype=F32, ran=backend)
    assert torch.equal(got.double(), a.double() @ b.double().T)


@pytest.mark.parametrize("raster", ["m", "n"])
@pytest.mark.parametrize("swizzle", [1, 4])
def test_tile_order_does_not_change_the_bits(raster, swizzle, backend):
    a, b = operands(M, N, K)
    config = hybrid.GemmConfig(raster=raster, swizzle=swizzle)
    assert_same_bits(check(ops.gemm, a, b, config=config, ran=backend), ops.gemm(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("sm_count", [1, 2, 7, 64])
def test_fewer_sms(sm_count, backend):
    DENSE.check(backend, sm_count=sm_count)
