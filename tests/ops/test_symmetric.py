"""`ops.gemm_symmetric`."""

import pytest
import torch

from hybrid import ops
from tests.helpers import GPU, HALF, assert_same_bits, check, factors, poisoned, randn

from .calls import BATCH, K

SIZE = 2440 if GPU else 136


def check_symmetric(*args, **kwargs):
    out = check(ops.gemm_symmetric, *args, **kwargs)
    assert_same_bits(out, out.mT, "the transpose")
    return out


def symmetric(*shape, **layout):
    x = randn(*shape, shape[-1], **layout)
    return x.copy_(x + x.mT)


@pytest.mark.parametrize(
    "size",
    [8, 72, *([136, 256, 648, 4096] * GPU), pytest.param(SIZE, marks=pytest.mark.sanitize)],
)
def test_sizes(size, backend):
    check_symmetric(randn(size, K, scale=K**-0.5), out=poisoned(size, size), ran=backend)


def test_column_major(backend):
    a = randn(SIZE, K, major="col", dtype=torch.float16)
    check_symmetric(a, out=poisoned(SIZE, SIZE, major="col", dtype=a.dtype), ran=backend)


def test_b_is_another_matrix(backend):
    """a @ diag(d) @ a.T, in values that make b exact."""
    a = randn(SIZE, K).mul_(4).round_()
    b = (a * torch.randint(1, 8, (K,), device=a.device) / 64).T
    assert torch.equal(a.double() @ b.double(), (a.double() @ b.double()).T)
    check_symmetric(a, b, alpha=0.3, ran=backend)


def test_batch_with_c_and_factors(backend):
    size = SIZE // 16 * 8
    a, c = randn(BATCH, size, K, scale=K**-0.25), symmetric(BATCH, size)
    check_symmetric(a, c=c, alpha=factors(BATCH), beta=-factors(BATCH), ran=backend)


@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_out_is_c(dtype, backend):
    a, c = randn(SIZE, K, scale=K**-0.25), symmetric(SIZE, dtype=dtype)
    check_symmetric(a, c=c, out=c, alpha=-0.5, beta=1.5, ran=backend)


def test_polynomial_of_a_symmetric_matrix(backend):
    x = symmetric(SIZE, scale=SIZE**-0.5)
    check_symmetric(x, x, c=x, alpha=2.0315, beta=-4.775, ran=backend)
