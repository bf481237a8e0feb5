"""Which passes a quantized problem takes on Hopper, and the chunks of the dequantizing one."""

import warnings

import pytest
import torch

import hybrid
from hybrid import _backends, ops
from hybrid._backends import triton as triton_backend
from hybrid._backends.torch import gemm as torch_backend
from hybrid._plan import passes as planner
from hybrid._plan.passes import chunks
from tests.backends.triton.offline import DEVICES
from tests.conftest import HOPPER
from tests.helpers import (
    DEVICE,
    GPU,
    assert_same_bits,
    cumulative,
    factors,
    indices,
    poisoned,
    randn,
)
from tests.ops.quantized_gemm.cases import check, quantized, rows_of, weights
from tests.spies import forget_plans, pretend_to_be_on


@pytest.fixture
def hopper(monkeypatch):
    pretend_to_be_on(monkeypatch, DEVICES["sm_90"])


def steps(op, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plan = hybrid.explain(op, *args, **kwargs)
    return [(step.what.split()[0], step.backend) for step in plan.steps]


TUNED, DECODED, PASS = ("gemm", "cute_sm90"), ("gemm", "triton"), ("dequantize", "triton")


@pytest.mark.parametrize(
    ("a", "b", "rows", "expected"),
    [
        ("fp8_1x128", "fp8_128x128", 16, [TUNED]),
        ("fp8_row", "fp8_tensor", 4 * planner.FEW_ROWS, [TUNED]),
        (None, "mxfp8", planner.MIXED_INPUT_ROWS, [TUNED]),
        (None, "mxfp8", planner.MIXED_INPUT_ROWS + 1, [PASS, TUNED]),
        (None, "mxfp4", planner.MIXED_INPUT_ROWS, [TUNED]),
        (None, "mxfp4", planner.MIXED_INPUT_ROWS + 1, [PASS, TUNED]),
        (None, "fp8_128x128", 16, [TUNED]),
        ("nvfp4", "nvfp4", 16, [PASS, TUNED]),
        ("nvfp4", "nvfp4", planner.MIXED_INPUT_ROWS + 1, [PASS, PASS, TUNED]),
        ("mxfp8", "mxfp8", 16, [PASS, TUNED]),
        ("mxfp8", "mxfp8", planner.MIXED_INPUT_ROWS + 1, [PASS, PASS, TUNED]),
    ],
)
def test_passes_on_hopper(hopper, a, b, rows, expected):
    x = (
        torch.ones(rows, 128, dtype=torch.bfloat16, device=DEVICE)
        if a is None
        else quantized(a, rows, 128)
    )
    assert steps(ops.gemm, x, weights(b, 128, 128).T) == expected


def test_a_tile_that_only_mixed_input_has_is_kept_for_many_rows(hopper):
    x = torch.ones(2 * planner.MIXED_INPUT_ROWS, 128, dtype=torch.bfloat16, device=DEVICE)
    w, config = weights("mxfp4", 128, 128).T, hybrid.GemmConfig(tile_m=32)
    assert steps(ops.gemm, x, w, config=config, backend="cute_sm90") == [TUNED]


def test_experts_count_their_own_rows(hopper):
    x = torch.ones(2 * planner.FEW_ROWS, 128, dtype=torch.bfloat16, device=DEVICE)
    w, cu = weights("fp8_128x128", 4, 128, 128), cumulative([0] * 4)  # not contiguous along K
    assert steps(ops.gemm, x, w, cu_seqlens_m=cu) == [DECODED]
    assert steps(ops.gemm, x, w, cu_seqlens_m=cu, backend="cute_sm90") == [PASS, TUNED]
    assert "few rows" in hybrid.explain(ops.gemm, x, w, cu_seqlens_m=cu).declined["cute_sm90"]


def test_symmetric_and_groups_of_k_reach_the_tuned_kernel(hopper):
    x, w = quantized("fp8_1x128", 16, 256), weights("fp8_1x128", 24, 256).T
    assert steps(ops.gemm_symmetric, x) == [PASS, PASS, ("gemm_symmetric", "cute_sm90")]
    assert steps(ops.gemm, x, w, cu_seqlens_k=cumulative([100, 156])) == [TUNED]
    x, w = quantized("mxfp8", 16, 256), weights("mxfp8", 24, 256).T
    assert steps(ops.gemm, x, w, cu_seqlens_k=cumulative([100, 156])) == [PASS, PASS, TUNED]


@pytest.mark.parametrize(
    ("format", "fused"), [("fp8_1x128", True), ("mxfp8", True), ("nvfp4", False)]
)
def test_quantize_to_is_fused_or_follows(hopper, format, fused):
    after = [] if fused else [("quantize", "triton")]
    got = steps(ops.gemm_act, randn(64, 64), randn(256, 64).T, "swiglu", quantize_to=format)
    assert got == [("gemm_act", "cute_sm90"), *after]


@pytest.mark.parametrize(("rows", "after"), [(1, [("quantize", "triton")]), (16384, [])])
def test_quantize_to_is_fused_only_if_that_is_faster(hopper, rows, after):
    def call(**options):
        x, w = (torch.empty(n, 7168, dtype=torch.bfloat16) for n in (rows, 512))
        x, w = ops.quantize(x, "fp8_1x128"), ops.quantize(w, "fp8_128x128")
        unsplit = hybrid.GemmConfig(split_k=1)  # so that only narrow tiles give many SMs work
        ops.gemm_act(x, w.T, "swiglu", store_preact=False, config=unsplit, **options)

    assert steps(call, quantize_to="fp8_1x128")[2:] == [("gemm_act", "cute_sm90"), *after]
    if after:
        assert hybrid.explain(call, quantize_to="fp8_1x128").config == hybrid.explain(call).config


class _PlainOnly:
    """Stands in for the Hopper kernel on a CPU: it takes only 16-bit operands."""

    def __getattr__(self, function):
        return getattr(torch_backend, function)

    def decline(self, problem, device, wanted):
        return "it is quantized" if problem.b_format else None


@pytest.fixture
def little_scratch(monkeypatch):
    """Lets `cute_sm90` be forced, and makes the dequantizing pass cut b into chunks."""
    if not GPU:
        real = _backends.adapter
        monkeypatch.setattr(
            _backends, "adapter", lambda n: _PlainOnly() if "cute" in n else real(n)
        )
    elif not HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(planner, "MIXED_INPUT_ROWS", 0)
    monkeypatch.setattr(chunks, "SCRATCH_BYTES", 2 * 256 * 128 * 2)
    forget_plans(monkeypatch)


@pytest.fixture
def passes(monkeypatch, little_scratch):
    """Forces dequantizing first, and logs b's passes."""
    log, dequantize = [], triton_backend.dequantize

    def logged(out, *arguments, **needed):
        out.fill_(torch.nan)
        dequantize(out, *arguments, **needed)
        if "row_counts" not in needed:
            log.append(out.isnan().flatten(1).all(1).tolist())
            assert out.untyped_storage().nbytes() <= chunks.SCRATCH_BYTES

    monkeypatch.setattr(triton_backend, "dequantize", logged)
    with hybrid.use_backend("cute_sm90"):
        yield log


@pytest.mark.parametrize("a", [None, "nvfp4"])
def test_chunks_of_experts_skip_those_without_rows(passes, a):
    lengths = [3, 0, 21, 1, 9]
    terms = {"alpha": factors(5), "bias": randn(5, 256), "group_order": indices([4, 2, 0, 1, 3])}
    x, w = rows_of(a, 40, 128), weights("nvfp4", 5, 256, 128).mT
    check(ops.gemm, x, w, cu_seqlens_m=cumulative(lengths), **terms, ran="cute_sm90")
    assert passes == [[False, True], [False, False], [False]]


def test_chunks_of_experts_share_drow_scale(passes):
    x, w, amax = randn(40, 128), weights("mxfp4", 3, 256, 128).mT, torch.zeros(3, device=DEVICE)
    terms = {"row_scale": factors(40), "cu_seqlens_m": cumulative([11, 5, 20]), "amax": amax}
    dpreact = check(ops.gemm_dact, x, w, randn(40, 256), "gelu", **terms, ran="cute_sm90")[0]
    peaks = torch.stack([rows.abs().max() for rows in dpreact[:36].split([11, 5, 20])])
    torch.testing.assert_close(amax, peaks.float(), rtol=2**-7, atol=0)
    assert len(passes) == 2


def test_chunks_of_masked_groups_signal(passes):
    x, w = quantized("mxfp8", 3, 24, 128), weights("mxfp8", 3, 256, 128).mT
    groups = {"masked_m": indices([24, 7, 0]), "signals": indices([0, 0, 0]), "sm_count": 4}
    check(ops.gemm, x, w, **groups, ran="cute_sm90")
    assert groups["signals"].tolist() == [4, 4, 4] and passes == [[False, False], [True]]


@pytest.mark.parametrize("format", ["mxfp4", "fp8_128x128"])
def test_chunks_of_columns(passes, format):
    x, w = randn(13, 128), weights(format, 1280, 128).T
    check(ops.gemm, x, w, bias=randn(1280), c=randn(13, 1280), ran="cute_sm90")
    assert len(passes) == 3
    check(ops.gemm_act, x, w, "swiglu", gate_interleave=1, ran="cute_sm90")
    assert len(passes) == 3 + 3
    check(ops.gemm_act, x, w, "swiglu", store_preact=False, ran="cute_sm90")
    assert len(passes) == 3 + 3 + 2 * 3  # each chunk's gates, and its ups


@pytest.fixture(params=["cute_sm90", "triton", "torch"] if GPU else ["cute_sm90", "torch"])
def plain_kernel(request):
    """Each backend for the GEMM after the passes. The interpreter cannot multiply bf16."""
    if request.param == "cute_sm90":
        request.getfixturevalue("little_scratch")
    with hybrid.use_backend(request.param):
        yield request.param


@pytest.mark.parametrize(
    ("a", "b"), [("fp8_1x128", "fp8_1x128"), ("nvfp4", "nvfp4"), (None, "mxfp4")]
)
def test_groups_of_k_may_end_inside_a_block(plain_kernel, a, b):
    x, w, cu = rows_of(a, 40, 256), weights(b, 600, 256).T, cumulative([70, 0, 3, 150])
    x = x.T.contiguous().T if a is None else x
    terms = {"alpha": factors(4), "c": randn(4, 40, 600), "out": poisoned(4, 40, 600)}
    check(ops.gemm, x, w, cu_seqlens_k=cu, **terms, ran=plain_kernel)


def test_groups_of_k_gather(plain_kernel):
    x, w = quantized("mxfp4", 40, 96), weights("mxfp8", 24, 128).T
    a_idx = torch.randint(-1, 97, (128,), device=DEVICE)
    check(ops.gemm, x, w, cu_seqlens_k=cumulative([50, 78]), a_idx=a_idx, ran=plain_kernel)


# Values with fp32 scales are not exact in bf16, and the interpreter truncates where a GPU rounds.
@pytest.mark.parametrize(
    ("format", "shape"),
    [("mxfp8", (600, 128)), ("nvfp4", (5, 136, 192)), *[("fp8_1x128", (264, 256))] * GPU],
)
def test_symmetric(plain_kernel, format, shape):
    x = weights(format, *shape)
    out = poisoned(*shape[:-1], shape[-2])
    check(ops.gemm_symmetric, x, x.mT, alpha=0.5, out=out, ran=plain_kernel)
    assert_same_bits(out, out.mT, "the transpose")
    assert_same_bits(out, ops.gemm_symmetric(x, alpha=0.5, out_dtype=out.dtype), "b's default")
