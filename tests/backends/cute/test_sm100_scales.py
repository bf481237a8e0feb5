"""The adapter puts each scale where the Blackwell kernel looks for it."""

import pytest
import torch

import hybrid
from hybrid import ops
from hybrid._backends.cute.sm100.formats import lowered, with_lowering
from hybrid._backends.cute.sm100.power_of_two import as_mxfp8, with_repeating
from hybrid._backends.global_scales import folded, with_folding
from hybrid._core.architectures import ARCHITECTURES
from hybrid._core.operands import Operands
from tests.helpers import cumulative, factors, indices
from tests.ops.quantized_gemm import cases
from tests.spies import forget_plans, pretend_to_be_on

from .sm100_families import flashinfer_call, with_e8m0_scales


def lower(op, a, w, *args, alpha, **kwargs):
    """The problem and the operands that the kernel would be given."""
    call = hybrid.explain(op, a, w.mT, *args, alpha=alpha, backend="torch", **kwargs)
    problem, seen = call.steps[0].problem, []
    scales = {"a_scales": a._scales, "b_scales": w._scales.mT}
    scales |= {"a_global": a._global_scale, "b_global": w._global_scale}
    given = Operands(a._data, w._data.mT, alpha=alpha, extents=kwargs.get("cu_seqlens_m"), **scales)
    launch = with_lowering(folded(problem), lambda operands, sizes: seen.append(operands))
    with_folding(problem, launch)(given, problem.sizes)
    return lowered(problem), seen[0]


def fetch(swizzled, group_bytes, strip_bytes, first_strip, like):
    """A matrix of scales of the shape of `like`, by the M32x4 formula."""
    r, c = torch.arange(like.shape[0])[:, None], torch.arange(like.shape[1])
    atom = group_bytes + (first_strip + r // 128) * strip_bytes + c // 4 * 512
    return swizzled.flatten()[atom + r % 32 * 16 + r // 32 % 4 * 4 + c % 4]


@pytest.mark.parametrize("alpha_on_device", [False, True])
def test_ragged_groups_and_gated_halves(alpha_on_device):
    starts, half, k = [0, 0, 130, 200, 460], 136, 96
    a, w = cases.rows_of("nvfp4", 470, k), cases.weights("nvfp4", 4, 2 * half, k)
    alpha = factors(4) if alpha_on_device else 0.5
    ends = cumulative([0, 130, 70, 260])
    problem, given = lower(ops.gemm_act, a, w, "swiglu", alpha=alpha, cu_seqlens_m=ends)
    of_a, of_b = problem.layouts.a_scales, problem.layouts.b_scales

    assert problem.k == k // 2
    assert given.a_scales.numel() == of_a.rows * of_a.cols
    assert given.b_scales.numel() == 4 * of_b.group_stride
    for g in range(4):
        rows = a._scales[starts[g] : starts[g + 1]]
        strip = starts[g] // 128 + g
        assert fetch(given.a_scales, of_a.group_stride, of_a.row_stride, strip, rows).equal(rows)
        for strip, rows in zip((0, 2), w._scales[g].chunk(2), strict=True):
            found = fetch(given.b_scales, g * of_b.group_stride, of_b.col_stride, strip, rows)
            assert found.equal(rows)
    assert given.alpha.is_contiguous()
    torch.testing.assert_close(given.alpha, alpha * a.global_scale * w.global_scale)


def test_a_weight_is_swizzled_anew_in_each_call():
    a, w = cases.rows_of("mxfp8", 2, 5, 64), cases.weights("mxfp8", 40, 64)
    problem, first = lower(ops.gemm, a, w, alpha=1.0)
    w.scales.data.add_(1)  # which no version counter sees
    _, second = lower(ops.gemm, a, w, alpha=1.0)
    assert second.b_scales.flatten().equal(ops.swizzle_scales(w.scales).flatten())
    assert not second.b_scales.equal(first.b_scales)
    assert (problem.layouts.a_scales.group_stride, problem.layouts.b_scales.group_stride) == (
        512,
        0,
    )
    assert (problem.layouts.alpha, first.alpha) == (None, 1.0)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_flashinfer_tensors_and_hints_reach_the_kernel_as_they_are(format, monkeypatch):
    launches = []

    def plan(problem, variant, *_):
        return lambda operands, sizes: launches.append((problem, variant, operands))

    monkeypatch.setattr("hybrid._backends.cute.launch.plan", plan)
    pretend_to_be_on(monkeypatch, ARCHITECTURES["sm_100a"].example)
    forget_plans(monkeypatch)
    a, b = cases.rows_of(format, 2, 130, 320), cases.weights(format, 2, 272, 320)
    call, _ = flashinfer_call(a, b, indices([130, 7]), "float8_e5m2", tile=256, cluster=4)
    call(backend="cute_sm100")

    ((problem, variant, x),) = launches
    given = (*call.args[0], *call.args[1], call.args[2])
    passed = (x.a, x.a_scales, x.b, x.b_scales, x.out)
    assert [t.data_ptr() for t in passed] == [t.data_ptr() for t in given]
    assert problem.layouts.a_scales.group_stride == given[1].stride(0)
    assert problem.layouts.b_scales.col_stride == given[3].stride(1)
    shape = (variant.mma_ctas, variant.tile_n, variant.cluster_m, variant.cluster_n)
    assert shape == (2, 256, 4, 4)


def test_e8m0_scales_of_128_blocks_are_repeated_exactly():
    a, w = with_e8m0_scales("fp8_1x128", 2, 300, 336), with_e8m0_scales("fp8_128x128", 2, 200, 336)
    a._scales[0, 0] = indices([0, 254, 255])
    problem, seen = hybrid.explain(ops.gemm, a, w.mT, backend="torch").steps[0].problem, []
    widened = Operands(a._data, w._data, a_scales=a.scales.float(), b_scales=w.scales.float().mT)
    launch = with_lowering(as_mxfp8(problem), lambda operands, sizes: seen.append(operands))
    with_repeating(problem, launch)(widened, problem.sizes)
    of_a, of_b = lowered(problem).layouts.a_scales, lowered(problem).layouts.b_scales.transposed
    for q, given, layout, block in (
        (a, seen[0].a_scales, of_a, 1),
        (w, seen[0].b_scales, of_b, 128),
    ):
        for g in range(2):
            rows = q._scales[g][torch.arange(q.shape[1]) // block][:, torch.arange(11) // 4]
            assert fetch(given, g * layout.group_stride, layout.row_stride, 0, rows).equal(rows)
