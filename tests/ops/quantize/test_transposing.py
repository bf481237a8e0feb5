"""The quantizers of FP8 training, against `ops.quantize`'s definition applied to each group."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from hybrid import _backends
from hybrid._core.formats import FORMATS
from hybrid.quantized import assemble
from tests.helpers import DEVICE, cumulative, indices, randn
from tests.recipes import rounded

from .reference import dequantize

LENGTHS = [44, 0, 129, 1, 128, 0]
each_format = pytest.mark.parametrize(
    ("format", "recipe"), [("fp8_1x128", "fp8"), ("mxfp8", "mxfp8")]
)


@pytest.fixture(params=["torch", "triton"])
def light(request):
    return _backends.adapter(request.param)


def poisoned_parts(format, *shape):
    fill = {torch.uint8: 0xFF, torch.float32: math.nan}
    parts = FORMATS[format].parts(shape)
    return [torch.full(size, fill[dtype], dtype=dtype, device=DEVICE) for size, dtype in parts]


def assert_quantized(values, x, recipe):
    torch.testing.assert_close(values, rounded(x.double().cpu(), recipe), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_token_blocks(light, dtype):
    """The offsets fall, and leave the rows, among more groups than one step of the scan takes."""
    lengths = torch.randint(300, (150,)) * torch.randint(2, (150,))
    cu, rows = cumulative(lengths.tolist(), dtype), int(lengths.sum()) - 77
    cu[[9, 129]] = -5
    bounds = cu.clamp(0, rows).cummax(0).values.tolist()
    blocks = [[[at, end] for at in range(start, end, 128)] for start, end in pairwise(bounds)]
    expected, count = [span for group in blocks for span in group], rows // 128 + 150
    offsets, spans = light.token_blocks(cu.repeat_interleave(2)[::2], rows, count)
    assert offsets.tolist() == cumulative([128 * len(group) for group in blocks]).tolist()
    assert spans.tolist() == expected + [[0, 0]] * (count - len(expected))


@each_format
@pytest.mark.sanitize
@pytest.mark.parametrize("gathered", [False, True])
def test_ragged_groups_among_nans(light, format, recipe, gathered):
    rows, cols, count = sum(LENGTHS) + 9, 160, 8
    x, cu = randn(rows, cols), cumulative(LENGTHS)
    x[sum(LENGTHS) :] = math.nan
    index = indices(range(rows)) * 7 % sum(LENGTHS) if gathered else None
    offsets, spans = light.token_blocks(cu, rows, count)
    by_rows, out = poisoned_parts(format, rows, cols), poisoned_parts(format, cols, 128 * count)
    light.quantize_transposed(x, FORMATS[format], index, spans, by_rows, out)

    live = (x[index] if gathered else x)[: sum(LENGTHS)]
    assert_quantized(dequantize(assemble(*by_rows, None, format))[: len(live)], live, recipe)
    padded = torch.cat([F.pad(g, (0, 0, 0, -len(g) % 128)) for g in live.split(LENGTHS)])
    assert offsets[-1] == len(padded)
    assert_quantized(dequantize(assemble(*out, None, format))[:, : len(padded)], padded.T, recipe)


@pytest.mark.parametrize(("major", "size"), [("row", 1e-20), ("col", 1e30)])
def test_a_strided_matrix_of_extreme_size(light, major, size):
    x = randn(129, 75, scale=size, dtype=torch.float32, major=major, offset=1)
    x[:, 3], x[128, 5] = 0, math.inf
    out = poisoned_parts("fp8_1x128", 75, 256)
    light.quantize_transposed(x, FORMATS["fp8_1x128"], None, None, None, out)
    values = dequantize(assemble(*out, None, "fp8_1x128"))
    assert values[5, 128:].isnan().all()
    x[128, 5], values[5, 128:] = 0, 0
    assert_quantized(values, F.pad(x.T, (0, 127)), "fp8")
