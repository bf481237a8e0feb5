"""Random calls of every op, mode, layout and dtype, on each backend, against float64.

A seed fixes all that a kernel is compiled for, and that kernel then runs on many random sizes,
lengths, schedules and data. Every backend gets the same calls.
"""

import random
from dataclasses import replace

import pytest
import torch

import hybrid
from hybrid import GemmConfig, ops
from hybrid._backends import adapter
from hybrid._core.device import describe
from tests import reference
from tests.helpers import DEVICE, GPU, assert_same_bits, cumulative, indices, poisoned, randn
from tests.ops.calls import Call, Case
from tests.ops.quantized_gemm import cases as quantized
from tests.ops.traced_activations import clamped_swiglu

KERNELS, CALLS = (48, 40) if GPU else (16, 2)
LARGEST = 900 if GPU else 70
HALVES = [torch.bfloat16, torch.float16] if GPU else [torch.float16]
# Seeds go through these in turn, so that none is missed.
MODES = [
    *[(op, g) for op in ("gemm", "gemm_act", "gemm_dact") for g in ("dense", "batch", "masked_m")],
    *[(op, "cu_seqlens_m") for op in ("gemm", "gemm_act", "gemm_dact", "gemm_act")],
    *[("gemm", "cu_seqlens_k")] * 2,
    ("gemm_symmetric", "batch"),
]
# The orders of a, b, the outputs and c that TMA can address in each grouping.
TUNED_MAJORS = {"cu_seqlens_m": "r?rr", "cu_seqlens_k": "cr??", "masked_m": "??r?"}
# The formats of a and b, where None is 16-bit.
FORMATS = [
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_1x128", "fp8_1x128"),
    ("fp8_row", "fp8_tensor"),
    ("mxfp8", "mxfp8"),
    ("mxfp8_e5m2", "mxfp4"),
    ("nvfp4", "nvfp4"),
    (None, "mxfp4"),
    (None, "fp8_128x128"),
    (None, "int4 128 bfloat16"),
    (None, "int4 32 float16 zeros"),
    (None, "int4 row float32 zeros"),
    ("fp8_1x128", "int4 64 bfloat16"),
]
pytestmark = pytest.mark.timeout(120, method="thread")


def random_words(rng, op, grouping):
    """One or none of each set of `Case`'s words that applies."""
    sets = ["floats scalars per_group", "out"]
    if op != "gemm_dact":
        sets += ["bias bias32 biases", "c in_place" if op == "gemm" else "c"]
    if op in ("gemm_act", "gemm_dact"):
        sets += ["row_scale", "amax"]
    sets += ["no_preact"] * (op == "gemm_act")
    sets += {
        "batch": ["group_order"],
        "cu_seqlens_m": ["a_idx", "group_order", "int64"],
        "cu_seqlens_k": ["a_idx", "group_order", "int64"],
        "masked_m": ["signals", "int64"],
    }.get(grouping, [])
    return " ".join(rng.choice(words.split()) for words in sets if rng.random() < 0.5)


def random_case(seed, tuned):
    rng = random.Random(seed)
    op, grouping = MODES[seed % len(MODES)]
    activation = None
    if op in ("gemm_act", "gemm_dact"):
        activation = rng.choice(list(rng.choice([reference.ELEMENTWISE, reference.GATED])))
    pattern = TUNED_MAJORS.get(grouping, "????") if tuned else "????"
    case = Case(
        op,
        grouping,
        random_words(rng, op, grouping),
        activation,
        interleave=rng.choice([None, 1, 32]) if activation in reference.GATED else None,
        majors="".join(rng.choice("rc") if letter == "?" else letter for letter in pattern),
        dtype=rng.choice(HALVES if tuned else [*HALVES, torch.float32]),
        out_dtype=rng.choice([None, None, None, torch.float32, *HALVES]),
    )
    # In place, the output has the order of c.
    return case.but(majors=case.majors[:3] + case.majors[2]) if case.has("in_place") else case


