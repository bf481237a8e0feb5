"""Hopper's split along K, which sums its slices inside the kernel, in every mode."""

from dataclasses import replace

import pytest
import torch

from hybrid import GemmConfig, explain, ops
from tests.conftest import on_hopper
from tests.helpers import assert_same_bits, check, indices, operands, randn
from tests.ops.calls import ACT, DACT, DENSE, FAMILIES, GATHER_ACT, WGRAD, cases
from tests.ops.quantized_gemm import cases as quantized

pytestmark = on_hopper
RAN = "cute_sm90"
SPLIT = GemmConfig(split_k=3)


def tile(m, n, pingpong, cluster_m=1, cluster_n=1):
    shape = {"tile_m": m, "tile_n": n, "tile_k": 64, "pingpong": pingpong}
    return replace(SPLIT, **shape, cluster_m=cluster_m, cluster_n=cluster_n)


@cases(*FAMILIES)
@pytest.mark.sanitize
def test_every_mode(case):
    """So few tiles that each is split."""
    case.but(m=75, n=136, k=712, lengths=(0, 333, 70)).check(RAN, config=SPLIT)


@pytest.mark.parametrize(
    "config",
    [tile(128, 256, False, 2), tile(128, 192, True, 1, 2), tile(64, 128, True)],
    ids=["deferred", "pingpong", "small"],
)
def test_only_the_last_wave_is_split(config):
    """The SM counts leave no last wave, a nearly full one, and some with room for slices."""
    a, b = operands(701, 840, 1224)
    for sm_count in (2, 6, 10, 14, 22, 36, 82, 132):
        first = check(ops.gemm, a, b, config=config, sm_count=sm_count, ran=RAN)
        for source in ({"dynamic": True}, {"persistent": False}):
            again = ops.gemm(a, b, config=replace(config, **source), sm_count=sm_count)
            assert_same_bits(again, first, f"{source} on {sm_count} SMs")


@cases(DENSE, ACT, DACT, GATHER_ACT, WGRAD)
def test_after_whole_waves(case):
    call = case.build()
    for sm_count in (74, 100, 126):
        call.check(RAN, config=tile(64, 128, True), sm_count=sm_count)


@pytest.mark.parametrize("k", [8, 64, 200, 64 * 40])
def test_more_slices_than_k_or_a_warp_has_room_for(k):
    check(ops.gemm, *operands(5, 64, k), config=replace(tile(64, 64, True), split_k=64), ran=RAN)


def test_symmetric():
    out = check(ops.gemm_symmetric, randn(200, 3000, scale=0.02), config=SPLIT, ran=RAN)
    assert_same_bits(out, out.T)


def test_fp8_to_fp8():
    a, w = quantized.quantized("fp8_1x128", 37, 2688), quantized.weights("fp8_128x128", 512, 2688)
    call = {"quantize_to": "fp8_1x128", "store_preact": False}
    assert explain(ops.gemm_act, a, w.T, "swiglu", **call, config=SPLIT).config.split_k == 3
    _, got = ops.gemm_act(a, w.T, "swiglu", **call, config=SPLIT)
    gate, up = (quantized.values(a) @ quantized.values(w).T).chunk(2, -1)
    exact = torch.nn.functional.silu(gate) * up
    assert (quantized.values(got) - exact).norm() < 0.04 * exact.norm()  # e4m3's rounding


def test_a_workspace_is_left_fit_for_the_next_launch():
    a, b = operands(64, 512, 4096)
    config = replace(tile(64, 64, True), split_k=16)
    expected = check(ops.gemm, a, b, config=config, ran=RAN)
    negated = (-a).contiguous()
    results = [ops.gemm(x, b, config=config) for _ in range(200) for x in (a, negated)]
    assert all(torch.equal(x, expected) for x in results[::2])
    assert all(torch.allclose(x, -expected, atol=0.02, rtol=0.02) for x in results[1::2])


def test_signals_are_refused():
    a, b = operands(64, 64, 512, groups=2)
    call = {"masked_m": indices([3, 64]), "signals": indices([0, 0])}
    with pytest.raises(ValueError, match="split_k cannot be combined with signals"):
        ops.gemm(a, b, **call, config=SPLIT, backend=RAN)
