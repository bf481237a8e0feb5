"""GEMMs whose matrices TMA cannot address reach the CuTe kernel through padded temporaries."""

from unittest import mock

import pytest
import torch

import hybrid
from hybrid import _backends, ops
from hybrid._backends import triton as triton_backend
from hybrid._backends.cute import support
from hybrid._backends.torch import gemm as torch_backend
from hybrid._plan.passes import padding
from tests import helpers, reference
from tests.backends.triton.offline import DEVICES
from tests.conftest import HOPPER
from tests.helpers import (
    DEVICE,
    GPU,
    HALF,
    Guard,
    assert_same_bits,
    check,
    cumulative,
    factors,
    indices,
    operands,
    poisoned,
    randn,
)
from tests.ops.layers import cases
from tests.ops.quantized_gemm import cases as quantized
from tests.spies import empty_plan_cache, forget_plans, pretend_to_be_on

pytestmark = pytest.mark.timeout(120, method="thread")
VOCABULARY = 50257
ODD = {"align": 1, "offset": 1}


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def test_explain_shows_one_copy_each_way_for_a_linear_layer(monkeypatch):
    pretend_to_be_on(monkeypatch, DEVICES["sm_90"])

    @torch.enable_grad()
    def step():
        y = ops.linear(empty(4096, 768).requires_grad_(), empty(VOCABULARY, 768).requires_grad_())
        y.backward(torch.empty_like(y))

    steps = hybrid.explain(step).steps
    assert [(step.what, step.backend == "cute_sm90") for step in steps] == [
        ("gemm 4096×50257×768", True),
        ("copy out from a padded pitch", False),
        ("copy", False),
        ("gemm 4096×768×50257", True),
        ("gemm 50257×768×4096", True),
    ]
    assert "50257" in steps[1].declined["cute_sm90"]


@pytest.mark.parametrize(
    ("gpu", "m", "n", "k"),
    [
        ("sm_90", 64, 64, 1001),
        ("sm_90", 4096, 8, VOCABULARY),
        ("sm_90", 4096, VOCABULARY, 64),
        ("sm_80", 4096, 768, VOCABULARY),
    ],
)
def test_nothing_is_copied_where_it_would_not_pay(monkeypatch, gpu, m, n, k):
    pretend_to_be_on(monkeypatch, DEVICES[gpu])
    (step,) = hybrid.explain(lambda: ops.gemm(empty(m, k), empty(k, n))).steps
    assert step.backend == "triton"


class _AddressesLikeTma:
    """Stands in for the Hopper kernel on a CPU."""

    def __getattr__(self, function):
        return getattr(torch_backend, function)

    def decline(self, problem, device, wanted):
        return support.unsupported_reason(problem)


@pytest.fixture
def copies(monkeypatch):
    """Makes any copy pay, forces `cute_sm90`, and counts the copies."""
    if not GPU:
        real, stand_in = _backends.adapter, _AddressesLikeTma()
        monkeypatch.setattr(_backends, "adapter", lambda n: stand_in if "cute" in n else real(n))
    elif not HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(padding, "_pays", lambda *_: True)
    monkeypatch.setattr(helpers, "_watched_plans", empty_plan_cache())
    forget_plans(monkeypatch)
    spy = mock.patch.object(triton_backend, "copy", wraps=triton_backend.copy)
    with hybrid.use_backend("cute_sm90"), spy as copy:
        yield copy


@pytest.mark.sanitize
@pytest.mark.parametrize("major", ["row", "col"])
def test_every_matrix_of_a_batch(copies, major):
    a, b = operands(68, 302, 76, groups=2, majors=(major, "col"), **ODD)
    c, out = randn(68, 302, **ODD), poisoned(2, 68, 302, major=major, **ODD)
    check(ops.gemm, a, b, c=c, bias=randn(302), out=out, ran="cute_sm90")
    assert copies.call_count == 4


def test_an_allocated_result_is_contiguous_and_c_may_be_out(copies):
    a, b = operands(67, 301, 72)
    out = check(ops.gemm, a, b, ran="cute_sm90")
    assert out.is_contiguous() and copies.call_count == 1
    check(ops.gemm, a, b, c=out, out=out, ran="cute_sm90")


def test_halves_that_start_off_a_boundary_are_transposed(copies):
    a, b = operands(67, 42, 40)
    check(ops.gemm_act, a, b, "swiglu", row_scale=factors(67), ran="cute_sm90")
    assert copies.call_count == 2


def test_a_symmetric_result(copies):
    out = check(ops.gemm_symmetric, randn(131, 40), ran="cute_sm90")
    assert_same_bits(out, out.T)


def test_a_quantized_product(copies):
    a, w = quantized.quantized("fp8_1x128", 40, 256), quantized.weights("fp8_128x128", 301, 256)
    quantized.check(ops.gemm, a, w.T, ran="cute_sm90")
    assert copies.call_count == 1


def test_groups_get_the_major_order_that_they_need(copies):
    cu = cumulative([30, 0, 33])
    check(ops.gemm, *operands(40, 24, 67), cu_seqlens_k=cu, ran="cute_sm90")
    assert copies.call_count == 2
    a, b, a_idx = randn(50, 44, **ODD), randn(3, 44, 37), torch.randint(50, (67,), device=DEVICE)
    check(ops.gemm, a, b, cu_seqlens_m=cu, a_idx=a_idx, ran="cute_sm90")
    assert copies.call_count == 2 + 2


def test_rows_that_a_caller_keeps_are_never_copied_over(copies):
    a, b = operands(40, 37, 64, groups=2)
    with pytest.raises(ValueError, match="past the end of each line of out"):
        ops.gemm(a, b, masked_m=indices([3, 40]), out=poisoned(2, 40, 37))


def test_a_layer_copies_its_gradient_once_at_each_count_of_a_bucket(copies):
    weight = randn(301, 64, scale=1 / 8)
    for calls, tokens in enumerate((67, 72, 65), 1):
        inputs = {"x": randn(tokens, 64), "weight": weight, "bias": randn(301)}
        cases.check(ops.linear, cases.linear, inputs)
        assert copies.call_count == 2 * calls


def test_a_layer_in_which_no_width_is_aligned(copies):
    for tokens in (67, 65):
        cases.check(ops.mlp, cases.mlp, cases.mlp_inputs(tokens, hidden=45, inner=21, bias=True))
    assert copies.call_count > 0


def test_gemm_copies_its_gradient_once(copies):
    a, b = (x.requires_grad_() for x in operands(67, 301, 64))
    grad = randn(67, 301).contiguous()
    got = torch.autograd.grad(ops.gemm(a, b), (a, b), grad)
    assert copies.call_count == 2
    for result, (x, y) in zip(got, ((grad, b.T), (a.T, grad)), strict=True):
        reference.assert_accurate(result, x.double() @ y.double(), x @ y, "gradient")


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (2, 35, 1030), (130, 1)])
@pytest.mark.parametrize("layouts", [({}, ODD), (ODD, {}), (ODD, {"major": "col"} | ODD)])
def test_the_copy_writes_its_matrix_and_nothing_else(layouts, shape, dtype):
    out, x = poisoned(*shape, dtype=dtype, **layouts[0]), randn(*shape, dtype=dtype, **layouts[1])
    guard = Guard(out)
    triton_backend.copy(out, x)
    assert_same_bits(out, x)
    guard.assert_intact()
