"""Tensors past 2^31 elements and 2^24 rows. Only slices are compared, to bound the memory."""

import gc

import pytest
import torch
from filelock import FileLock

import hybrid
from hybrid import ops
from tests import reference
from tests.helpers import DEVICE, HALF, assert_same_bits, indices

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 2**24 + 301, 144
# The first rows, those on either side of 2^31 bytes and 2^31 elements, and the last.
SAMPLES = [slice(row - 200, row + 200) for row in (200, 2**30 // WIDTH, 2**31 // WIDTH, ROWS - 200)]


@pytest.fixture(autouse=True)
def _take_turns(request, tmp_path_factory):
    """Each test takes up to 16 GiB, so only a few workers may run one at the same time."""
    gib = torch.cuda.get_device_properties(0).total_memory // 2**30
    if gib < 22:
        pytest.skip("needs a GPU with 24 GB")
    slots = max(gib // 36, 1)  # which leaves half for the other workers
    slot = request.session.items.index(request.node) % slots
    with FileLock(tmp_path_factory.getbasetemp().parent / f"large-{slot}.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


def normal(*shape, scale=1.0):
    return torch.empty(shape, dtype=HALF, device=DEVICE).normal_(std=scale)


def run(backend, op, *args, **kwargs):
    plan = hybrid.explain(op, *args, **kwargs)
    print(plan)
    assert plan.backend == backend
    return op(*args, **kwargs)


def compare(got, op, *args, what, **kwargs):
    exact, own = (op(*args, **kwargs, dtype=dtype) for dtype in (torch.float64, HALF))
    if torch.is_tensor(got):
        got, exact, own = [got], [exact], [own]
    for i, triple in enumerate(zip(got, exact, own, strict=True)):
        reference.assert_accurate(*triple, f"output {i}, {what}")


def test_dense(backend):
    a, b = normal(ROWS, WIDTH), normal(WIDTH, WIDTH, scale=0.1).T
    out = run(backend, ops.gemm, a, b)
    for rows in SAMPLES:
        compare(out[rows], reference.gemm, a[rows], b, what=rows)


def test_gather_and_gate(backend):
    a, b = normal(ROWS, WIDTH), normal(3, WIDTH, WIDTH, scale=0.1).mT
    a_idx = torch.arange(ROWS, dtype=torch.int32, device=DEVICE).flip(0)
    groups = {"cu_seqlens_m": indices([0, 1001, ROWS - 1001, ROWS]), "a_idx": a_idx}
    outputs = run(backend, ops.gemm_act, a, b, "swiglu", **groups)
    for g, rows in zip((0, 1, 1, 2), SAMPLES, strict=True):
        got = [x[rows] for x in outputs]
        compare(got, reference.gemm_act, a[a_idx[rows]], b[g], "swiglu", what=rows)


def test_gated_backward(backend):
    a, b, preact = normal(ROWS, 16), normal(16, WIDTH // 2, scale=0.25), normal(ROWS, WIDTH)
    scale = torch.rand(ROWS, device=DEVICE)
    outputs = run(backend, ops.gemm_dact, a, b, preact, "swiglu", row_scale=scale)
    for rows in SAMPLES:
        args = (a[rows], b, preact[rows], "swiglu")
        got = [x[rows] for x in outputs]
        compare(got, reference.gemm_dact, *args, row_scale=scale[rows], what=rows)


def test_masked_with_many_large_weights(backend):
    a, b = normal(130, 16, 4096), normal(130, 4096, 4096, scale=1 / 64).mT
    out = run(backend, ops.gemm, a, b, masked_m=indices([9] * 130))
    for g in (0, 64, 128, 129):
        compare(out[g, :9], reference.gemm, a[g, :9], b[g], what=f"group {g}")
    assert not out[:, 9:].any()


def test_weight_gradient_with_a_large_output(backend):
    a, b = normal(1300, 4096).T, normal(1300, 4096)
    out = run(backend, ops.gemm, a, b, cu_seqlens_k=indices(range(0, 1301, 10)))
    for g in (0, 64, 128, 129):
        k = slice(10 * g, 10 * g + 10)
        compare(out[g, -300:], reference.gemm, a[-300:, k], b[k], what=f"group {g}")


def test_weight_gradient_with_large_inputs(backend):
    a, b = normal(ROWS, WIDTH).T, normal(ROWS, WIDTH)
    cuts = [*range(0, ROWS, 2**16), ROWS]
    out = run(backend, ops.gemm, a, b, cu_seqlens_k=indices(cuts))
    for g in (0, 2**31 // WIDTH // 2**16, len(cuts) - 2):
        k = slice(cuts[g], cuts[g + 1])
        compare(out[g], reference.gemm, a[:, k], b[k], what=f"group {g}")


def test_symmetric(backend):
    a = normal(46_600, 64)
    out = run(backend, ops.gemm_symmetric, a)
    for rows in (slice(0, 200), slice(-200, None)):
        compare(out[rows], reference.gemm, a[rows], a.T, what=rows)
        assert_same_bits(out[rows], out[:, rows].T)


def test_activation():
    x = normal(ROWS, WIDTH)
    y = ops.activation(x, "swiglu", backend="triton")
    dx = ops.dactivation(y, x, "swiglu", backend="triton")
    for rows in SAMPLES:
        both = [(x[rows].to(dtype), y[rows].to(dtype)) for dtype in (torch.float64, HALF)]
        reference.assert_accurate(y[rows], *(reference.activation(v, "swiglu") for v, _ in both))
        reference.assert_accurate(
            dx[rows], *(reference.dactivation(g, v, "swiglu") for v, g in both)
        )


def test_route():
    ids = torch.randint(128, (2**21 + 1, 8), device=DEVICE)
    cu_seqlens, a_idx, rows = ops.route(ids, 128, backend="triton")
    order = ids.flatten().argsort(stable=True)
    assert torch.equal(cu_seqlens.diff().long(), ids.flatten().bincount())
    assert torch.equal(a_idx.long(), order // 8)
    assert torch.equal(rows.flatten().long(), order.argsort())
