"""The strided copy, compiled for GPUs that are not here."""

import pytest
import torch

from .offline import compiled


def both_ways(rows, cols):
    from hybrid._backends.triton import copy

    odd, padded = (torch.empty(rows, n, dtype=torch.bfloat16) for n in (cols, 2048))
    copy(padded[:, :cols], odd)
    copy(odd, padded[:, :cols])


CASES = {"one": lambda: both_ways(64, 1001), "other": lambda: both_ways(5, 2046)}


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_new_sizes_compile_nothing_and_nothing_spills(target):
    reports = compiled(target, f"{__name__}:CASES", *CASES)
    assert reports["one"] == reports["other"]
    assert [kernel["spilled"] for kernel in reports["one"]] == [0, 0]
