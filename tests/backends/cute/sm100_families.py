"""The kernel families that only Blackwell has, in the form of `families`."""

from functools import partial

import torch

from hybrid import QuantizedTensor, ops
from hybrid._core.formats import FORMATS
from tests.helpers import DEVICE

from .families import H, I, fp32, ints, x


def q(name, *shape):
    format, (*batch, rows, k) = FORMATS[name], shape
    data = torch.empty(*batch, rows, k // format.element.per_byte, dtype=format.element.raw)
    scales = torch.empty(*batch, *format.scale_shape(rows, k), dtype=format.scale.raw)
    return QuantizedTensor(data, scales, name, fp32(()) if format.two_level else None)


def with_e8m0_scales(format, *shape):
    values = torch.randn(shape) * 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1))
    values[..., 128:256] *= 8
    q = ops.quantize(values.to(DEVICE), format, scale_rounding="power_of_two", backend="torch")
    return QuantizedTensor(q.data, q.scales.to(torch.float8_e8m0fnu), format)


def flashinfer_call(a, b, masked_m, c_dtype, tile, cluster):
    """FlashInfer's masked GEMM on two batches, and its zeroed output as (l, m, n)."""
    format, shape = FORMATS[a.format], (len(a), a.shape[1], b.shape[1])
    out = torch.zeros(shape, device=a.device).to(getattr(torch, c_dtype))
    call = partial(
        ops.grouped_gemm_nt_masked,
        *((t.data.permute(1, 2, 0), ops.swizzle_scales(t.scales, backend="torch")) for t in (a, b)),
        *(out.permute(1, 2, 0), masked_m),
        ab_dtype=str(format.element.native).removeprefix("torch.").removesuffix("_x2"),
        sf_dtype=str(format.scale.native).removeprefix("torch."),
        c_dtype=c_dtype,
        sf_vec_size=format.block_k,
        alpha=a.global_scale * b.global_scale if format.two_level else None,
        mma_tiler_mn=(tile, tile),
        cluster_shape_mn=(cluster, cluster),
    )
    return call, out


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
