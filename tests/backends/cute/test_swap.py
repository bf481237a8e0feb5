"""Hopper's finer tiles, and the transposed product that fits them to the token count."""

from dataclasses import replace

import pytest
import torch

from hybrid import GemmConfig, explain, ops
from hybrid._backends.cute.sm90.heuristic import PLAIN_DEFAULTS, SWAPPED_DEFAULTS
from tests.conftest import on_hopper
from tests.helpers import check, factors, operands, poisoned, randn
from tests.reference import assert_accurate

from .test_configs import each

pytestmark = on_hopper
RAN = "cute_sm90"
SWAPPED = GemmConfig(swap_ab=True)


@pytest.mark.sanitize
@each(PLAIN_DEFAULTS[::3])
def test_finer_tiles_that_overhang_both_ways(config):
    a, b = operands(259, 264, 200)
    check(ops.gemm, a, b, out=poisoned(259, 264), config=replace(config, split_k=1), ran=RAN)


@each(PLAIN_DEFAULTS)
def test_finer_tiles(config):
    for majors in [("row", "col"), ("col", "row")][: 1 + (config.tile_n % 32 == 0)]:
        a, b = operands(704, 840, 1219, majors=majors)
        config = replace(config, split_k=1)
        check(ops.gemm, a, b, out=poisoned(704, 840), config=config, sm_count=6, ran=RAN)


@each(SWAPPED_DEFAULTS)
@pytest.mark.parametrize("b_major", ["row", "col"])
def test_product(config, b_major):
    a, b = operands(701, 840, 1219, majors=("row", b_major))
    config = replace(config, swap_ab=True, split_k=1)
    check(ops.gemm, a, b, out=poisoned(701, 840), config=config, sm_count=6, ran=RAN)


@pytest.mark.sanitize
def test_a_batch_with_c_and_factors_and_a_split():
    a, b = operands(37, 200, 712, groups=3)
    terms = {"c": randn(3, 37, 200), "alpha": factors(3), "beta": factors(3)}
    check(ops.gemm, a, b, **terms, config=replace(SWAPPED, split_k=2), ran=RAN)


def test_a_layer_swaps_for_every_count_of_its_bucket():
    weight = randn(2048, 8192, scale=0.01)
    for tokens in (1250, 1153, 1280):
        x = randn(tokens, 8192)
        assert explain(ops.linear, x, weight).config.swap_ab
        assert_accurate(ops.linear(x, weight), x.double() @ weight.double().T, x @ weight.T)


def test_a_pinned_tile_is_not_swapped():
    a, b = operands(1280, 2048, 8192)
    assert not explain(ops.gemm, a, b, config=GemmConfig(tile_m=128)).config.swap_ab


def test_a_bias_is_refused():
    a, b = operands(64, 64, 64)
    with pytest.raises(ValueError, match="swap_ab applies to"):
        ops.gemm(a, b, bias=torch.ones_like(b[0]), config=SWAPPED, backend=RAN)
