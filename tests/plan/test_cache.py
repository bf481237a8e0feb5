"""The plan cache: whatever a kernel specialises on must tell two calls apart."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hybrid import ops
from hybrid._plan import cache
from tests.spies import empty_plan_cache


@pytest.mark.parametrize("options", [{}, {"alpha": 2.0}], ids=["shortcut", "general"])
def test_a_plan_is_reused_only_for_the_same_metadata(options, stubs):
    buffer = torch.zeros(300, dtype=torch.bfloat16)
    x = buffer[:64].view(8, 8)
    variants = [x, x.T, x[:4], buffer[1:65].view(8, 8), buffer[:128].view(8, 16)[:, :8]]
    for a in [*variants, x.clone()]:
        ops.gemm(a, x, **options)
    ops.gemm(x.half(), x.half(), **options)
    problems = [problem for _, problem in stubs]
    assert problems[5] is problems[0]
    assert len(set(problems)) == cache.entry.cache_info().currsize == 6
    with pytest.raises(TypeError, match="b has dtype"):
        ops.gemm(x, x.half(), **options)


def test_scalars_share_a_plan_unless_beta_is_zero(stubs):
    x = torch.zeros(8, 8)
    for alpha, beta in [(1.0, 1.0), (2, 0.5), (1.0, 0)]:
        ops.gemm(x, x, c=x, alpha=alpha, beta=beta)
    first, second, third = (problem for _, problem in stubs)
    assert first is second
    assert first.layouts.c is not None and third.layouts.c is None


@pytest.mark.parametrize("option", ["gate_interleave", "sm_count"])
@pytest.mark.parametrize("lookalike", [True, 1.0])
def test_a_cached_plan_does_not_admit_an_equal_value_of_another_type(option, lookalike, stubs):
    x = torch.zeros(8, 8)
    ops.gemm_act(x, x, "swiglu", **{option: 1})
    with pytest.raises(TypeError, match=f"{option} is {lookalike}; expected an int"):
        ops.gemm_act(x, x, "swiglu", **{option: lookalike})
    assert len(stubs) == 1


def test_plans_follow_the_tf32_setting(stubs):
    x = torch.zeros(8, 8)
    for precision in ("highest", "high", "highest"):
        torch.set_float32_matmul_precision(precision)
        ops.gemm(x, x)
    assert [problem.allow_tf32 for _, problem in stubs] == [False, True, False]


def test_the_cache_stays_bounded_under_threads(monkeypatch):
    monkeypatch.setattr(cache, "entry", empty_plan_cache(8))
    a, b = torch.randint(-4, 4, (200, 8)).half(), torch.randint(-4, 4, (8, 8)).half()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: ops.gemm(a[:rows], b), range(200)))
    assert cache.entry.cache_info().currsize == 8
    exact = (a.double() @ b.double()).half()
    assert all(torch.equal(result, exact[:rows]) for rows, result in enumerate(results))


def test_an_empty_result_launches_nothing_unless_it_must_signal(stubs):
    x, counts = torch.zeros(2, 8, 8), torch.zeros(2, dtype=torch.int32)
    assert ops.gemm(x[:, :0], x).shape == (2, 0, 8)
    assert ops.gemm(x[:0], x[:0]).shape == (0, 8, 8)
    no_groups = ops.gemm(x[0], x[:0], cu_seqlens_m=counts[:1])
    assert torch.equal(no_groups, torch.zeros(8, 8))
    drow_scale = ops.gemm_dact(x, x[..., :0], x[..., :0], "relu", row_scale=x[..., 0])[2]
    assert torch.equal(drow_scale, torch.zeros(2, 8))
    assert not stubs
    ops.gemm(x[:, :0], x, masked_m=counts, signals=counts.clone())
    ops.gemm(x[..., :0], x[:, :0])
    assert [(problem.m, problem.k) for _, problem in stubs] == [(0, 8), (8, 0)]


def test_meta_tensors_give_shapes():
    x = torch.empty(4, 8, dtype=torch.bfloat16, device="meta", requires_grad=True)
    assert torch.autograd.grad(ops.gemm(x, x.T).sum(), x)[0].shape == (4, 8)
    assert ops.gemm_act(x, x.T, "swiglu")[1].shape == (4, 2)
