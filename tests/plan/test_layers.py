"""A layer is planned once for a bucket of token counts, and checked once."""

from unittest import mock

import pytest
import torch

from hybrid import ops
from hybrid._backends import triton
from hybrid._plan import cache, passes
from tests.helpers import GPU, assert_same_bits, randn
from tests.ops.layers import cases
from tests.ops.layers.cases import check, evaluate, mlp_inputs, moe_inputs
from tests.ops.quantized_gemm.cases import weights
from tests.spies import empty_plan_cache, forget_plans

LAYERS = {"mlp": (ops.mlp, cases.mlp, mlp_inputs), "moe": (ops.moe, cases.moe, moe_inputs)}


@pytest.mark.sanitize
@pytest.mark.parametrize("layer", LAYERS)
def test_one_plan_serves_a_bucket_of_token_counts(layer, backend, launches):
    op, plain, inputs = LAYERS[layer]
    with mock.patch.object(passes, "find", wraps=passes.find) as find:
        for tokens in (67, 72, 65):
            check(op, plain, inputs(tokens, bias=True))
    assert [name for name, _ in launches] == [backend] * 18
    assert find.call_count == 6


@pytest.mark.gpu
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("layer", LAYERS)
def test_counts_that_cross_tiles_and_split_k(layer, backend):
    op, plain, inputs = LAYERS[layer]
    for tokens in (1, 2, 17, 18, 4097, 4224, 4100):
        check(op, plain, inputs(tokens, hidden=256))


@pytest.mark.parametrize("layer", LAYERS)
def test_the_bits_do_not_depend_on_the_count_that_came_first(layer, backend, monkeypatch):
    op, _, inputs = LAYERS[layer]
    first, second = inputs(65), inputs(72)
    forget_plans(monkeypatch)
    alone = evaluate(op, second, second["x"])
    forget_plans(monkeypatch)
    evaluate(op, first, first["x"])
    for name, value in evaluate(op, second, second["x"]).items():
        assert_same_bits(value, alone[name], name)


@pytest.mark.parametrize(
    ("format", "activation_format"),
    [
        ("mxfp4", None),
        ("fp8_128x128", "fp8_1x128"),
        ("fp8_tensor", "fp8_128x128"),
        ("nvfp4", "nvfp4"),
    ],
)
def test_a_quantized_plan_serves_other_counts(format, activation_format, backend, monkeypatch):
    w1, w2 = weights(format, 3, 256, 128), weights(format, 3, 128, 128)

    def run(tokens):
        torch.manual_seed(tokens)
        inputs = moe_inputs(tokens, 3, 2, hidden=128) | {"w1": w1, "w2": w2}
        return ops.moe(**inputs, activation_format=activation_format)

    counts = (257, 320, 300) if GPU else (17, 20)
    shared = [run(tokens) for tokens in counts]
    for tokens, result in zip(counts, shared, strict=True):
        forget_plans(monkeypatch)
        assert_same_bits(result, run(tokens))


def test_scales_may_gain_a_block_of_rows_within_a_bucket(backend, monkeypatch):
    w1, w2 = weights("fp8_128x128", 6, 256, 128), weights("fp8_128x128", 6, 128, 128)
    # With six choices each, these counts make 126 and 144 rows.
    first, second = (moe_inputs(n, 6, 6, hidden=128) | {"w1": w1, "w2": w2} for n in (21, 24))
    forget_plans(monkeypatch)
    alone = ops.moe(**second, activation_format="fp8_128x128")
    forget_plans(monkeypatch)
    ops.moe(**first, activation_format="fp8_128x128")
    assert_same_bits(ops.moe(**second, activation_format="fp8_128x128"), alone)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128"])
def test_one_plan_serves_an_x_whose_scales_span_rows(format, native_backend, monkeypatch):
    w = weights(format, 3, 128, 128)
    first, second = (
        moe_inputs(n, 3, 1, hidden=128) | {"x": weights(format, n, 128), "w1": w, "w2": w}
        for n in (1025, 1280)
    )
    forget_plans(monkeypatch)
    alone = ops.moe(**second, activation="relu")
    forget_plans(monkeypatch)
    with mock.patch.object(passes, "find", wraps=passes.find) as find:
        ops.moe(**first, activation="relu")
        planned = find.call_count
        assert_same_bits(ops.moe(**second, activation="relu"), alone)
    assert find.call_count == planned


def test_a_planned_layer_still_refuses_counts_that_disagree():
    inputs = moe_inputs(72)
    ops.moe(**inputs)
    for name in ("topk_ids", "topk_weights"):
        with pytest.raises(ValueError, match=f"^{name} has shape"):
            ops.moe(**inputs | {name: inputs[name][:70]})


def test_routing_writes_the_only_table_of_a_training_step(backend):
    inputs = moe_inputs()
    with mock.patch.object(triton.schedule, "Launcher") as launcher:
        check(ops.moe, cases.moe, inputs)
    launcher.assert_not_called()


def test_the_least_recently_used_plan_is_evicted(monkeypatch):
    monkeypatch.setattr(cache, "entry", empty_plan_cache(2))
    x, kept, others = randn(8, 16), randn(8, 16), [randn(n, 16) for n in (16, 24, 32)]
    with mock.patch.object(passes, "find", wraps=passes.find) as find:
        for other in others:
            ops.linear(x, kept)
            ops.linear(x, other)
    assert find.call_count == 1 + len(others)
