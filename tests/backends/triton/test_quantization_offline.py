"""The quantization kernels, compiled for GPUs that are not here."""

import functools

import pytest
import torch

from hybrid import ops
from tests.ops.quantize.reference import FORMATS

from .offline import DEVICES, compiled

pytestmark = pytest.mark.offline


def round_trip(format, *shape):
    ops.quantize(torch.empty(shape, dtype=torch.bfloat16), format).dequantize()


def swizzle():
    offsets = torch.empty(5, dtype=torch.int32)
    swizzled = ops.swizzle_scales(torch.empty(300, 64, dtype=torch.uint8), cu_seqlens_m=offsets)
    ops.unswizzle_scales(swizzled, 300, 64, cu_seqlens_m=offsets)


def train():
    x, w1, w2 = (
        torch.empty(rows, 256, dtype=torch.bfloat16, requires_grad=True) for rows in (200, 512, 256)
    )
    ops.mlp(x, w1, w2, recipe="fp8").sum().backward()


CASES = {format: functools.partial(round_trip, format, 256, 8192) for format in FORMATS}
CASES["resized"] = functools.partial(round_trip, "nvfp4", 3, 1, 48)
CASES["swizzle"] = swizzle
RECIPES = {"fp8": train}


def test_hopper_has_wide_accesses_no_spills_and_one_kernel_for_all_sizes():
    reports = compiled("sm_90", f"{__name__}:CASES", *CASES)
    assert reports["resized"] == reports["nvfp4"]
    for format in FORMATS:
        *_, quantize, dequantize = reports[format]
        assert "ld.global.v4.b32" in quantize["instructions"], format
        assert "st.global.v4.b32" in dequantize["instructions"], format
        assert dequantize["shared"] == 0, format
    assert not any(kernel["spilled"] for kernels in reports.values() for kernel in kernels)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_120", "gfx942"])
def test_each_way_of_converting_compiles(target):
    """nvfp4 has e4m3 and e2m1 in it. sm_86 converts as sm_80 does, and sm_100 as sm_120."""
    reports = compiled(target, f"{__name__}:CASES", "nvfp4")
    assert [kernel["spilled"] for kernel in reports["nvfp4"]] == [0, 0, 0]
    assert all(kernel["shared"] <= DEVICES[target].shared_memory for kernel in reports["nvfp4"])


@pytest.mark.parametrize("target", ["sm_86", "gfx942"])
def test_a_recipe_compiles_without_fp8_instructions(target):
    kernels = compiled(target, f"{__name__}:RECIPES", "fp8")["fp8"]
    assert {"transposing_kernel", "dactivation_kernel"} <= {kernel["name"] for kernel in kernels}
    assert all(kernel["shared"] <= DEVICES[target].shared_memory for kernel in kernels)
