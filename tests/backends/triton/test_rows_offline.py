"""The row kernels, compiled for GPUs that are not here."""

import pytest
import torch

from .offline import compiled


def launch_all(tokens, top_k, experts, width):
    from hybrid._backends import triton as kernels

    def bf16(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    rows = torch.empty(tokens, top_k, dtype=torch.int32)
    x, y, weights = bf16(tokens, width), bf16(rows.numel(), width), bf16(tokens, top_k)
    cu_seqlens, scale = rows.new_empty(experts + 1), torch.empty(rows.numel())
    kernels.sort_weights(weights, rows, len(y))
    kernels.unsort(scale, rows, weights.dtype)
    kernels.combine(y, rows, weights)
    kernels.combine(y, rows, None)
    kernels.bias_dots(x, bf16(experts, width), rows.long())
    kernels.group_sums(y, cu_seqlens, None, None)
    kernels.group_sums(x, cu_seqlens, rows.flatten(), scale)


CASES = {"one": lambda: launch_all(32, 8, 128, 2048), "other": lambda: launch_all(1, 1, 3, 2888)}


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_each_compiles_once_with_wide_loads_and_no_spills(target):
    reports = compiled(target, f"{__name__}:CASES", *CASES)
    assert reports["one"] == reports["other"]
    assert [kernel["spilled"] for kernel in reports["one"]] == [0] * 7
    if target == "sm_90":
        for kernel in reports["one"][2:]:
            assert "ld.global.v4.b32" in kernel["instructions"], kernel["name"]
