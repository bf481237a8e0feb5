"""`ops.activation`, `ops.dactivation`, `ops.cu_seqlens` and `ops.route`."""

import itertools
from unittest import mock

import pytest
import torch

from hybrid import ops
from hybrid._backends import adapter
from tests import reference
from tests.helpers import DEVICE, GPU, HALF, assert_same_bits, randn

ROWS, WIDTH = (333, 1088) if GPU else (9, 192)


@pytest.fixture(params=["triton"] if GPU else ["torch", "triton"])
def run(request):
    """Calls a light op by name on one backend, and asserts that this backend got the call."""

    def call(name, *args, **kwargs):
        backend = adapter(request.param)
        with mock.patch.object(backend, name, wraps=getattr(backend, name)) as spy:
            result = getattr(ops, name)(*args, **kwargs, backend=request.param)
        spy.assert_called_once()
        return result

    return call


def check_both_directions(run, x, name, interleave=None):
    y = run("activation", x, name, gate_interleave=interleave)
    assert y.dtype == x.dtype
    exact, own = (reference.activation(v, name, interleave) for v in (x.double(), x))
    reference.assert_accurate(y, exact, own, "activation")
    grad = torch.randn_like(y)
    dx = run("dactivation", grad, x, name, gate_interleave=interleave)
    assert dx.dtype == x.dtype
    exact = reference.dactivation(grad.double(), x.double(), name, interleave)
    own = reference.dactivation(grad, x, name, interleave)
    reference.assert_accurate(dx, exact, own, "dactivation")


@pytest.mark.parametrize(
    ("name", "interleave"),
    [
        *((name, None) for name in reference.ELEMENTWISE),
        *zip(reference.GATED, [None, 1, 32, None, 1], strict=True),
        ("swiglu", 1),
        ("swiglu", 32),
    ],
)
def test_activations(run, name, interleave):
    check_both_directions(run, randn(ROWS, WIDTH, scale=4), name, interleave)


def test_the_gradient_passes_at_the_bounds_of_swiglu_oai_and_stops_past_them(run):
    x = torch.tensor([[7, 7], [7, -7], [7.5, 7.5], [7.5, -7.5]], dtype=HALF, device=DEVICE)
    dx = run("dactivation", torch.ones_like(x[:, :1]), x, "swiglu_oai")
    assert dx[:2].all() and not dx[2:].any()
    check_both_directions(run, x, "swiglu_oai")


VIEWS = {
    "fp32": lambda: randn(ROWS, WIDTH, dtype=torch.float32),
    "fp16": lambda: randn(ROWS, WIDTH, dtype=torch.float16),
    "saturated": lambda: randn(ROWS, WIDTH, scale=30),
    "odd": lambda: randn(ROWS, 42, align=1, offset=1),
    "column_major": lambda: randn(ROWS, WIDTH, major="col"),
    "permuted": lambda: randn(3, 5, 2, 64).permute(2, 0, 1, 3),
    "vector": lambda: randn(2),
    "no_rows": lambda: randn(0, 64),
    "no_columns": lambda: randn(5, 0),
}


@pytest.mark.parametrize(
    "view", [pytest.param(v, marks=[pytest.mark.sanitize] * (v == "odd")) for v in VIEWS]
)
def test_activation_inputs(run, view):
    check_both_directions(run, VIEWS[view](), "swiglu")


def test_expanded_gradient(run):
    x, grad = randn(ROWS, WIDTH), torch.ones((), dtype=HALF, device=DEVICE).expand(ROWS, WIDTH)
    expected = run("dactivation", grad.contiguous(), x, "silu")
    assert_same_bits(run("dactivation", grad, x, "silu"), expected)


@pytest.mark.parametrize("spread", [3, 5, 10])
def test_the_fp32_gradient_of_the_tanh_gelu_on_wide_inputs(run, spread):
    x, grad = (torch.randn(64, 2048, device=DEVICE) * scale for scale in (spread, 1))
    exact = reference.dactivation(grad.double(), x.double(), "gelu_tanh")
    ours, own = (
        run("dactivation", grad, x, "gelu_tanh"),
        reference.dactivation(grad, x, "gelu_tanh"),
    )
    assert (ours - exact).norm(dim=1).max() <= 2 * (own - exact).norm(dim=1).max()


@pytest.mark.parametrize("name", ["relu", "relu_sq", "gelu", "swiglu"])
def test_activations_pass_nan_on(run, name):
    x = randn(ROWS, WIDTH)
    x[3, 5] = torch.nan
    assert run("activation", x, name).isnan().nonzero().tolist() == [[3, 5]]


@pytest.mark.parametrize("groups", [0, 1, 7, 4096, 20_001])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_cu_seqlens(run, groups, dtype):
    lengths = torch.randint(0, 1000, (groups, 2), device=DEVICE, dtype=dtype)[:, 1]
    result = run("cu_seqlens", lengths)
    assert result.dtype == torch.int32
    assert result.tolist() == [0, *itertools.accumulate(lengths.tolist())]


def check_route(run, ids, experts):
    cu_seqlens, a_idx, rows = run("route", ids, experts)
    expected = reference.route(ids, experts)
    assert (a_idx.shape, rows.shape) == ((ids.numel(),), ids.shape)
    kept = a_idx[: len(expected[1])]
    for name, got, want in zip(
        ("cu_seqlens", "a_idx", "rows"), (cu_seqlens, kept, rows), expected, strict=True
    ):
        wrong = got.flatten().cpu() != torch.tensor(want, dtype=torch.int64)
        assert not wrong.any(), f"{name} is wrong at {reference.spans(wrong)}"


ROUTES = [(0, 2, 4), (1, 1, 1), (32, 8, 128), (333, 3, 7), (50, 2, 4096)]


@pytest.mark.parametrize(
    ("tokens", "top", "experts"), ROUTES + [(16384, 8, 128), (20_001, 6, 4096)] * GPU
)
def test_route(run, tokens, top, experts):
    check_route(run, torch.randint(experts, (tokens, top), device=DEVICE), experts)


@pytest.mark.sanitize
def test_route_skips_ids_outside_the_experts(run):
    ids = torch.randint(-2, 10, (333, 3), device=DEVICE)
    ids[:2, 0] = torch.tensor([2**32 + 1, -(2**32) + 1])
    check_route(run, ids, 7)
    check_route(run, torch.full_like(ids, -1), 7)


def test_route_is_stable_when_one_expert_takes_everything(run):
    check_route(run, torch.full((1500, 3), 5, device=DEVICE), 7)


def test_route_of_strided_int32_ids(run):
    check_route(run, torch.randint(7, (6, 333), device=DEVICE, dtype=torch.int32).T[:, ::2], 7)


def test_lazily_negated_views(run):
    x, grad = (
        torch.randn(ROWS, WIDTH, dtype=torch.cfloat, device=DEVICE).conj().imag for _ in "xg"
    )
    assert x.is_neg()
    plain_x, plain_grad = x.resolve_neg(), grad.resolve_neg()
    assert_same_bits(run("activation", x, "relu"), plain_x.relu())
    expected = run("dactivation", plain_grad, plain_x, "silu")
    assert_same_bits(run("dactivation", grad, x, "silu"), expected)
