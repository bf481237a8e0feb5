"""What is particular to the Triton GEMM: its configs, its split-K and its tile map."""

import math

import pytest
import torch

from hybrid import GemmConfig, explain, ops
from hybrid._backends.triton.gemm import plan_finish
from hybrid._core.activations import ACTIVATIONS
from hybrid._core.layouts import layouts_of
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Problem
from tests import reference
from tests.helpers import HALF, check, cumulative, factors, indices, operands, poisoned, randn

SMALL = {"tile_m": 16, "tile_n": 16, "tile_k": 16}


def run(op, *args, config, **kwargs):
    config = GemmConfig(**config)
    return check(op, *args, ran="triton", backend="triton", config=config, **kwargs)


@pytest.mark.parametrize("raster", ["m", "n"])
@pytest.mark.parametrize(("swizzle", "persistent"), [(1, False), (2, True), (99, True)])
def test_every_raster_writes_each_tile_once(raster, swizzle, persistent):
    c = randn(2, 40, 72)  # accumulated in place, so a second visit would show
    config = {**SMALL, "raster": raster, "swizzle": swizzle, "persistent": persistent}
    run(ops.gemm, *operands(40, 72, 16, groups=2), c=c, out=c, config=config)


@pytest.mark.parametrize("size", [8, 32, 56, 88, 104])
@pytest.mark.parametrize("tile", [(16, 32), (32, 16)])
def test_the_triangle_is_written_once_with_oblong_tiles(size, tile):
    c = randn(size, size)
    c.copy_(c + c.T)
    config = {**SMALL, "tile_m": tile[0], "tile_n": tile[1]}
    out = run(ops.gemm_symmetric, randn(size, 16), c=c, out=c, config=config)
    assert torch.equal(out, out.T)


@pytest.mark.parametrize("interleave", [None, 1, 32])
@pytest.mark.parametrize("tile", [(16, 16), (128, 256)])
def test_gate_meets_up_in_the_narrowest_and_widest_tiles(interleave, tile):
    a, b = operands(9, 320, 16)
    config = {**SMALL, "tile_m": tile[0], "tile_n": tile[1]}
    terms = {"c": randn(9, 320), "bias": randn(320), "gate_interleave": interleave}
    run(ops.gemm_act, a, b, "swiglu", **terms, config=config)


def test_split_k_with_more_slices_than_steps_of_k():
    run(ops.gemm, *operands(20, 24, 40), bias=randn(24), config={**SMALL, "split_k": 5})


def test_split_k_of_ragged_rows_with_a_backward_epilogue():
    a, b = randn(45, 72), randn(3, 72, 80, scale=0.1)
    terms = {"row_scale": factors(45), "amax": factors(3), "cu_seqlens_m": cumulative([35, 0, 6])}
    config = {**SMALL, "tile_m": 32, "split_k": 2}
    run(ops.gemm_dact, a, b, randn(45, 160), "swiglu", **terms, config=config)


def test_split_k_of_ragged_k():
    a, b = operands(24, 16, 90, majors=("col", "row"))
    run(ops.gemm, a, b, cu_seqlens_k=cumulative([70, 0, 13]), config={**SMALL, "split_k": 3})


def test_split_k_signals_each_group_once():
    signals = indices([0, 0, 0])
    terms = {"masked_m": indices([20, 0, 3]), "signals": signals, "sm_count": 1}
    run(ops.gemm, *operands(24, 72, 48, groups=3), **terms, config={**SMALL, "split_k": 2})
    assert signals.tolist() == [1, 1, 1]


def test_split_k_of_a_symmetric_product():
    out = run(ops.gemm_symmetric, randn(88, 48), config={**SMALL, "split_k": 2})
    assert torch.equal(out, out.T)


def test_finish_applies_the_epilogue_to_another_kernels_partials(device):
    out, postact, bias = poisoned(2, 19, 144), poisoned(2, 19, 72), randn(144)
    tensors = Operands(out, out, out, postact, alpha=0.5, bias=bias)
    shape = (Epilogue.ACT, Grouping.BATCH, 2, 19, 144, 0)
    finish = plan_finish(Problem(*shape, layouts_of(tensors), ACTIVATIONS["swiglu"], sm_count=1))
    for splits in (1, 6, 11):
        partials = torch.randn(splits, 2, 19, 144, device=device)
        finish(tensors, partials)
        z = 0.5 * partials.double().sum(0) + bias.double()
        y = reference.activation(z, "swiglu", None)
        reference.assert_accurate(out, z, z.to(HALF))
        reference.assert_accurate(postact, y, y.to(HALF))


def test_a_tensor_beta_of_zero_keeps_nan_out():
    a, b = operands(16, 16, 16, groups=2)
    beta = factors(2) * indices([0, 1])
    out = ops.gemm(a, b, c=torch.full_like(a, math.nan), beta=beta, backend="triton")
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"tile_n": 192}, "tile_n is 192"),
        ({"tile_m": 256, "tile_n": 256}, "registers"),
        ({"tile_m": 256, "tile_n": 128, "tile_k": 256}, "shared memory"),
    ],
)
def test_impossible_tiles_are_refused(config, reason):
    a, b = operands(16, 16, 16, dtype=torch.float32)
    with pytest.raises(ValueError, match=reason):
        explain(ops.gemm, a, b, config=GemmConfig(**config), backend="triton")
