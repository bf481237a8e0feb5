"""Dequantization against the reference, and against transformers' MXFP4 decoder."""

import pytest
import torch

from hybrid import QuantizedTensor, ops
from hybrid._backends.triton import quantization as triton_quantize
from hybrid._core.formats import FORMATS as TABLE
from tests.helpers import DEVICE, HALF, Guard, cumulative, factors, indices, poisoned

from . import reference
from .reference import FORMATS, assert_same_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in Triton's interpreter


def every_byte(*shape):
    count = torch.Size(shape).numel()
    return (torch.randperm(count) % 256).to(DEVICE, torch.uint8).view(shape)


def random_parts(format, batch, rows, k):
    """Data and scales with every code in them, NaN and Inf included."""
    element, scale, height, width = FORMATS[format]
    shape = (*batch, -(-rows // (height or rows)), -(-k // (width or k)))
    data = every_byte(*batch, rows, k // 2 if element == "e2m1" else k)
    return data, factors(*shape) if scale == "fp32" else every_byte(*shape)


def wrap(format, data, scales):
    global_scale = factors(*data.shape[:-2], 1, 1) if format == "nvfp4" else None
    return QuantizedTensor(data, scales, format, global_scale)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_every_code_and_scale(backend, format, dtype):
    q = wrap(format, *random_parts(format, (2, 2), 131, 384))
    assert_same_values(q.dequantize(dtype), reference.dequantize(q))
    one = q[1, 0].T
    assert one.dequantize(dtype).mT.is_contiguous()
    assert_same_values(one.dequantize(dtype), reference.dequantize(one))


@pytest.mark.parametrize("shape", [(576, 256), (130, 200), (1, 3)])
def test_partial_blocks_of_a_deepseek_checkpoint(backend, shape):
    data, scales = random_parts("fp8_128x128", (), *shape)
    q = QuantizedTensor(data.view(torch.float8_e4m3fn), scales, "fp8_128x128")
    assert_same_values(q.dequantize(HALF), reference.dequantize(q))


@pytest.mark.parametrize("format", ["fp8_128x128", "mxfp4"])
def test_column_major_and_odd_views(backend, format):
    data, scales = random_parts(format, (3,), 136, 256)
    q = wrap(format, data.mT.contiguous().mT, scales.mT.contiguous().mT)
    assert q.dequantize(HALF).mT.is_contiguous()
    assert_same_values(q.dequantize(HALF), reference.dequantize(q))
    shifted = torch.nn.functional.pad(data, (1, 2))[..., 1:-2]
    q = wrap(format, shifted, scales)[::2]
    assert_same_values(q.dequantize(HALF), reference.dequantize(q))


def test_mxfp4_agrees_with_transformers(backend):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = every_byte(3, 40, 12, 16)
    scales = torch.randint(100, 150, (3, 40, 12), dtype=torch.uint8, device=DEVICE)
    theirs = convert_moe_packed_tensors(blocks.cpu(), scales.cpu(), dtype=torch.float32)
    ours = QuantizedTensor(blocks, scales, "mxfp4").mT.dequantize(torch.float32)
    assert_same_values(ours, theirs)


@pytest.mark.parametrize("extents", ["row_counts", "group_sizes", "group_offsets"])
def test_only_what_a_grouped_gemm_reads_is_written(extents):
    lengths = [70, 0, 1, 32, 0, 45, 900, -3]
    q = wrap("nvfp4", *random_parts("nvfp4", (len(lengths),), 70, 288))
    out = poisoned(*q.shape).fill_(7)
    guard = Guard(out)
    tensor = cumulative(lengths, torch.int64) if extents == "group_offsets" else indices(lengths)
    parts = (q.data, q.scales, q.global_scale)
    triton_quantize.dequantize(out, *parts, TABLE["nvfp4"], **{extents: tensor})

    first_skipped = indices(lengths if extents == "row_counts" else [70 * (n > 0) for n in lengths])
    needed = torch.arange(70, device=DEVICE) < first_skipped[:, None]
    guard.assert_intact(needed)
    assert_same_values(out[needed], reference.dequantize(q)[needed.cpu()])


def test_lazily_negated_views(backend):
    x = torch.randn(4, 32, dtype=torch.cfloat, device=DEVICE).conj().imag
    q, plain = ops.quantize(x, "fp8_row"), ops.quantize(x.resolve_neg(), "fp8_row")
    assert_same_values(q.dequantize(torch.float32), reference.dequantize(plain))
    scales = torch.complex(plain.scales, -plain.scales).conj().imag
    q = QuantizedTensor(plain.data, scales, "fp8_row")
    assert_same_values(q.dequantize(torch.float32), reference.dequantize(plain))
