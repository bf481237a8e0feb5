"""`grouped_gemm_nt_masked`: FlashInfer's signature, on the masked GEMM."""

from typing import Any

import torch
from torch import Tensor

from hybrid._autograd.gemm import run_gemm
from hybrid._core.call import GemmOptions
from hybrid._core.checks import check_count, check_shape, check_tensor
from hybrid._core.formats import FORMATS, Format, check_blocks, swizzled_shape
from hybrid._core.operands import FLOATS, SIGNALS, Operands
from hybrid._core.settings import forced_backend, is_batch_invariant
from hybrid.config import GemmConfig

_FORMATS = {  # by ab_dtype, sf_dtype and sf_vec_size
    ("float8_e4m3fn", "float8_e8m0fnu", 32): "mxfp8",
    ("float8_e5m2", "float8_e8m0fnu", 32): "mxfp8_e5m2",
    ("float4_e2m1fn", "float8_e8m0fnu", 32): "mxfp4",
    ("float4_e2m1fn", "float8_e8m0fnu", 16): "mxfp4_16",
    ("float4_e2m1fn", "float8_e4m3fn", 16): "nvfp4",
}
_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_OUTPUTS = {**_FLOATS, "float8_e4m3fn": torch.float8_e4m3fn, "float8_e5m2": torch.float8_e5m2}


def grouped_gemm_nt_masked(
    lhs: tuple[Tensor, Tensor],
    rhs: tuple[Tensor, Tensor],
    out: Tensor,
    masked_m: Tensor,
    *,
    ab_dtype: str,
    sf_dtype: str,
    c_dtype: str,
    sf_vec_size: int,
    dst_signals: Tensor | None = None,
    sm_count: int | None = None,
    alpha: Tensor | None = None,
    alpha_dtype: str | None = None,
    mma_tiler_mn: tuple[int, int] = (128, 128),
    cluster_shape_mn: tuple[int, int] = (1, 1),
    expected_m: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """``out[:masked_m[g], :, g] = alpha[g] * a[..., g] @ b[..., g].T``, block-scaled. Returns out.

    Args:
        lhs, rhs: (a, sfa) and (b, sfb). a is (m, k, l) and b is (n, k, l), with k/2 for fp4. The
            scales are M32x4 bytes, under any shape and dtype.
        out: (m, n, l). Its other rows are left as they are.
        masked_m: (l,), the rows of each group.
        ab_dtype, sf_dtype, sf_vec_size: the elements, the scales, and how many share a scale.
        c_dtype: the dtype of `out`. FP8 saturates.
        dst_signals, sm_count, expected_m: as `signals`, `sm_count` and `expected_m` in `gemm`.
        alpha, alpha_dtype: l factors, and their dtype.
        mma_tiler_mn, cluster_shape_mn: the tile and cluster on SM100. Other GPUs ignore them.
    """
    format = _lookup(
        "(ab_dtype, sf_dtype, sf_vec_size)", (ab_dtype, sf_dtype, sf_vec_size), _FORMATS
    )
    dtype = _lookup("c_dtype", c_dtype, _OUTPUTS)
    check_tensor("out", out, (dtype,), ndim=3)
    a, a_scales = _operand("lhs", lhs, FORMATS[format], out.device)
    b, b_scales = _operand("rhs", rhs, FORMATS[format], out.device)
    groups, m, width = a.shape
    check_shape("rhs[0]", rhs[0], (b.shape[1], width, groups))
    check_shape("out", out, (m, b.shape[1], groups))
    if not isinstance(masked_m, Tensor):
        raise TypeError(f"masked_m has type {type(masked_m).__name__}; expected a tensor")
    if dst_signals is not None:
        check_tensor("dst_signals", dst_signals, SIGNALS, out.device)
        check_shape("dst_signals", dst_signals, (groups,))
    if alpha is not None:
        dtypes = FLOATS if alpha_dtype is None else (_lookup("alpha_dtype", alpha_dtype, _FLOATS),)
        check_tensor("alpha", alpha, dtypes, out.device)
        alpha = alpha.reshape(-1).float()
        check_shape("alpha, flattened,", alpha, (groups,))
    tile_m, tile_n = _sizes("mma_tiler_mn", mma_tiler_mn)
    cluster_m, cluster_n = _sizes("cluster_shape_mn", cluster_shape_mn)
    hints = GemmConfig(tile_m=tile_m, tile_n=tile_n, cluster_m=cluster_m, cluster_n=cluster_n)
    how = ("gemm", "masked_m", forced_backend(backend), sm_count, hints)
    operands = Operands(
        a,
        b.mT,
        out.permute(2, 0, 1),
        alpha=1.0 if alpha is None else alpha,
        signals=dst_signals,
        extents=masked_m,
        a_scales=a_scales,
        b_scales=b_scales,
    )
    options = GemmOptions(*how, a_format=format, b_format=format, expected_m=expected_m)
    run_gemm(options._replace(batch_invariant=is_batch_invariant()), operands)
    return out


def _lookup(argument: str, value: Any, table: dict[Any, Any]) -> Any:
    if value not in list(table):  # a list, since the value may have no hash
        raise ValueError(f"{argument} is {value!r}; expected one of {list(table)}")
    return table[value]


def _pair(argument: str, value: Any) -> Any:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{argument} has type {type(value).__name__}; expected a pair")
    return value


def _sizes(argument: str, value: Any) -> Any:
    for index, size in enumerate(_pair(argument, value)):
        check_count(f"{argument}[{index}]", size, 1)
    return value


def _operand(name: str, pair: Any, format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """The (l, rows, k) bytes of the elements, and the (l, rm, rk, 32, 4, 4) bytes of the scales."""
    data, scales = _pair(name, pair)
    check_tensor(f"{name}[0]", data, (torch.uint8, torch.int8, format.element.native), device, 3)
    check_tensor(f"{name}[1]", scales, (torch.uint8, torch.int32, format.scale.native), device)
    rows, width, groups = data.shape
    k = width * format.element.per_byte
    check_blocks(f"{name}[0]", k, format)
    shape = swizzled_shape((groups, *format.scale_shape(rows, k)))
    count, needed = scales.numel(), shape[0] * shape[1] * shape[2] * 512
    span = 1 + sum(
        [(size - 1) * step for size, step in zip(scales.shape, scales.stride(), strict=True)]
    )
    if count * scales.element_size() != needed or (count and span != count):
        raise ValueError(
            f"{name}[1] has shape {tuple(scales.shape)} and strides {scales.stride()}; expected "
            f"{needed} bytes with no gaps, in the M32x4 order {shape}"
        )
    in_memory_order = scales.as_strided((count,), (1,))
    return data.view(torch.uint8).permute(2, 0, 1), in_memory_order.view(torch.uint8).view(shape)
