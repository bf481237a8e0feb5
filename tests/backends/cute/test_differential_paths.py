"""Random calls on the paths that a draw among all configs seldom or never takes."""

import random

import pytest
import torch

from hybrid import GemmConfig, explain, ops, use_backend
from hybrid._backends.cute.sm90 import heuristic
from hybrid._plan.passes import padding
from tests import helpers
from tests.conftest import on_hopper
from tests.helpers import GPU, check, operands, poisoned
from tests.ops.calls import DENSE, FAMILIES, cases
from tests.ops.layers import test_few_tokens as few_tokens
from tests.ops.layers.cases import moe_inputs
from tests.ops.quantized_gemm import cases as quantized
from tests.spies import empty_plan_cache, forget_plans

from .test_configs import each
from .test_differential import random_call, random_quantized_call, random_schedule, size

CALLS, RAN = 12, "cute_sm90"
pytestmark = pytest.mark.timeout(120, method="thread")


def run(case, tile, **knobs):
    rng = random.Random(f"{case} {tile}")
    for _ in range(CALLS):
        drawn = {name: rng.choice(values) for name, values in knobs.items()}
        config = random_schedule(rng, GemmConfig(**vars(tile) | drawn))
        call = random_call(rng, case, whole_k=rng.random() < 0.5)
        call.check(RAN, config=config, sm_count=rng.choice([4, 7, 22, 50, 132]))


@on_hopper
@cases(*FAMILIES)
def test_a_split_last_wave(case):
    tile = GemmConfig(tile_m=64, tile_n=128, tile_k=64, cluster_m=1, cluster_n=1, pingpong=True)
    run(case, tile, split_k=[2, 3, 16])


@on_hopper
@each(heuristic.PLAIN_DEFAULTS)
def test_finer_tiles(config):
    run(DENSE, config, split_k=[1])


@on_hopper
@each(heuristic.SWAPPED_DEFAULTS)
def test_swapped_operands(config):
    run(DENSE, config, split_k=[1], swap_ab=[True])


@on_hopper
@each(heuristic.FP4_DEFAULTS)
@pytest.mark.parametrize("format", ["mxfp4", "int4 128 float16 zeros"])
def test_mixed_input_tiles(config, format):
    rng = random.Random(str(config))
    for _ in range(CALLS):
        call = random_quantized_call(rng, (None, format), "dense", None)
        chosen = random_schedule(rng, GemmConfig(**vars(config) | {"split_k": 1}))
        (step,) = explain(call, config=chosen).steps
        assert step.problem.b_format
        quantized.check(call.op, *call.args, ran=RAN, config=chosen)


@on_hopper
def test_padded_copies(monkeypatch):
    monkeypatch.setattr(padding, "_pays", lambda *_: True)
    monkeypatch.setattr(helpers, "_watched_plans", empty_plan_cache())
    forget_plans(monkeypatch)
    rng = random.Random(0)
    config = GemmConfig(tile_m=64, tile_n=128, tile_k=64, pingpong=True, split_k=1)
    for _ in range(CALLS):
        m, n, k = (size(rng) + 1 for _ in range(3))
        layout = {"align": rng.choice([1, 3]), "offset": rng.choice([1, 2, 5])}
        a, b = operands(m, n, k, **layout)
        out = poisoned(m, n, **layout)
        assert len(explain(ops.gemm, a, b, out=out, config=config).steps) == 4
        check(ops.gemm, a, b, out=out, config=config, ran=RAN)


@pytest.mark.parametrize(
    "format", [None, "fp8_128x128", pytest.param("int4 128 bfloat16 zeros", marks=pytest.mark.gpu)]
)
def test_matrix_vector_products(monkeypatch, format):
    monkeypatch.setattr("hybrid._plan.layers.few_tokens._pays", lambda *_: True)
    rng, unit = random.Random(format or ""), 128 if "int4" in str(format) else 16
    for _ in range(CALLS if GPU else 1):
        hidden, inner = (16 * size(rng, 130) if GPU else 16 for _ in range(2))
        hidden, inner = hidden + -hidden % unit, inner + -inner % unit
        tokens, top_k = rng.randint(1, 2), rng.randint(1, 3)
        inputs = moe_inputs(tokens, 4, top_k, bias=True, hidden=hidden, inner=inner)
        inputs["topk_ids"][torch.rand_like(inputs["topk_weights"]) < 0.2] = -1
        with use_backend(None if GPU else "triton"):
            few_tokens.check(ops.moe, few_tokens.quantize_weights(inputs, format, format))
