"""Quantized operands, and `check`, which holds a GEMM call on them to its contract."""

import math

import torch

import hybrid
from hybrid import QuantizedTensor, ops
from hybrid._core.formats import FORMATS
from tests import reference
from tests.helpers import DEVICE, GPU, HALF, Guard, randn
from tests.ops.quantize.reference import dequantize

# The interpreter's casts to bf16 misround, so results on the CPU are fp16.
OUT = {} if GPU else {"out_dtype": torch.float16}
_GROUPS = ("cu_seqlens_m", "cu_seqlens_k", "masked_m", "a_idx")
_VALUES = ("c", "bias", "alpha", "beta", "row_scale", "gate_interleave")
_OUTPUTS = {
    "gemm": ["out"],
    "gemm_symmetric": ["out"],
    "gemm_act": ["preact_out", "postact_out"],
    "gemm_dact": ["dpreact_out", "postact_out", "drow_scale"],
}


def _int4(format, shape, scale):
    """From a name such as "int4 64 float16 zeros", whose words may be left out from the end."""
    words = format.split()
    _, group, dtype, zeros = *words, *("int4", "32", "bfloat16", "")[len(words) :]
    *rows, k = shape
    blocks = (*rows, 1 if group == "row" else k // int(group))
    scales = 2 ** (3 * torch.rand(blocks, device=DEVICE) - 4) * scale
    scales = (scales * torch.randn(blocks, device=DEVICE).sign()).to(getattr(torch, dtype))
    data = torch.randint(256, (*rows, k // 2), dtype=torch.uint8, device=DEVICE)
    points = torch.randint(16, blocks, dtype=torch.uint8, device=DEVICE) if zeros else None
    return QuantizedTensor(data, scales, "int4", zero_points=points)


def quantized(format, *shape, scale=1.0):
    """Normal values whose size changes along both dimensions, so that a wrong scale shows."""
    if format.startswith("int4"):
        return _int4(format, shape, scale)
    *batch, rows, k = shape
    sizes = 2 ** (3 * torch.rand(*batch, rows // 16 + 1, k // 16 + 1, device=DEVICE) - 2)
    sizes = sizes.repeat_interleave(16, -2).repeat_interleave(16, -1)[..., :rows, :k]
    sizes = sizes * (0.5 + torch.rand(*batch, 1, 1, device=DEVICE))
    return ops.quantize(torch.randn(shape, device=DEVICE) * sizes * scale, format, backend="torch")


def rows_of(format, *shape):
    """An `a`: quantized, or 16-bit if `format` is None."""
    return randn(*shape) if format is None else quantized(format, *shape)


def weights(format, *shape):
    """An (..., N, K) weight that keeps the size of its input."""
    return quantized(format, *shape, scale=shape[-1] ** -0.5)


def poison_rows(a, outside):
    """Fills the rows of `a` where `outside` is true with NaN, and their own scales too."""
    if torch.is_tensor(a):
        a[outside] = math.nan
        return
    a._data[outside] = 0x7F
    if FORMATS[a.format].block_rows == 1:
        a._scales[outside] = math.nan if a._scales.is_floating_point() else 0xFF


def values(x):
    """In float64, from a reference that shares no code with hybrid."""
    return dequantize(x).to(DEVICE) if isinstance(x, QuantizedTensor) else x.double()


def check(op, a, b, *args, ran, **kwargs):
    """Calls a GEMM op and compares it with float64 on the dequantized inputs, to bf16's bound."""
    names = _OUTPUTS[op.__name__]
    passed = {name: kwargs[name] for name in names if name in kwargs}
    kwargs = kwargs if passed else {**OUT, **kwargs}
    plan = hybrid.explain(op, a, b, *args, **kwargs)
    print(plan)  # pytest shows this on failure
    assert ran in (None, plan.backend)

    groups = {name: kwargs[name] for name in _GROUPS if name in kwargs}
    terms = {name: kwargs[name] for name in _VALUES if name in kwargs}
    x, w = values(a), values(b)
    expect = getattr(reference, op.__name__)
    exact, own = (
        expect(x.to(dtype), w.to(dtype), *args, **terms, **groups, dtype=dtype)
        for dtype in (torch.float64, torch.bfloat16)
    )
    inside = reference.Product(x, w, torch.float64, **groups).group >= 0
    guards = {name: Guard(tensor, name) for name, tensor in passed.items()}

    returned = op(a, b, *args, **kwargs)
    results = [r if isinstance(r, tuple) else (r,) for r in (returned, exact, own)]
    for name, got, *expected in zip(names, *results, strict=True):
        if expected[0] is None or (name == "preact_out" and not kwargs.get("store_preact", True)):
            assert got is None, name
            continue
        if name in passed:
            guards[name].assert_intact(inside)
            got = got.masked_fill(~inside[..., None], 0)
        elif name != "drow_scale":
            default = HALF if torch.is_tensor(a) else torch.bfloat16
            assert got.dtype == kwargs.get("out_dtype", default), name
        assert not got[~inside].any(), f"{name}: rows outside every group are not zero"
        compared = [t.flatten() if name == "drow_scale" else t for t in (got, *expected)]
        reference.assert_accurate(*compared, name)
    return returned
