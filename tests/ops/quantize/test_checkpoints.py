"""A QuantizedTensor as a model holds it: sharded, refitted, saved, and in a checkpoint's dtypes."""

import io

import pytest
import torch
from torch.utils import _pytree

from hybrid import QuantizedTensor, ops
from tests.helpers import DEVICE, randn
from tests.ops.quantized_gemm.cases import check, quantized

from .reference import FORMATS, dequantize

each_format = pytest.mark.parametrize("format", [*FORMATS, "int4 row", "int4 64 float16 zeros"])


def assert_same(q, expected):
    def described(q):
        return q.format, q.shape, q.block_dim, q.data.dtype, q.scales.dtype

    assert described(q) == described(expected)
    assert torch.equal(dequantize(q), dequantize(expected))


@each_format
def test_narrow_is_a_view_of_the_values(format):
    whole = quantized(format, 3, 140, 320)
    for q, exact in ((whole, dequantize(whole)), (whole.mT, dequantize(whole).mT)):
        for dim in (1, -1):
            for span in ((0, 128), (128, q.shape[dim] - 128), (128, 0)):
                part = q.narrow(0, -2, 2).narrow(dim, *span)
                assert part.data.untyped_storage().data_ptr() == q.data.untyped_storage().data_ptr()
                values = part.dequantize(torch.float32, backend="torch").cpu()
                assert torch.equal(values, exact[1:].narrow(dim, *span).float())


@each_format
def test_copy_refits_what_was_wrapped(format):
    q, other = quantized(format, 2, 8, 128), quantized(format, 2, 8, 128)
    alias, first = _pytree.tree_map(torch.Tensor.detach, q), dequantize(q[0])
    target = q[1].T
    assert target.copy_(other[1].T) is target
    assert torch.equal(dequantize(alias), torch.stack((first, dequantize(other[1]))))


@each_format
@pytest.mark.parametrize("dim", [0, 1])
def test_copy_reads_an_overlapping_source_before_it_writes(format, dim):
    q = quantized(format, 384, 384)
    source, target = q.narrow(dim, 0, 256), q.narrow(dim, 128, 256)
    expected = dequantize(source)
    assert torch.equal(dequantize(target.copy_(source)), expected)


def nvfp4(global_scale):
    q = quantized("nvfp4", 2, 4, 32)
    scale = None if global_scale is None else torch.tensor(global_scale, device=DEVICE)
    return QuantizedTensor(q.data, q.scales, "nvfp4", scale)


@pytest.mark.parametrize(
    ("make", "make_other"),
    [
        (lambda: nvfp4(2.0), lambda: nvfp4([3.0, 3.0])),
        (lambda: nvfp4([2.0, 3.0]), lambda: nvfp4(None)),
        (lambda: quantized("int4 32 float32 zeros", 4, 64), lambda: quantized("int4", 4, 64)),
    ],
)
def test_copy_takes_whatever_it_can_hold_exactly(make, make_other):
    other = make_other()
    assert torch.equal(dequantize(make().copy_(other)), dequantize(other))


