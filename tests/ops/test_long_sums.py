"""Accuracy over a long K, where terms of one sign make a truncating accumulator drift."""

import pytest
import torch

from hybrid import GemmConfig, explain, ops
from hybrid._core.architectures import ARCHITECTURES
from tests.helpers import DEVICE, GPU, HALF, check, cumulative, indices

K, N = (2**18, 256) if GPU else (4200, 16)
FP32 = torch.float32


def shifted(*shape, dtype=HALF):
    return (torch.randn(shape, device=DEVICE) + 1).to(dtype)


def assert_as_good_as_pytorch(got, a, b):
    """Tighter than `check`, whose allowance for the order of a sum grows with K."""
    exact = a.double() @ b.double()

    def error(x):
        return ((x - exact).norm(dim=1) / exact.norm(dim=1)).max().item()

    own = torch.mm(a, b, out_dtype=FP32) if GPU else a.float() @ b.float()
    assert error(got) <= 2 * max(error(own), 2e-6)


def test_symmetric(backend):
    x = shifted(K, N)
    out = check(ops.gemm_symmetric, x.T, out_dtype=FP32, ran=backend)
    assert_as_good_as_pytorch(out, x.T, x)


@pytest.mark.parametrize("split_k", [None, 1, 2])
@pytest.mark.parametrize("k", [4200, K + 72])
def test_dense(k, split_k, backend):
    a, b, config = shifted(k, N + 8).T, shifted(k, N), GemmConfig(split_k=split_k)
    out = check(ops.gemm, a, b, out_dtype=FP32, config=config, ran=backend)
    assert_as_good_as_pytorch(out, a, b)


@pytest.mark.parametrize("gathered", [False, True])
def test_groups_along_k(gathered, backend):
    a, b = shifted(K, N), shifted(K, N)
    a_idx = {"a_idx": torch.randperm(K, device=DEVICE)} if gathered else {}
    offsets = cumulative([100, 0, K - 100])
    out = check(ops.gemm, a.T, b, cu_seqlens_k=offsets, out_dtype=FP32, **a_idx, ran=backend)
    assert_as_good_as_pytorch(out[2], a[a_idx.get("a_idx", slice(None))][100:].T, b[100:])


def test_groups_along_m(backend):
    a, b = shifted(N, K), shifted(2, K, N)
    out = check(ops.gemm, a, b, cu_seqlens_m=cumulative([3, N - 3]), out_dtype=FP32, ran=backend)
    assert_as_good_as_pytorch(out[3:], a[3:], b[1])


def test_masked(backend):
    a, b = shifted(2, N, K), shifted(2, K, N)
    out = check(ops.gemm, a, b, masked_m=indices([N, 3]), out_dtype=FP32, ran=backend)
    assert_as_good_as_pytorch(out[0], a[0], b[0])


def test_activation(backend):
    a, b = shifted(N, K), shifted(K, N)
    _, out = check(ops.gemm_act, a, b, "relu", out_dtype=FP32, ran=backend)
    assert_as_good_as_pytorch(out, a, b)


def test_an_fp16_result(backend):
    check(ops.gemm_symmetric, shifted(K, N, dtype=torch.float16).T / 8, ran=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("tile_n", [128, 192, 256])
def test_a_pinned_tile_holds(tile_n, backend):
    if backend == "triton" and tile_n == 192:
        pytest.skip("Triton's tiles are powers of two")
    a, b = (torch.randn(size, 40000, dtype=HALF, device=DEVICE) for size in (520, 392))
    config = GemmConfig(tile_m=128, tile_n=tile_n, split_k=1)
    out = ops.gemm(a, b.T, out_dtype=FP32, config=config)
    assert explain(ops.gemm, a, b.T, out_dtype=FP32, config=config).config.tile_n == tile_n
    torch.testing.assert_close(out.double(), a.double() @ b.double().T, atol=0.1, rtol=0)


@pytest.mark.parametrize(("arch", "expected"), [("sm_90a", "cute_sm90"), ("sm_100a", "triton")])
def test_only_a_kernel_with_two_levels_is_chosen(arch, expected, monkeypatch):
    pytest.importorskip("cutlass")
    monkeypatch.setattr("hybrid._core.device.describe", lambda device: ARCHITECTURES[arch].example)
    monkeypatch.setattr("hybrid._plan.selftest_record.passed", lambda device: True)
    x = torch.empty(2**18, 256, dtype=torch.bfloat16, device="meta")
    assert explain(ops.gemm_symmetric, x.T, out_dtype=FP32).backend == expected
    assert explain(ops.gemm_symmetric, x.T).backend == ARCHITECTURES[arch].backend
