"""Groups whose sizes only the device knows."""

import math
import random

import pytest
import torch

from tests.helpers import GPU, Guard, assert_same_bits, indices

from .calls import GATHER_ACT, GATHER_WGRAD, GROUPED, MASKED, VARLEN, WGRAD, Case, cases

F16, F32 = torch.float16, torch.float32
ROWS, MASK = "cu_seqlens_m", "masked_m"


@cases(
    *GROUPED,
    Case("gemm", ROWS, "int64", majors="rrrr"),
    Case("gemm", ROWS, "c biases per_group group_order", dtype=F16),
    Case("gemm", ROWS, "in_place a_idx bias floats int64", out_dtype=F32),
    Case("gemm_act", ROWS, "biases row_scale amax per_group c", "gelu_tanh"),
    Case("gemm_act", ROWS, "a_idx biases group_order", "swiglu_oai", 1, "rrrr"),
    Case("gemm_act", ROWS, "a_idx no_preact row_scale", "swiglu", dtype=F16),
    Case("gemm_act", ROWS, "row_scale amax per_group out", "geglu", 32),
    Case("gemm_dact", ROWS, "row_scale amax per_group group_order", "swiglu", 32),
    Case("gemm_dact", ROWS, "a_idx row_scale int64", "swiglu_oai", 1),
    Case("gemm_dact", ROWS, "amax out", "silu", majors="rrrr"),
    WGRAD.but(words="int64 group_order per_group", dtype=F16),
    WGRAD.but(words="in_place per_group", out_dtype=F32),
    WGRAD.but(words="a_idx int64", majors="crcr"),
    WGRAD.but(words="a_idx in_place biases group_order", majors="crcc", out_dtype=F32),
    Case("gemm", MASK, "c biases per_group int64", majors="crrr"),
    Case("gemm_act", MASK, "row_scale amax bias", "swiglu"),
    Case("gemm_act", MASK, "no_preact out", "relu_sq", dtype=F16, majors="rrrr"),
    Case("gemm_dact", MASK, "row_scale amax per_group", "geglu", 1),
)
def test_arguments(case, backend):
    case.check(backend)


def _many(groups):
    return tuple(random.Random(0).choices([0, 0, 1, 2, 5, 19], k=groups))


TILE = 128 if GPU else 16
# The second entry holds other changes to the case.
DISTRIBUTIONS = {
    "all_empty": ((0,) * 5, {}),
    "one_row_each": ((1,) * 9, {"spare": 0}),
    "one_group": ((3 * TILE + 1,), {"spare": 0}),
    "nearly_all_in_one": ((1, 0, 20 * TILE if GPU else 150, 2), {}),
    "odd_tile_counts": ((TILE, 3 * TILE, 5 * TILE, 3 * TILE - 1, 4 * TILE + 1), {}),
    "smaller_than_a_tile": ((3, 0, 5, 1), {"spare": 0, "n": 24, "k": 8}),
    "many_groups": (_many(4096 if GPU else 12), {"m": 40, "n": 72, "k": 40, "spare": 3}),
}


@cases(*GROUPED)
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_distributions(case, name, backend):
    lengths, changes = DISTRIBUTIONS[name]
    case.but(lengths=lengths, **changes).check(backend)


@cases(VARLEN.but(words=""), GATHER_ACT.but(words="a_idx amax"), MASKED.but(words=""))
def test_allocated_outputs_are_zero_when_every_group_is_empty(case, backend):
    call = case.build()
    call.extents.zero_()
    call.check(backend)


@cases(WGRAD, GATHER_WGRAD)
def test_an_empty_groups_product_is_exactly_zero(case, backend):
    out = case.check(backend)
    assert not out[[length == 0 for length in case.lengths]].any()


@cases(WGRAD, GATHER_WGRAD)
def test_nan_stays_in_its_group_of_k(case, backend):
    call = case.build()
    clean = call.check(backend).clone()
    (a, b), depth = call.args, slice(*call.extents[2:4].tolist())
    b[depth] = math.nan
    if "a_idx" in call.kwargs:
        call.kwargs["a_idx"][depth] = 0  # a column of NaN
    else:
        a[:, depth] = math.nan
    out = call()
    assert out[2].isnan().all()
    assert_same_bits((out[:2], out[3:]), (clean[:2], clean[3:]))