REFUSED = {
    "other.global_scale varies": lambda: (nvfp4(2.0), nvfp4([3.0, 4.0])),
    "other has global_scale": lambda: (nvfp4(None), nvfp4(2.0)),
    "other has type Tensor": lambda: (nvfp4(None), randn(2, 4, 32)),
    "expected the format and shape": lambda: (nvfp4(None), quantized("mxfp4", 2, 4, 32)),
    "block_dim of -1": lambda: (quantized("mxfp4", 32, 32), quantized("mxfp4", 32, 32).T),
    "other.scales has shape": lambda: (quantized("int4", 4, 64), quantized("int4 64", 4, 64)),
    "so that none rounds": lambda: (quantized("int4", 4, 64), quantized("int4 32 float32", 4, 64)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_copy_writes_nothing(message):
    q, other = REFUSED[message]()
    before = dequantize(q)
    with pytest.raises((ValueError, TypeError), match=message):
        q.copy_(other)
    assert torch.equal(dequantize(q), before)


@pytest.mark.parametrize(
    ("format", "span", "message"),
    [
        ("mxfp4", (1, 16, 32), "multiples of 32"),
        ("fp8_128x128", (0, 0, 2), "multiples of 128"),
        ("int4 row", (1, 1, 2), "multiples of 2"),
        ("fp8_row", (0, 2, 3), r"start \+ length is 5"),
        ("fp8_row", (2, 0, 1), "dim is 2"),
    ],
)
def test_narrow_refuses_to_cut_a_block(format, span, message):
    with pytest.raises(ValueError, match=message):
        quantized(format, 4, 64).narrow(*span)


@each_format
def test_safetensors_and_torch_load_restore_everything(format, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    shared = nvfp4(2.0)
    tensors = {"a.": quantized(format, 2, 8, 256).narrow(-1, 128, 128).mT, "b.": shared}
    tensors["c."] = QuantizedTensor(
        shared.data + 1, shared.scales.clone(), "nvfp4", shared.global_scale
    )
    state = {key: t for name, q in tensors.items() for key, t in q.state_dict(name).items()}
    safetensors.save_file(state, tmp_path / "file")
    state, file = safetensors.load_file(tmp_path / "file"), io.BytesIO()
    torch.save(tensors, file)
    file.seek(0)
    for name, loaded in torch.load(file).items():
        assert_same(loaded, tensors[name])
        assert_same(QuantizedTensor.from_state_dict(state, name), tensors[name])
    with pytest.raises(ValueError, match=r"lacks \['d\.data'"):
        QuantizedTensor.from_state_dict(state, "d.")
    with pytest.raises(TypeError, match=r"a\.block_dim has type int"):
        QuantizedTensor.from_state_dict(state | {"a.block_dim": -1}, "a.")


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_row", "nvfp4", "int4 row float16 zeros"])
def test_shards_that_share_scales_go_in_one_file(format, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    q = quantized(format, 8, 64)
    shards = {"a.": q.narrow(1, 0, 32), "b.": q.narrow(1, 32, 32)}
    state = {key: t for name, q in shards.items() for key, t in q.state_dict(name).items()}
    safetensors.save_file(state, tmp_path / "file")
    state = safetensors.load_file(tmp_path / "file")
    for name, shard in shards.items():
        assert_same(QuantizedTensor.from_state_dict(state, name), shard)


@pytest.mark.parametrize(
    ("format", "data_dtype", "scale_dtype"),
    [
        ("fp8_row", torch.float8_e4m3fn, torch.bfloat16),
        ("fp8_tensor", torch.float8_e4m3fn, torch.float16),
        ("fp8_128x128", torch.float8_e4m3fn, torch.float8_e8m0fnu),
        ("fp8_1x128", torch.uint8, torch.uint8),
        ("mxfp4", torch.int8, torch.uint8),
    ],
)
def test_a_checkpoints_dtypes_are_kept_and_shared(format, data_dtype, scale_dtype):
    clean = ops.quantize(randn(24, 160), format, scale_rounding="power_of_two", backend="torch")
    if scale_dtype.itemsize > 1:
        scales = clean.scales.to(scale_dtype)
    elif format == "mxfp4":
        scales = clean.scales.clone()
    else:
        scales = clean.scales.to(torch.float8_e8m0fnu).view(scale_dtype)
    stored = torch.zeros_like(scales.view(torch.uint8)).view(scale_dtype)
    q = QuantizedTensor(clean.data.view(data_dtype), stored, format)
    q.dequantize(backend="torch")
    stored.copy_(scales)
    assert (q.data.dtype, q.scales.dtype) == (data_dtype, scale_dtype)
    assert torch.equal(q.dequantize(torch.float64, backend="torch").cpu(), dequantize(clean))
    assert_same(QuantizedTensor.from_state_dict(q.T.state_dict()), q.T)
    check(ops.gemm, randn(5, 160), q.T, ran=None)


def test_int4_and_narrow_compile():
    def run(x, w):
        q = ops.quantize(x, "int4", group_size=32).narrow(0, 1, 2)
        again = QuantizedTensor(w.data, w.scales, "int4", zero_points=w.zero_points)
        return ops.gemm(q, again.narrow(0, 8, 8).T)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    x, w = randn(5, 128), quantized("int4 64 float16 zeros", 16, 128)
    assert torch.equal(compiled(x, w), run(x, w))
