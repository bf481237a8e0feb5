"""The layers build `Operands` by position, so a new row of the table must not shift theirs."""

import pytest
import torch

from hybrid._core.operands import Operands, layer_operands, paired_operands, plain_operands

LEADING = ("a", "b", "out", "postact", "c", "bias", "row_scale", "drow_scale", "alpha")
GROUPS = ("extents", "table", "a_idx")


def named(*names):
    return {name: name for name in names}


def test_plain_operands():
    assert plain_operands("a", "b", "out") == Operands(**named("a", "b", "out"))


def test_a_layers_unquantized_operands():
    got = layer_operands(LEADING, GROUPS, *((name, None, None) for name in ("a", "b", "postact")))
    assert got == Operands(**named(*LEADING, *GROUPS))


@pytest.mark.parametrize(("kind", "dtype"), [("zeros", torch.uint8), ("global", torch.float32)])
def test_a_layers_quantized_pair(kind, dtype):
    gate, up = torch.zeros(1, dtype=dtype), torch.ones(1, dtype=dtype)
    a, out = ("a", "a_scales", "a_global"), ("postact", "out_scales", "out_global")
    got = layer_operands(LEADING, GROUPS, a, ("b", "b_scales", gate), out)
    got = paired_operands(got, "b_up", "b_scales_up", up, "bias_up")
    names = named(*LEADING, *GROUPS, *a, *out, "b_scales", "b_up", "b_scales_up", "bias_up")
    assert got == Operands(**names, **{f"b_{kind}": gate, f"b_{kind}_up": up})
