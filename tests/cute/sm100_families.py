"""The kernel families that only Blackwell has, in the form of `families`."""

import torch

from hybrid import QuantizedTensor, ops
from hybrid.formats import FORMATS

from .families import H, I, fp32, ints, x


def q(name, *shape):
    format, (*batch, rows, k) = FORMATS[name], shape
    data = torch.empty(*batch, rows, k // format.element.per_byte, dtype=format.element.raw)
    scales = torch.empty(*batch, *format.scale_shape(rows, k), dtype=format.scale.raw)
    return QuantizedTensor(data, scales, name, fp32(()) if format.two_level else None)


def _dense(name):
    return lambda m, g: ops.gemm(q(name, m, H), q(name, H, H).T)


QUANTIZED = {
    **{name: _dense(name) for name in ("fp8_row", "mxfp8", "mxfp4", "nvfp4")},
    "mxfp8_act": lambda m, g: ops.gemm_act(
        *(q("mxfp8", m, H), q("mxfp8", g, 2 * I, H).mT, "swiglu"),
        cu_seqlens_m=ints(g + 1),
        quantize_to="mxfp8",
        amax=fp32(g),
    ),
    "mxfp8_dact": lambda m, g: ops.gemm_dact(
        *(q("mxfp8_e5m2", m, H), q("mxfp8", g, I, H).mT, x(m, 2 * I), "swiglu"),
        cu_seqlens_m=ints(g + 1),
        gate_interleave=32,
        row_scale=fp32(m),
        quantize_to="mxfp8",
    ),
    "nvfp4_masked": lambda m, g: ops.gemm(
        q("nvfp4", g, m, H), q("nvfp4", g, I, H).mT, masked_m=ints(g), signals=ints(g)
    ),
}
