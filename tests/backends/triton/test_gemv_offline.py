"""The matrix-vector kernel, compiled for GPUs that are not here."""

from functools import partial

import pytest
import torch

from hybrid import ops

from .offline import compiled


def moe(format, activation_format=None, tokens=1, experts=8):
    top_k, hidden = 4, 2048

    def bf16(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    weights = bf16(experts, 256, hidden), bf16(experts, hidden, 128)
    weights = [ops.quantize(w, format, backend="torch") if format else w for w in weights]
    routing = torch.zeros(tokens, top_k, dtype=torch.int32), bf16(tokens, top_k)
    options = {"b2": bf16(experts, hidden), "activation_format": activation_format}
    ops.moe(bf16(tokens, hidden), *routing, *weights, **options)


CASES = {
    "bf16": partial(moe, None),
    "fp8": partial(moe, "fp8_128x128", "fp8_1x128"),
    "fp8_row": partial(moe, "fp8_row", "fp8_row"),
    "mxfp4": partial(moe, "mxfp4"),
    "int4": partial(moe, "int4"),
    "other counts": partial(moe, None, tokens=3, experts=5),
}


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_two_launches_with_wide_loads_and_no_spills(target):
    reports = compiled(target, f"{__name__}:CASES", *CASES)
    assert reports["bf16"] == reports["other counts"]
    for name, kernels in reports.items():
        assert [(k["name"], k["spilled"]) for k in kernels] == [("gemv_kernel", 0)] * 2, name
        for kernel in kernels if target == "sm_90" else ():
            assert kernel["dependent"] and "griddepcontrol.wait" in kernel["instructions"]
            assert "ld.global.cg.v4.b32" in kernel["instructions"]
