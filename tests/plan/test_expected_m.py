"""`expected_m` steers the choice of path and tile, and nothing else."""

import pytest
import torch

import hybrid
from hybrid import ops
from tests.backends.triton.offline import DEVICES
from tests.helpers import check, cumulative, indices, operands, poisoned, randn
from tests.ops.quantized_gemm import cases as quantized
from tests.spies import pretend_to_be_on


def choices(format, shape, **groups):
    """The launches, and the tile, of 8 experts on rows of `shape`."""

    def call():
        a, w = (torch.empty(*each, 2880, dtype=torch.bfloat16) for each in (shape, (8, 5760)))
        ops.gemm(a, (ops.quantize(w, format) if format else w).mT, **groups)

    plan = hybrid.explain(call)
    return [step.backend for step in plan.steps], plan.config.tile_m, plan.config.tile_n


@pytest.mark.parametrize(
    ("gpu", "format"), [("sm_90", "mxfp4"), ("sm_90", "mxfp8"), ("sm_80", None)]
)
def test_live_rows_decide_and_capacity_does_not(monkeypatch, gpu, format):
    pretend_to_be_on(monkeypatch, DEVICES[gpu])
    masked, ragged = (
        {"masked_m": indices([8] * 8).cpu()},
        {"cu_seqlens_m": cumulative([8] * 8).cpu()},
    )
    for groups, tight, roomy in ((masked, (8, 16), (8, 4096)), (ragged, (64,), (32768,))):
        hinted = choices(format, roomy, **groups, expected_m=8)
        assert hinted == choices(format, tight, **groups) != choices(format, roomy, **groups)


@pytest.mark.parametrize("expected_m", [0, 8, 2**40])
def test_a_wrong_hint_gives_the_right_result(backend, expected_m):
    a, b = operands(300, 64, 128, groups=3)
    masked = {"masked_m": indices([300, 0, 131]), "expected_m": expected_m, "ran": backend}
    check(ops.gemm, a, b, out=poisoned(3, 300, 64), **masked)
    ragged = {"cu_seqlens_m": cumulative([200, 0, 91]), "expected_m": expected_m, "ran": backend}
    check(ops.gemm_act, a[0], b, "swiglu", **ragged)
    check(ops.gemm_dact, a[0], b, randn(300, 64), "gelu", **ragged)


@pytest.mark.gpu
@pytest.mark.parametrize("formats", [(None, "mxfp4"), ("fp8_1x128", "fp8_128x128")])
def test_a_wrong_hint_on_quantized_operands(backend, formats):
    a, w = quantized.rows_of(formats[0], 2, 2304, 256), quantized.weights(formats[1], 2, 128, 256)
    quantized.check(ops.gemm, a, w.mT, masked_m=indices([2304, 77]), expected_m=1, ran=backend)


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), (1.0, TypeError), (True, TypeError), ([1], TypeError)]
)
def test_a_bad_hint_is_refused_even_after_a_good_one(value, error):
    a, b = operands(16, 16, 16, groups=2)
    ops.gemm(a, b, masked_m=indices([1, 2]), expected_m=1)
    with pytest.raises(error, match=r"^expected_m is"):
        ops.gemm(a, b, masked_m=indices([1, 2]), expected_m=value)


def test_a_hint_needs_ragged_rows():
    with pytest.raises(ValueError, match="expected_m is given alone"):
        ops.gemm(*operands(16, 16, 16), expected_m=4)


def test_a_changing_hint_compiles_once():
    (a, b), masked_m = operands(16, 16, 16, groups=2), indices([3, 16])

    def call(hint):
        return ops.gemm(a, b, masked_m=masked_m, expected_m=hint)

    compiled = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(9), call(9))


@pytest.mark.parametrize("rows", [160, 192, 230])
def test_two_tiles_of_rows_share_their_weights_by_multicast(monkeypatch, rows):
    pretend_to_be_on(monkeypatch, DEVICES["sm_90"])

    def call():
        a, w = (torch.empty(32, each, 7168, dtype=torch.bfloat16) for each in (512, 4096))
        ops.gemm(a, w.mT, masked_m=torch.empty(32, dtype=torch.int32), expected_m=rows)

    assert hybrid.explain(call).config.cluster_m == 2