def size(rng, largest=LARGEST):
    """Small, large, or beside a multiple of the tiles' sides."""
    edge = 64 * rng.randint(1, max(largest // 64, 1)) + rng.choice([-1, 0, 1])
    return rng.choice([round(largest ** rng.random()), rng.randint(1, largest), edge])


def random_call(rng, case, whole_k):
    """Triton specialises on whether K is a multiple of 8, so `whole_k` holds for all of a seed."""
    m, n, k = size(rng), 8 * -(-size(rng) // 8), size(rng)
    k = 8 * -(-k // 8) if whole_k else k + (k % 8 == 0)
    if case.op == "gemm_symmetric":
        a = randn(rng.randint(2, 4), n, k, dtype=case.dtype, scale=k**-0.5)
        out = poisoned(len(a), n, n, dtype=case.out_dtype or case.dtype)
        return Call(ops.gemm_symmetric, (a,), {"out": out})
    groups = rng.choice([1, 2, 3, 5, 9, 35] if GPU else [1, 3])
    lengths = [size(rng, LARGEST // 3) * (rng.random() < 0.8) for _ in range(groups)]
    spare = rng.choice([0, 1, 37]) if any(lengths) else 5
    call = case.but(m=m, n=n, k=k, lengths=tuple(lengths), spare=spare).build()
    if case.has("signals"):
        call.kwargs["signals"] = torch.zeros(groups, dtype=torch.int32, device=DEVICE)
    return call


def random_tile(rng, call, backend):
    (problem,) = (step.problem for step in hybrid.explain(call).steps if step.problem)
    configs = list(adapter(backend).candidates(problem, describe(DEVICE), GemmConfig()))
    unsplit = [config for config in configs if config.split_k in (None, 1)]
    return rng.choice(configs if rng.random() < 0.25 else unsplit)


def random_schedule(rng, config):
    persistent, dynamic = rng.choice([(False, False), (True, False), (True, True)])
    raster, swizzle = rng.choice("mn"), rng.choice([1, 2, 3, 8])
    return replace(config, persistent=persistent, dynamic=dynamic, raster=raster, swizzle=swizzle)


def run_seed(seed, backend, tuned, **changes):
    case = random_case(seed, tuned).but(**changes)
    rng, knobs = random.Random(seed), random.Random(seed)
    whole_k, all_sms, tile = rng.random() < 0.6, describe(DEVICE).sm_count, None
    for number in range(CALLS):
        print(f"call {number} of {case}")
        call = random_call(rng, case, whole_k)
        tile = tile or random_tile(knobs, call, backend)
        sm_count = min(rng.choice([4, 7, all_sms]), all_sms)
        result = call.check(backend, config=random_schedule(knobs, tile), sm_count=sm_count)
        if "signals" in call.kwargs:
            assert (call.kwargs["signals"] == sm_count).all()
        if call.op is ops.gemm_symmetric:
            assert_same_bits(result, result.mT)


@pytest.mark.parametrize("seed", range(KERNELS))
def test_calls_that_every_backend_takes(seed, backend):
    run_seed(seed, backend, tuned=True)


@pytest.mark.parametrize("seed", [5, 7])  # a masked gemm_act, and a batched gemm_dact
def test_a_traced_activation(seed, backend, monkeypatch):
    activation = hybrid.Activation(clamped_swiglu)
    monkeypatch.setitem(reference.GATED, activation, clamped_swiglu)
    run_seed(seed, backend, tuned=True, activation=activation)


@pytest.mark.parametrize("seed", range(1000, 1000 + 2 * KERNELS // 3, 3))
def test_any_order_and_fp32_on_triton(seed):
    with hybrid.use_backend("triton"):
        run_seed(seed, "triton", tuned=False)


def random_quantized_call(rng, formats, grouping, activation):
    m, n, k = (
        size(rng),
        128 * rng.randint(1, 5 if GPU else 1),
        128 * rng.randint(1, 9 if GPU else 2),
    )
    lengths = [size(rng, LARGEST // 3) * (rng.random() < 0.8) for _ in range(rng.randint(2, 5))]
    rows, batch, groups = (m,), (len(lengths),), {}
    if grouping == "cu_seqlens_m":
        rows, groups = (sum(lengths) + 3,), {grouping: cumulative(lengths)}
    elif grouping == "masked_m":
        rows, groups = (*batch, max(lengths) + 3), {grouping: indices(lengths)}
    a = quantized.rows_of(formats[0], *rows, k)
    b = quantized.weights(formats[1], *(batch if groups else ()), n, k).mT
    op, name = (ops.gemm_act, [activation]) if activation else (ops.gemm, [])
    return Call(op, (a, b, *name), groups)


@pytest.mark.parametrize("seed", range(len(FORMATS)))
def test_quantized_operands(seed, backend):
    rng, knobs, tile = random.Random(seed), random.Random(seed), None
    grouping = ("cu_seqlens_m", "dense", "masked_m")[seed % 3]
    activation = rng.choice([None, "swiglu"])
    for _ in range(CALLS // 2):
        call = random_quantized_call(rng, FORMATS[seed], grouping, activation)
        tile = tile or random_tile(knobs, call, backend)
        config = random_schedule(knobs, tile)
        quantized.check(call.op, *call.args, ran=backend, config=config, **call.kwargs)
