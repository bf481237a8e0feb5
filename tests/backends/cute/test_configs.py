"""Every tile that the heuristic can choose, and every schedule, on a Hopper GPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from hybrid import GemmConfig, ops
from hybrid._backends.cute.sm90.heuristic import DEFAULTS
from tests.helpers import (
    GPU,
    assert_same_bits,
    check,
    cumulative,
    factors,
    indices,
    operands,
    poisoned,
    randn,
)

pytestmark = pytest.mark.skipif(
    not GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)

# With 6 SMs, every CTA runs several tiles; K has more blocks than any config has stages.
FEW_SMS = {"ran": "cute_sm90", "backend": "cute_sm90", "sm_count": 6}
M, N, K = 701, 840, 1224
LENGTHS = [0, 1, 333, 64, 0, 129, 190]


def name(config):
    shape = f"{config.tile_m}x{config.tile_n}x{config.tile_k}"
    return f"{shape}-{config.cluster_m}x{config.cluster_n}-{'pp' if config.pingpong else 'coop'}"


def each(configs):
    return pytest.mark.parametrize("config", configs, ids=name)


def tile(m, n, cluster, pingpong):
    cm, cn = cluster
    return GemmConfig(tile_m=m, tile_n=n, tile_k=64, cluster_m=cm, cluster_n=cn, pingpong=pingpong)


ON_REQUEST = [
    tile(256, 192, (2, 1), False),
    tile(128, 208, (2, 2), True),
    tile(128, 80, (1, 2), False),
]


@each(DEFAULTS + ON_REQUEST)
@pytest.mark.parametrize("majors", [("row", "col"), ("col", "row")], ids="-".join)
def test_product(config, majors):
    m, n = (M, N) if majors[0] == "row" else (N, M)
    a, b = operands(m, n, K - 5, groups=2, majors=majors)
    out = poisoned(2, m, n, major=majors[0])
    check(ops.gemm, a, b, out=out, config=replace(config, split_k=1), **FEW_SMS)


@each(DEFAULTS)
def test_gated_forward(config):
    a, b = operands(M, 2 * N, K, majors=("row", "row" if config.cluster_n > 1 else "col"))
    config = replace(config, split_k=1)
    check(ops.gemm_act, a, b, "swiglu", bias=randn(2 * N), config=config, **FEW_SMS)


@each([config for config in DEFAULTS if config.cluster_n == 1])
def test_gathered_gated_backward(config):
    rows = sum(LENGTHS) + 5
    a, b = randn(97, K), randn(len(LENGTHS), K, N, scale=K**-0.5)
    groups = {"cu_seqlens_m": cumulative(LENGTHS), "a_idx": indices(range(rows)) * 7 % 97}
    preact, scale = randn(rows, 2 * N), factors(rows)
    check(
        ops.gemm_dact, a, b, preact, "swiglu", row_scale=scale, config=config, **groups, **FEW_SMS
    )


@each(DEFAULTS)
def test_weight_gradient(config):
    depth = sum(LENGTHS) + 5
    a, b = operands(M, N, depth, majors=("col", "row"))
    groups = {"cu_seqlens_k": cumulative(LENGTHS)}
    if config.cluster_n == 1:
        groups["a_idx"] = indices(range(depth)) * 7 % depth
    check(ops.gemm, a, b, config=config, **groups, **FEW_SMS)


WIDEST = tile(128, 256, (2, 1), False)


@pytest.mark.parametrize("k", [64, 200, K])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_held_results_are_stored_however_short_the_next_tile(k, dtype):
    a, b = operands(M, N, k, groups=2)
    terms = {"bias": randn(N), "alpha": factors(2), "out": poisoned(2, M, N, dtype=dtype)}
    check(ops.gemm, a, b, config=replace(WIDEST, split_k=1), **terms, **FEW_SMS)


@pytest.mark.parametrize(("name", "interleave"), [("geglu", 1), ("swiglu", 32), ("relu", None)])
@pytest.mark.parametrize("store_preact", [True, False])
def test_held_activations_of_groups(name, interleave, store_preact):
    rows = sum(LENGTHS) + 5
    a, b = randn(rows, 200), randn(len(LENGTHS), 200, 832, scale=200**-0.5)
    call = {"gate_interleave": interleave, "store_preact": store_preact, "row_scale": factors(rows)}
    groups = {"cu_seqlens_m": cumulative(LENGTHS)}
    check(ops.gemm_act, a, b, name, config=WIDEST, **call, **groups, **FEW_SMS)


@each([config for config in DEFAULTS if config.cluster_m == 2])
def test_a_pair_shares_out_a_groups_last_rows(config):
    lengths = [64, 65, 128, 129, 256 + 65, 256 + 128, 0, 100]
    a, b = operands(400, N, 200, groups=len(lengths))
    signals, out = indices([0] * len(lengths)), poisoned(len(lengths), 400, N)
    call = {"masked_m": indices(lengths), "config": config, **FEW_SMS}
    check(ops.gemm, a, b, out=out, signals=signals, **call)
    assert signals.tolist() == [FEW_SMS["sm_count"]] * len(lengths)
    preact, scale = randn(len(lengths), 400, N), factors(len(lengths), 400)
    check(ops.gemm_dact, a, b, preact, "silu", row_scale=scale, **call)


@each([c for c in DEFAULTS if c.tile_m * c.cluster_m == c.tile_n * c.cluster_n])
def test_symmetric(config):
    result = check(ops.gemm_symmetric, randn(2, 840, K, scale=K**-0.25), config=config, **FEW_SMS)
    assert_same_bits(result, result.mT)


@each([tile(128, 128, (2, 1), True), tile(128, 256, (1, 1), False)])
def test_the_schedule_does_not_change_a_bit(config):
    a, b = operands(M, N, 200, groups=3)
    config = replace(config, split_k=1)
    expected = check(ops.gemm, a, b, config=config, **FEW_SMS)
    for source in ({"persistent": False}, {"dynamic": False}, {"dynamic": True}):
        sm_count = None if "persistent" in source else 10
        for raster in "mn":
            for swizzle in (1, 2, 3, 64):
                out = poisoned(3, M, N)
                other = replace(config, raster=raster, swizzle=swizzle, **source)
                ops.gemm(a, b, out=out, config=other, backend="cute_sm90", sm_count=sm_count)
                assert_same_bits(out, expected, str(other))


@pytest.mark.parametrize("split_k", [2, 5, 64])
def test_split_k(split_k):
    a, b = operands(37, 2 * N, K, groups=2)
    call = {"bias": randn(2, 2 * N), "alpha": factors(2), "config": GemmConfig(split_k=split_k)}
    first = check(ops.gemm_act, a, b, "swiglu", **call, **FEW_SMS)
    assert_same_bits(check(ops.gemm_act, a, b, "swiglu", **call, **FEW_SMS), first)


def test_a_loaded_kernel_can_be_the_first_launch_of_a_thread():
    a, b = operands(M, N, K)
    expected, out = ops.gemm(a, b, backend="cute_sm90"), poisoned(M, N)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ops.gemm, a, b, out=out, backend="cute_sm90").result()
    assert_same_bits(out, expected)


@each([config for config in DEFAULTS if config.cluster_m == 1])
def test_fewer_rows_than_a_tile(config):
    for rows in (1, 13, 63):
        a, b = operands(rows, N, K, groups=2)
        check(ops.gemm, a, b, config=replace(config, split_k=1), **FEW_SMS)


def test_groups_in_an_output_whose_rows_are_far_apart():
    rows = sum(LENGTHS)
    a, b = randn(rows, 200), randn(len(LENGTHS), 200, N, scale=200**-0.5)
    out = poisoned(rows, 2**17)[:, :N]
    check(ops.gemm, a, b, cu_seqlens_m=cumulative(LENGTHS), out=out, **FEW_SMS)