def test_nan_reaches_only_its_groups_amax(backend):
    call = GATHER_ACT.build()
    call.check(backend)
    clean = call.kwargs["amax"].clone()
    call.kwargs["a_idx"][call.extents[2].item()] = 0  # group 2 now starts with a row of NaN
    call()
    clean[2] = math.nan
    torch.testing.assert_close(call.kwargs["amax"], clean, rtol=0, atol=0, equal_nan=True)


def test_group_order_does_not_change_the_bits(backend):
    call = Case("gemm", ROWS, "c biases per_group group_order", dtype=F16).build()
    shuffled = call.check(backend)
    order = call.kwargs["group_order"]
    order.copy_(order.sort().values)
    assert_same_bits(call(), shuffled)


@cases(GATHER_ACT, GATHER_WGRAD, MASKED)
def test_strided_index_tensors(case, backend):
    call = case.build()
    for name in call.kwargs.keys() & {case.grouping, "a_idx"}:
        values = call.kwargs[name]
        call.kwargs[name] = torch.stack([torch.full_like(values, -9), values], 1)[:, 1]
    call.check(backend)


BIG = 2**31 - 1


@cases(*(case for case in GROUPED if case.has("a_idx")))
@pytest.mark.sanitize
def test_a_idx_outside_a_reads_as_zeros(case, backend):
    call = case.build()
    tokens = call.args[0].shape[case.grouping == "cu_seqlens_k"]
    call.kwargs["a_idx"][:60:10] = indices([-1, tokens, tokens + 1, BIG, -BIG - 1, -tokens])
    call.check(backend)


@cases(
    Case("gemm_dact", ROWS, "a_idx row_scale int64", "swiglu_oai", 1),
    WGRAD.but(words="a_idx int64", majors="crcr"),
    Case("gemm", MASK, "c biases per_group int64", majors="crrr"),
)
def test_int64_indices_are_not_truncated(case, backend):
    call = case.but(spare=0).build()
    if case.grouping == MASK:
        call.extents[case.lengths.index(max(case.lengths))] = 2**32 + 1
        call.extents[0] = -(2**32) + 1
    else:
        call.kwargs["a_idx"][:2] = indices([2**32 + 1, -(2**32) + 1], torch.int64)
        call.extents[-2:] = 2**32 + 1
    call.check(backend)


@cases(*GROUPED)
def test_lengths_are_clamped(case, backend):
    call = case.but(spare=0).build()
    if case.grouping == MASK:
        call.extents[case.lengths.index(max(case.lengths))] = BIG
        call.extents[0] = -5
    else:
        call.extents[-2:] = indices([sum(case.lengths) + 1000, BIG])
    call.check(backend)


def _assert_harmless(call, backend, spoil):
    """Whatever `spoil` does, the call ends, stays inside its outputs and spoils no later call."""
    call.check(backend)
    guards = [Guard(out) for out in call.outputs]
    for _ in range(4):
        tensor, values = spoil()
        good = tensor.clone()
        tensor.copy_(indices(values))
        call()
        tensor.copy_(good)
    for guard in guards:
        guard.assert_intact()
    call.check(backend)


@cases(*GROUPED)
@pytest.mark.sanitize
def test_garbage_lengths_are_harmless(case, backend):
    call, total, choose = case.but(spare=0).build(), sum(case.lengths), random.Random(0).choices
    garbage = [-BIG - 1, -1, 0, 1, total // 2, total, total + 1, BIG]
    _assert_harmless(call, backend, lambda: (call.extents, choose(garbage, k=len(call.extents))))


@pytest.mark.sanitize
def test_garbage_group_order_is_harmless(backend):
    call, choose = VARLEN.but(words="group_order out").build(), random.Random(0).choices
    order, longest = call.kwargs["group_order"], VARLEN.lengths.index(max(VARLEN.lengths))
    garbage = [-BIG - 1, -1, longest, longest, len(order), BIG]
    _assert_harmless(call, backend, lambda: (order, choose(garbage, k=len(order))))
