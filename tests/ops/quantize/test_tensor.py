"""QuantizedTensor's views, the errors of every op here, and PyTorch's modes."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils import _pytree

import hybrid
from hybrid import QuantizedTensor, ops
from tests.helpers import DEVICE, HALF, assert_same_bits, indices

from . import reference
from .reference import FORMATS


def values(*shape):
    return torch.randn(shape, dtype=HALF, device=DEVICE)


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def parts(q):
    return q.data, q.scales, q.global_scale


@pytest.mark.parametrize("format", FORMATS)
def test_views_and_rewrapping(format):
    q = ops.quantize(values(3, 2, 5, 256), format, backend="torch")
    exact = reference.dequantize(q)
    assert (q.mT.shape, q.mT.block_dim, q.mT.mT.block_dim) == ((3, 2, 256, 5), -2, -1)
    assert q.mT.data.data_ptr() == q.data.data_ptr() and q.mT.scales.shape == q.scales.mT.shape
    picked = torch.tensor([2, 0], device=DEVICE)
    views = [
        (q.mT[1], exact.mT[1]),
        (q[1:, -1], exact[1:, -1]),
        (q[2, 0].T, exact[2, 0].T),
        (q[picked], exact[[2, 0]]),
        (q[0, 0][None], exact[0, 0][None]),
        (q.mT.to("cpu"), exact.mT),
        (list(q)[2], exact[2]),
        (_pytree.tree_map(torch.clone, q.mT), exact.mT),
    ]
    for view, expected in views:
        again = QuantizedTensor(
            view.data, view.scales, format, view.global_scale, dim=view.block_dim
        )
        assert view.shape == again.shape == expected.shape
        assert torch.equal(reference.dequantize(again), expected)


def test_checkpoint_tensors_are_shared_and_keep_their_dtypes():
    data = zeros(4, 32).view(torch.float4_e2m1fn_x2)
    scales = zeros(4, 2).view(torch.float8_e8m0fnu)
    q = QuantizedTensor(data, scales, "mxfp4")
    assert (q.shape, q.T.data.dtype, q.T.scales.dtype) == ((4, 64), data.dtype, scales.dtype)
    data.view(torch.uint8).fill_(0xF2)
    scales.view(torch.uint8).fill_(128)
    assert q.dequantize(torch.float64, backend="torch")[3, :2].tolist() == [2, -12]


@pytest.mark.parametrize(
    ("format", "shape"),
    [("fp8_tensor", shape) for shape in [(), (1,), (2,), (2, 1, 1)]] + [("fp8_row", (2, 3))],
)
def test_scales_may_leave_out_dimensions_of_one(format, shape):
    scales = torch.rand(shape, device=DEVICE)
    q = QuantizedTensor(zeros(2, 3, 8).fill_(0x38), scales, format)  # ones
    expected = scales.reshape(*shape, *[1] * (3 - len(shape))).expand(2, 3, 8)
    assert torch.equal(q.dequantize(torch.float32, backend="torch"), expected)


def mx(*batch):
    return QuantizedTensor(zeros(*batch, 4, 64), zeros(*batch, 4, 2), "mxfp8")


def nv(global_scale):
    return QuantizedTensor(zeros(2, 4, 8), zeros(2, 4, 1), "nvfp4", global_scale)


ERRORS = {
    "format is 'int3'; expected one of 'fp8_tensor'": lambda: ops.quantize(values(2, 32), "int3"),
    "x has 48 values .* multiple of 32": lambda: ops.quantize(values(32, 48), "mxfp8"),
    "x has 2 values .* multiple of 16": lambda: ops.quantize(values(2, 32), "nvfp4", dim=0),
    "x has dtype torch.uint8": lambda: ops.quantize(zeros(2, 32), "mxfp8"),
    r"x has shape \(32,\)": lambda: ops.quantize(values(32), "mxfp8"),
    "dim is 0; expected one of the last": lambda: ops.quantize(values(32, 2, 32), "mxfp8", dim=0),
    "scale_rounding is 'down'": lambda: ops.quantize(values(2, 32), "mxfp8", scale_rounding="down"),
    "data has dtype torch.float8_e5m2": lambda: QuantizedTensor(
        zeros(4, 64).view(torch.float8_e5m2), zeros(4, 2), "mxfp8"
    ),
    "scales has dtype torch.uint8": lambda: QuantizedTensor(zeros(4, 8), zeros(4, 1), "fp8_row"),
    "scales is on meta": lambda: QuantizedTensor(zeros(4, 64), zeros(4, 2).to("meta"), "mxfp8"),
    r"has shape \(4, 2\); expected \(4, 4\)": lambda: QuantizedTensor(
        zeros(4, 64), zeros(4, 2), "mxfp4"
    ),
    "data has 40 values": lambda: QuantizedTensor(zeros(4, 40), zeros(4, 2), "mxfp8"),
    "global_scale is given": lambda: QuantizedTensor(zeros(4, 32), zeros(4, 1), "mxfp8", zeros()),
    r"global_scale has shape \(3,\)": lambda: nv(zeros(3, dtype=torch.float32)),
    "global_scale has .*float": lambda: nv(2.0),
    "Use .mT": lambda: mx(2).T,
    "only batch dimensions": lambda: mx(2)[0, 1],
    "expected at most 0": lambda: list(mx()),
    "index holds ...": lambda: mx(2)[..., 0],
    "use dequantize": lambda: mx().to(torch.float16),
    "dtype is torch.int8": lambda: mx().dequantize(torch.int8),
    "scales has dtype torch.float32": lambda: ops.swizzle_scales(zeros(4, 4, dtype=torch.float32)),
    r"scales has shape \(4,\)": lambda: ops.swizzle_scales(zeros(4)),
    "with a batch": lambda: ops.swizzle_scales(zeros(2, 4, 4), cu_seqlens_m=indices([0, 4])),
    r"expected \(2, 1, 32, 4, 4\)": lambda: ops.unswizzle_scales(zeros(1, 1, 32, 4, 4), 129, 4),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        ERRORS[message]()


def test_backward_is_refused_rather_than_dropped():
    x = values(2, 384).requires_grad_()
    y = ops.quantize(x, "mxfp4").T.dequantize(HALF)
    with pytest.raises(NotImplementedError, match="has no backward"):
        y.sum().backward()
    with torch.no_grad():
        assert_same_bits(ops.quantize(x, "mxfp4").T.dequantize(HALF), y.detach())


def test_explain_launches_nothing():
    def round_trip(x):
        return ops.quantize(x, "nvfp4", backend="triton").dequantize(backend="torch")

    steps = hybrid.explain(round_trip, values(4, 32)).steps
    assert [step.backend for step in steps] == ["triton", "torch"]


def pipeline(x, w):
    q = ops.quantize(x, w.format)
    wrapped = QuantizedTensor(q.data, q.scales, q.format, q.global_scale)
    scales = ops.unswizzle_scales(ops.swizzle_scales(q.scales), *q.scales.shape)
    return q.T, wrapped.dequantize(HALF), w[1].T.dequantize(HALF), scales


def assert_same_results(got, expected):
    assert (got[0].format, got[0].block_dim) == (expected[0].format, -2)
    assert_same_bits((*parts(got[0]), *got[1:]), (*parts(expected[0]), *expected[1:]))


@pytest.mark.timeout(120)
@pytest.mark.parametrize(("format", "compiler"), [("nvfp4", "inductor"), ("mxfp8", "aot_eager")])
def test_compiles_once_for_all_sizes(format, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True, backend=counter)
    w = ops.quantize(values(3, 7, 256), format)
    for rows in (140, 300):
        x = values(rows, 384)
        assert_same_results(compiled(x, w), pipeline(x, w))
    assert counter.frame_count == 1


def test_opcheck():
    x, name = values(2, 5, 384), "triton" if DEVICE.type == "cuda" else "torch"
    raw = torch.ops.hybrid.quantize(x, "nvfp4", True, name)
    offsets = indices([0, 2, 5])
    swizzled = ops.swizzle_scales(raw[1][0], cu_seqlens_m=offsets)
    torch.library.opcheck(torch.ops.hybrid.quantize, (x, "nvfp4", True, name))
    torch.library.opcheck(torch.ops.hybrid.dequantize, (raw[0], "nvfp4", HALF, *raw[1:], name))
    torch.library.opcheck(torch.ops.hybrid.swizzle_scales, (raw[1][0], offsets, name))
    torch.library.opcheck(torch.ops.hybrid.unswizzle_scales, (swizzled, 5, 24, offsets, name))


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_values():
    x, w = values(140, 384), ops.quantize(values(3, 7, 256), "nvfp4")
    pipeline(x, w)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = pipeline(x, w)
    for size in (100, 0.01):  # a smaller peak shows that the last one was cleared
        x.copy_(values(140, 384) * size)
        _pytree.tree_map(torch.Tensor.copy_, w, ops.quantize(values(3, 7, 256), "nvfp4"))
        graph.replay()
        assert_same_results(captured, pipeline(x, w))
