"""The quantized Triton GEMM compiles for each GPU, fits it, and uses its fast instructions."""

import pytest
import torch
import triton
from packaging.version import Version

from hybrid import QuantizedTensor, ops
from hybrid._core.formats import FORMATS

from .offline import DEVICES, compiled
from .test_offline import N, fp32, ints, uses, x

pytestmark = [pytest.mark.offline, pytest.mark.timeout(300)]


def q(name, *shape):
    format, (*batch, rows, k) = FORMATS[name], shape
    data = x(*batch, rows, k // format.element.per_byte, dtype=torch.uint8)
    scales = x(*batch, *format.scale_shape(rows, k), dtype=format.scale.raw)
    return QuantizedTensor(data, scales, name, fp32() if format.two_level else None)


def int4(rows, group, dtype):
    parts = ((N // 2, torch.uint8), (N // group, dtype), (N // group, torch.uint8))
    data, scales, zeros = (x(7 * N, width, dtype=kind) for width, kind in parts)
    ops.gemm(x(rows, N, dtype=dtype), QuantizedTensor(data, scales, "int4", zero_points=zeros).T)


CASES = {
    "int4": lambda: int4(16, 128, torch.float16),
    "int4_more_rows": lambda: int4(128, 32, torch.bfloat16),
    "few_rows": lambda: ops.gemm(x(16, N), q("mxfp4", 7 * N, N).T),
    "more_rows": lambda: ops.gemm(x(128, N), q("mxfp4", 7 * N, N).T),
    "gpt_oss": lambda: ops.gemm_act(
        x(32, 2880), q("mxfp4", 32, 5760, 2880).mT, "swiglu_oai", gate_interleave=1,
        bias=x(32, 5760), cu_seqlens_m=ints(33), a_idx=ints(128),
    ),
    "fp8": lambda: ops.gemm(q("fp8_1x128", N, N), q("fp8_128x128", N, N).T),
    "fp8_weights": lambda: ops.gemm(x(N, N), q("fp8_128x128", N, N).T),
    "mxfp8": lambda: ops.gemm(q("mxfp8", N, N), q("mxfp8", N, N).T),
    "nvfp4": lambda: ops.gemm(q("nvfp4", N, N), q("nvfp4", N, N).T),
    "groups_of_k": lambda: ops.gemm(
        q("fp8_1x128", N, N), q("fp8_1x128", N, N).T, cu_seqlens_k=ints(9)
    ),
}  # fmt: skip
TARGETS = {
    "sm_80": ("int4", "few_rows", "fp8", "fp8_weights", "groups_of_k"),
    "sm_89": ("fp8", "fp8_weights", "mxfp8", "few_rows", "gpt_oss"),
    "sm_90": ("int4_more_rows", "few_rows", "more_rows", "gpt_oss", "fp8"),
    "sm_100": ("mxfp8", "nvfp4"),
    "sm_120": ("mxfp8", "nvfp4", "int4"),
    "gfx942": ("few_rows", "fp8"),
}


def gemm(target, name):
    kernels = compiled(target, f"{__name__}:CASES", *TARGETS[target])[name]
    return next(kernel for kernel in kernels if kernel["name"] == "gemm_kernel")


@pytest.mark.parametrize("target", TARGETS)
def test_default_configs_fit_in_shared_memory(target):
    for name in TARGETS[target]:
        assert gemm(target, name)["shared"] <= DEVICES[target].shared_memory, name


@pytest.mark.parametrize("name", ["few_rows", "more_rows"])
def test_fp4_weights_stream_into_wgmma_on_hopper(name):
    kernel = gemm("sm_90", name)
    assert uses(kernel, "wgmma.mma_async") and uses(kernel, "cp.async.cg")
    assert not uses(kernel, "ld.global")
    if name == "more_rows" and kernel["spilled"] and Version(triton.__version__) >= Version("3.9"):
        pytest.xfail("a limit that docs/getting-started.md states")
    assert not kernel["spilled"]


@pytest.mark.parametrize("target", ["sm_80", "sm_89"])
def test_fp8_weights_are_pipelined_without_spills_before_hopper(target):
    kernel = gemm(target, "fp8_weights")
    assert uses(kernel, "cp.async.cg") and not kernel["spilled"]


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
def test_fp8_is_multiplied_natively(target):
    assert any("e4m3.e4m3" in name for name in gemm(target, "fp8")["instructions"])


@pytest.mark.parametrize("target", ["sm_100", "sm_120"])
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_blackwell_uses_its_block_scaled_mma(target, name):
    assert any("block_scale" in name for name in gemm(target, name)["instructions"])


def test_two_ctas_of_128_rows_share_a_hopper_sm():
    assert 2 * gemm("sm_90", "more_rows")["shared"] + 1024 <= DEVICES["sm_90"].shared_memory
