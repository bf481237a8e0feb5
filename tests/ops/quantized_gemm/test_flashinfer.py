"""`grouped_gemm_nt_masked`, called as code written for FlashInfer calls it."""

import functools

import pytest
import torch

import hybrid
from hybrid import ops
from tests import reference
from tests.helpers import DEVICE, GPU, assert_same_bits, bits, factors, indices
from tests.ops.quantize.reference import VALUES

L, M, N, K = 3, 24, 136, 160
INPUTS = {
    "mxfp8": ("float8_e4m3fn", "float8_e8m0fnu", 32),
    "e5m2": ("float8_e5m2", "float8_e8m0fnu", 32),
    "mxfp4": ("float4_e2m1fn", "float8_e8m0fnu", 32),
    "mxfp4 of 16": ("float4_e2m1fn", "float8_e8m0fnu", 16),
    "nvfp4": ("float4_e2m1fn", "float8_e4m3fn", 16),
}


def operand(rows, ab_dtype, sf_dtype, sf_vec_size):
    """FlashInfer's pair, with NaN in the scales' padding, and its (l, rows, k) values."""
    if ab_dtype == "float4_e2m1fn":
        data = torch.randint(256, (L, rows, K // 2), dtype=torch.uint8)
        values = VALUES["e2m1"][torch.stack((data % 16, data // 16), -1).flatten(-2).long()]
    else:
        data = torch.randn(L, rows, K).to(getattr(torch, ab_dtype))
        values = data.double()
    low, high = (123, 127) if sf_dtype == "float8_e8m0fnu" else (0x20, 0x38)
    cols = K // sf_vec_size
    scales = torch.randint(low, high, (L, rows, cols), dtype=torch.uint8)
    values = values * scales.view(getattr(torch, sf_dtype)).double().repeat_interleave(
        sf_vec_size, -1
    )
    swizzled = torch.full((L, -(-rows // 128), -(-cols // 4), 32, 4, 4), 255, dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(cols), indexing="ij")
    swizzled[:, r // 128, c // 4, r % 32, r // 32 % 4, c % 4] = scales
    swizzled = swizzled.to(DEVICE).view(getattr(torch, sf_dtype)).permute(3, 4, 1, 5, 2, 0)
    return (data.to(DEVICE).permute(1, 2, 0), swizzled), values.to(DEVICE)


def problem(name, c_dtype):
    (lhs, a), (rhs, b) = (operand(rows, *INPUTS[name]) for rows in (M, N))
    out = torch.full((L, M, N), 3.0, device=DEVICE).to(getattr(torch, c_dtype)).permute(1, 2, 0)
    options = dict(zip(("ab_dtype", "sf_dtype", "sf_vec_size"), INPUTS[name], strict=True))
    return [lhs, rhs, out, indices([M, 0, 7])], {**options, "c_dtype": c_dtype}, a @ b.mT


@pytest.mark.parametrize(
    ("name", "c_dtype"),
    [
        *((name, "bfloat16" if GPU else "float16") for name in INPUTS),
        *(("nvfp4", dtype) for dtype in ("float16", "float32", "float8_e4m3fn", "float8_e5m2")),
    ],
)
def test_every_dtype(backend, name, c_dtype):
    args, options, product = problem(name, c_dtype)
    alpha, signals = factors(1, 1, L), torch.zeros(L, dtype=torch.int32, device=DEVICE)
    alpha[..., 2] = 100  # saturates e4m3
    options |= {
        "alpha": alpha,
        "alpha_dtype": "float32",
        "dst_signals": signals.view(torch.uint32),
        "sm_count": 4,
    }
    assert hybrid.explain(ops.grouped_gemm_nt_masked, *args, **options).backend == backend
    ops.grouped_gemm_nt_masked(*args, **options, mma_tiler_mn=(256, 256), cluster_shape_mn=(4, 4))

    dtype = args[2].dtype
    got, live = args[2].permute(2, 0, 1).float(), torch.arange(M, device=DEVICE) < args[3][:, None]
    exact = (product * alpha.view(L, 1, 1)).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    reference.assert_accurate(
        got[live], exact[live], exact.float().to(dtype).float()[live], depth=K
    )
    assert (got[~live] == 3).all() and signals.tolist() == [4] * L


def test_scales_under_other_shapes_and_out_in_another_order():
    (lhs, rhs, out, masked_m), options, _ = problem("nvfp4", "float16")
    run = functools.partial(ops.grouped_gemm_nt_masked, **options, backend="torch")
    run(lhs, rhs, out, masked_m)
    flat = bits(lhs[1]).permute(5, 2, 4, 0, 1, 3).view(L, -1)
    lhs, rhs = (lhs[0], flat.view(torch.int32).T), (rhs[0], rhs[1].permute(5, 2, 4, 0, 1, 3))
    assert_same_bits(run(lhs, rhs, torch.full((M, N, L), 3.0, device=DEVICE).half(), masked_m), out)


def test_compiles():
    args, options, _ = problem("nvfp4", "float16")
    run = functools.partial(ops.grouped_gemm_nt_masked, **options, backend="torch")
    expected = run(*args[:2], args[2].clone(), args[3])
    torch.compile(run, fullgraph=True, backend="aot_eager")(*args)
    assert_same_bits(args[2], expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sf_vec_size": 32}, ValueError, "sf_vec_size"),
        ({"c_dtype": "bfloat16"}, TypeError, "out has dtype torch.float16"),
        ({"ab_dtype": "float8_e4m3fn"}, ValueError, "ab_dtype"),
        ({"alpha": torch.ones(2, device=DEVICE)}, ValueError, "alpha"),
        ({"dst_signals": torch.zeros(L, device=DEVICE)}, TypeError, "dst_signals has dtype"),
        ({"dst_signals": indices([0] * (L + 1))}, ValueError, "dst_signals has shape"),
        ({"cluster_shape_mn": (1, 0)}, ValueError, r"cluster_shape_mn\[1\] is 0"),
        ({"mma_tiler_mn": 128}, TypeError, "mma_tiler_mn"),
    ],
)
def test_bad_options(change, error, message):
    args, options, _ = problem("nvfp4", "float16")
    with pytest.raises(error, match=message):
        ops.grouped_gemm_nt_masked(*args, **options | change)
    assert (args[2] == 3).all()


def test_too_few_scales():
    (lhs, rhs, *rest), options, _ = problem("nvfp4", "float16")
    with pytest.raises(ValueError, match=r"rhs\[1\] has shape"):
        ops.grouped_gemm_nt_masked(lhs, (rhs[0], lhs[1]), *rest, **options)
