"""The transposed product of FP8 operands, in which the scales change sides too."""

from dataclasses import replace
from functools import partial

import pytest

from hybrid import GemmConfig, ops
from hybrid._backends import torch as plain_torch
from hybrid._backends.cute.sm90 import swap
from hybrid._backends.cute.sm90.heuristic import SWAPPED_FP8_DEFAULTS
from tests.conftest import on_hopper
from tests.helpers import factors, poisoned, randn
from tests.ops.quantized_gemm.cases import check, quantized, weights
from tests.spies import forget_plans

from .test_configs import FEW_SMS, each
from .test_fp8 import BLOCKS, ROWS, K, pairs

each_pair = pairs(BLOCKS, ROWS, ("fp8_tensor", "fp8_row"), ("fp8_tensor", "fp8_128x128"))


def check_batch(formats, rows, **options):
    a, w = quantized(formats[0], 3, rows, 656), weights(formats[1], 3, 328, 656)
    terms = {"c": randn(3, rows, 328), "alpha": factors(3), "beta": factors(3)}
    check(ops.gemm, a, w.mT, out=poisoned(3, rows, 328), **terms, **options)


@each_pair
@pytest.mark.parametrize("rows", [1, 141])
def test_the_swapped_problem_is_the_same_product(formats, rows, monkeypatch):
    """PyTorch's backend stands in for the kernel, so this needs no GPU."""
    plan, seen = plain_torch.plan, []

    def plan_kernel(device, config, problem):
        seen.append((problem.m, problem.n, problem.a_format.name, problem.b_format.name))
        return plan(problem, device, config)

    forget_plans(monkeypatch)
    monkeypatch.setattr(
        plain_torch, "plan", lambda problem, *rest: swap.plan(problem, partial(plan_kernel, *rest))
    )
    check_batch(formats, rows, backend="torch", ran="torch")
    assert seen == [(328, rows, formats[1], formats[0])]


@on_hopper
@each(SWAPPED_FP8_DEFAULTS)
@pairs(BLOCKS, ROWS)
def test_product(config, formats):
    a, w = quantized(formats[0], 301, K), weights(formats[1], 904, K)
    config = replace(config, swap_ab=True, split_k=1)
    check(ops.gemm, a, w.T, out=poisoned(301, 904), config=config, **FEW_SMS)


@on_hopper
@pytest.mark.sanitize
@each_pair
@pytest.mark.parametrize("rows", [1, 141])
def test_a_batch_with_c_and_factors_and_a_split(formats, rows):
    config = GemmConfig(tile_m=64, tile_n=32, swap_ab=True, split_k=2)
    check_batch(formats, rows, config=config, ran="cute_sm90")
