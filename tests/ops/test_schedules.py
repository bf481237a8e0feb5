"""Determinism, CUDA graphs, streams and long runs of launches."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hybrid
from hybrid import ops
from tests.helpers import GPU, assert_same_bits, bits, check, indices, randn

from .calls import ACT, DACT, DENSE, FAMILIES, GATHER_ACT, GROUPED, MASKED, VARLEN, WGRAD, cases

STATIC, DYNAMIC = hybrid.GemmConfig(dynamic=False), hybrid.GemmConfig(dynamic=True)


def snapshot(result):
    results = result if isinstance(result, tuple) else (result,)
    return tuple(None if x is None else x.clone() for x in results)


def erase(call):
    """Puts back the NaN that the outputs were built with, so that a skipped tile shows."""
    for out in call.outputs:
        out.fill_(torch.nan)


def random_extents(case, rng):
    """New lengths that fit the operands of ``case.but(spare=0)``."""
    groups = len(case.lengths)
    if case.grouping == "masked_m":
        return [rng.choice([0, rng.randint(0, length)]) for length in case.lengths]
    cuts = [rng.randint(0, sum(case.lengths)) for _ in range(groups)]
    return [0, *sorted(rng.choices(cuts, k=groups))]


def assert_repeatable(call, backend, **settings):
    first = snapshot(call.check(backend, **settings))
    for _ in range(10 if GPU else 1):
        erase(call)
        assert_same_bits(snapshot(call(**settings)), first)


@cases(*FAMILIES)
def test_the_same_call_gives_the_same_bits(case, backend):
    assert_repeatable(case.build(), backend)


@cases(DENSE, ACT, DACT, DENSE.but(grouping="batch", words="c biases per_group out"))
@pytest.mark.sanitize
def test_split_k_gives_the_same_bits_every_time(case, backend):
    call = case.but(m=19, k=4 * case.k + 3).build()
    assert_repeatable(call, backend, config=hybrid.GemmConfig(split_k=3))


@cases(*FAMILIES)
@pytest.mark.sanitize
def test_static_and_dynamic_schedules_give_the_same_bits(case, backend):
    call = case.build()
    static = snapshot(call.check(backend, config=STATIC))
    erase(call)
    assert_same_bits(snapshot(call.check(backend, config=DYNAMIC)), static)


def test_symmetric_schedules_give_the_same_bits(backend):
    a = randn(DENSE.m // 8 * 8, DENSE.k)
    results = (check(ops.gemm_symmetric, a, config=c, ran=backend) for c in (STATIC, DYNAMIC))
    assert_same_bits(*results)


@pytest.mark.gpu
@cases(*FAMILIES)
@pytest.mark.parametrize("config", [STATIC, DYNAMIC], ids=["static", "dynamic"])
def test_graph_replay_with_new_values(case, config, backend):
    call, rng = case.but(spare=0).build(), random.Random(0)
    call(config=config)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = call(config=config)
    case.but(m=case.m * 2, lengths=case.lengths * 2).build()(config=config)  # a later, larger call
    for _ in range(3):
        call.args[1].neg_()
        if case in GROUPED:
            call.extents.copy_(indices(random_extents(case, rng)))
        if case.has("a_idx"):
            call.kwargs["a_idx"].copy_(call.kwargs["a_idx"].roll(5))
        erase(call)
        graph.replay()
        replayed = snapshot(captured)
        erase(call)
        assert_same_bits(replayed, snapshot(call.check(backend, config=config)))


@pytest.mark.gpu
def test_graph_of_routing_and_light_ops(backend):
    tokens, experts, top = 1000, 12, 2
    x, w = randn(tokens, 456), randn(experts, 1352, 456, scale=0.05).mT
    ids = torch.zeros(tokens, top, dtype=torch.int64, device=x.device)

    def layer():
        cu_seqlens, a_idx, rows = ops.route(ids, experts)
        preact = ops.gemm(x, w, cu_seqlens_m=ops.cu_seqlens(cu_seqlens.diff()), a_idx=a_idx)
        postact = ops.activation(preact, "silu")
        return rows, ops.dactivation(postact, preact, "silu"), ops.gemm_symmetric(postact)

    layer()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer()
    for _ in range(3):
        ids.random_(-1, experts)
        graph.replay()
        assert captured[1].any()
        assert_same_bits(captured, layer())


@pytest.mark.gpu
@cases(DENSE, GATHER_ACT, WGRAD, MASKED)
def test_two_streams_at_once(case, backend):
    """Two threads share one plan, and each takes half the SMs so that their kernels overlap."""
    half = torch.cuda.get_device_properties(0).multi_processor_count // 2
    settings = {"config": DYNAMIC, "sm_count": half, "backend": backend}
    calls = [case.build(), case.but(lengths=case.lengths[::-1]).build()]
    expected = [snapshot(call.check(backend, **settings)) for call in calls]

    def work(call, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # lets both queues fill
            wrong = 0
            for _ in range(30):
                erase(call)
                for got, want in zip(snapshot(call(**settings)), expected, strict=True):
                    wrong = wrong + (bits(got) != bits(want)).sum()
            return wrong.item()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, calls, expected)) == [0, 0]


@pytest.mark.gpu
@cases(VARLEN, GATHER_ACT, WGRAD, MASKED)
def test_a_thousand_launches_with_random_lengths(case, backend):
    call, rng = case.but(spare=0).build(), random.Random(0)
    call.check(backend, config=DYNAMIC)
    draws = indices([random_extents(case, rng) for _ in range(1000)])
    kept = {}
    for i, extents in enumerate(draws):
        call.extents.copy_(extents)
        if i % 250 == 249:
            erase(call)
            kept[i] = snapshot(call(config=DYNAMIC))
        else:
            call(config=DYNAMIC)
    for i, result in kept.items():
        call.extents.copy_(draws[i])
        erase(call)
        assert_same_bits(result, snapshot(call.check(backend, config=DYNAMIC)), f"launch {i}")
