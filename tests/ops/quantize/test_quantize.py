"""ops.quantize against the reference, bit for bit."""

import math

import pytest
import torch

from hybrid import ops
from tests.helpers import DEVICE, assert_same_bits, poisoned, randn

from . import reference
from .reference import FORMATS, raw

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in Triton's interpreter
MX = ["mxfp8", "mxfp8_e5m2", "mxfp4"]
ROUNDINGS = [(format, "up") for format in FORMATS] + [(format, "floor") for format in MX]
BF16 = torch.bfloat16


def check(x, format, rounding="up", dim=-1):
    x = x.to(DEVICE)
    q = ops.quantize(x, format, dim=dim, scale_rounding=rounding)
    assert (q.shape, q.format, q.device) == (x.shape, format, x.device)
    if dim % x.ndim == x.ndim - 2:
        x, q = x.mT, q.mT
    assert q.block_dim == -1 and q.data.is_contiguous() and q.scales.is_contiguous()
    data, scales, global_scale = reference.quantize(x, format, rounding)
    assert_same_bits(q.global_scale if global_scale is None else raw(q.global_scale), global_scale)
    assert_same_bits(raw(q.scales), scales, "scales")
    assert_same_bits(raw(q.data), data, "data")
    return q


def varied(*shape):
    """Normal values whose size changes every 16 columns."""
    sizes = 2.0 ** torch.randint(-6, 6, (*shape[:-1], -(-shape[-1] // 16)))
    return torch.randn(shape) * sizes.repeat_interleave(16, -1)[..., : shape[-1]]


@pytest.mark.parametrize(("format", "rounding"), ROUNDINGS)
def test_random_batches_zeros_and_extremes(backend, format, rounding):
    check(poisoned(2, 131, 256, dtype=BF16).copy_(varied(2, 131, 256)), format, rounding)

    # Every finite bf16, first in order and then among its neighbours within a factor of 2^16.
    every = torch.arange(0x7F80, dtype=torch.int16).view(BF16)
    mixed = every[(torch.arange(0x7F80) + torch.randint(2048, (0x7F80,))).argsort()]
    signs = torch.randint(2, (0x7F80,)) * 2 - 1
    check(torch.stack((every, -every, mixed * signs)).view(3, 85, 384), format, rounding)

    sizes = torch.tensor([0.0, -0.0, 2.0**-133, 2.0**-126, 2.0**-115, 2.0**-100, 2.0**-25, 3e38])
    check(((torch.rand(8, 3, 256) * 2 - 1) * sizes[:, None, None]).to(BF16), format, rounding)


@pytest.mark.parametrize("format", FORMATS)
def test_ties_and_their_fp32_neighbours(backend, format):
    """Rounding through fp16, or an approximate division, would move some of these."""
    element, scale = FORMATS[format][:2]
    largest, ties = reference.magnitudes(element)[-1], reference.midpoints(element)
    scales = 2.0 ** torch.linspace(-135, 110, 8, dtype=torch.float64).round()[:, None, None]
    if scale != "e8m0":
        scales[1::2] *= 1 + torch.rand(4, 1, 1)
    x = (ties[torch.randint(len(ties), (8, 32, 256))] * scales).float()
    x = (x.view(torch.int32) + torch.randint(-2, 3, x.shape, dtype=torch.int32)).clamp(min=0)
    x = x.view(torch.float32) * (torch.randint(2, x.shape) * 2 - 1)
    x[..., ::16] = (largest * scales).float()
    check(x, format)
    # One step above the largest element, "up" must take the next power of two.
    x[..., ::16] = x[..., ::16].nextafter(torch.tensor(math.inf))
    check(x, format)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_and_inf_spoil_their_own_block_only(backend, format):
    x = torch.randn(4, 130, 256).to(BF16)
    x[0, 3, 5], x[1, 129, 255], x[2, 64, 130] = math.nan, math.inf, -math.inf
    x[3] = 0
    values = reference.dequantize(check(x, format))
    height, width = FORMATS[format][2:]
    assert values[0].isnan().sum() == (height or 130) * (width or 256)
    assert values[~x.isfinite()].isnan().all() and not values.isinf().any()
    assert not values[3].any()


@pytest.mark.parametrize("format", FORMATS)
def test_either_dimension_and_either_major_order(backend, format):
    x = poisoned(2, 384, 72, dtype=BF16).copy_(varied(2, 384, 72))
    x[1, 200, 70] = math.nan
    check(x, format, dim=-2)
    check(x[0], format, dim=0)
    check(randn(384, 40, dtype=BF16, major="col"), format, dim=0)


@pytest.mark.parametrize("format", ["fp8_1x128", "nvfp4"])
def test_odd_strides_and_fp16(backend, format):
    x = poisoned(3, 2, 5, 256, dtype=torch.float16, offset=1, align=1).copy_(varied(3, 2, 5, 256))
    x[0, 0, 0] *= 2.0**-18  # subnormals
    check(x, format)
    check(x[..., ::2], format)
    check(x.transpose(0, 1)[..., ::2], format, dim=3)
    check(x[:1, 0, :1, ::2].expand(2, 7, 128), format)


@pytest.mark.parametrize(
    ("format", "k"), [("fp8_tensor", 77), ("fp8_row", 77), ("fp8_row", 7168), ("fp8_row", 16400)]
)
def test_rows_of_any_length(backend, format, k):
    check(varied(3, k).to(BF16), format)


@pytest.mark.parametrize("format", FORMATS)
def test_empty(backend, format):
    for shape in [(0, 384), (0, 3, 384), (2, 0, 384), (3, 0)]:
        x = torch.empty(shape, dtype=BF16, device=DEVICE)
        q = ops.quantize(x, format)
        assert q.shape == q.dequantize().shape == shape
        assert torch.equal(raw(q.scales), reference.quantize(x, format)[1])


def test_up_saturates_nothing_and_floor_may(backend):
    x = torch.full((1, 32), 7.0, dtype=BF16)
    assert reference.dequantize(check(x, "mxfp4", "up")).unique().tolist() == [8]
    assert reference.dequantize(check(x, "mxfp4", "floor")).unique().tolist() == [6]


@pytest.mark.parametrize("format", ["mxfp4", "fp8_1x128"])
def test_more_than_2_to_the_31_elements(big_gpu, format):
    x = torch.zeros(2**18 + 8, 8192, dtype=BF16, device=DEVICE)
    x[-8:] = torch.randn(8, 8192)
    q, tail = ops.quantize(x, format), check(x[-8:], format)
    del x
    assert_same_bits((q.data[-8:], q.scales[-8:]), (tail.data, tail.scales))
    reference.assert_same_values(q.dequantize()[-8:], reference.dequantize(tail))


@pytest.mark.parametrize("format", ["fp8_1x128", "fp8_128x128"])
@pytest.mark.parametrize(("k", "dim"), [(192, -1), (1, -1), (333, -1), (200, -2)])
def test_a_last_block_may_be_partial(backend, format, k, dim):
    x = poisoned(2, 131, k, dtype=BF16).copy_(varied(2, 131, k))
    q = ops.quantize(x.mT if dim == -2 else x, format, dim=dim)
    q = q.mT if dim == -2 else q
    padded = torch.nn.functional.pad(x, (0, -k % 128))
    data, scales, _ = reference.quantize(padded, format, "up")
    assert_same_bits(raw(q.scales), scales, "scales")
    assert_same_bits(raw(q.data), data[..., :k], "data")
    assert_same_bits(
        q.dequantize(torch.float32), ops.quantize(padded, format).dequantize(torch.float32)[..., :k]
    )
