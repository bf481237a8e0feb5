"""Reads a `Problem` off the tensors of a checked call."""

import torch
from torch import Tensor

from .activations import ACTIVATIONS
from .call import GemmOptions, is_swizzled, product_shape, reads_c, result_dtype
from .device import Device
from .formats import FORMATS, Format, format_of
from .operands import OPERANDS, Operands
from .problem import TMA_ALIGNMENT, Epilogue, Grouping, Matrix, Problem
from .settings import allow_tf32
from .torch_internals import is_fake

_EPILOGUES = {"gemm_act": Epilogue.ACT, "gemm_dact": Epilogue.DACT}


def make_problem(options: GemmOptions, operands: Operands, device: Device) -> Problem:
    """`operands` include the results."""
    if device.kind != "cpu" and (options.sm_count or 0) > device.sm_count:
        raise ValueError(
            f"sm_count is {options.sm_count}; "
            f"expected at most the {device.sm_count} of {device.name}"
        )
    groups, (*_, m, n), k = product_shape(options, operands)
    a_format, quantize_to = (
        FORMATS[name] if name else None for name in (options.a_format, options.quantize_to)
    )
    blocked, dim = (n, -1) if options.b_blocks_along_n else (k, -2)
    b_format = (
        format_of(options.b_format, blocked, operands.b_scales, dim) if options.b_format else None
    )
    layouts = layouts_of(operands)._asdict()
    if not reads_c(options, operands):
        layouts["c"] = None
    formats = {"a": a_format, "b": b_format, "b_up": b_format}
    formats[options.quantized_result] = quantize_to
    for name, format in formats.items():
        if format and (elements := layouts[name]):
            layouts[name] = elements._replace(dtype=format.element.native)
    if swizzled := is_swizzled(operands.b_scales):
        assert a_format and b_format
        layouts["a_scales"] = _unswizzled(operands.a_scales, a_format, m, k)
        layouts["b_scales"] = _unswizzled(operands.b_scales, b_format, n, k).transposed
    return Problem(
        _EPILOGUES.get(options.op, Epilogue.LINEAR),
        Grouping(options.grouping),
        groups,
        m,
        n,
        k,
        Operands(**layouts),
        ACTIVATIONS[options.activation],
        sm_count=options.sm_count or device.sm_count,
        gate_interleave=options.gate_interleave,
        symmetric=options.op == "gemm_symmetric",
        allow_tf32=operands.a.dtype is torch.float32 and allow_tf32(),
        a_format=a_format,
        b_format=b_format,
        quantize_to=quantize_to,
        result_dtype=result_dtype(options, operands),
        swizzled_scales=swizzled,
        expected_m=options.expected_m,
        b_blocks_along_n=options.b_blocks_along_n,
        e8m0_scales=options.e8m0_scales,
        batch_invariant=options.batch_invariant,
    )


def layouts_of(operands: Operands) -> Operands:
    return Operands._make(
        _layout(name, value) if isinstance(value, Tensor) else None
        for name, value in operands._asdict().items()
    )


def matrix_of(tensor: Tensor) -> Matrix:
    """The layout of a 2-D or 3-D tensor. A stride that no element uses is set to suit TMA."""
    (rows, cols), (row_stride, col_stride) = tensor.shape[-2:], tensor.stride()[-2:]
    group_stride = tensor.stride(0) if tensor.ndim == 3 and tensor.shape[0] > 1 else 0
    if tensor.numel() == 0:
        return Matrix(tensor.dtype, rows, cols, 0, _padded(cols), 1)
    if rows == 1 and (cols == 1 or col_stride == 1):
        row_stride, col_stride = _padded(cols), 1
    elif rows == 1:
        row_stride = 1
    elif cols == 1:
        col_stride = _padded(rows) if row_stride == 1 else 1
    return Matrix(
        tensor.dtype, rows, cols, group_stride, row_stride, col_stride, is_aligned(tensor)
    )


def _padded(extent: int) -> int:
    return max(-(-extent // TMA_ALIGNMENT), 1) * TMA_ALIGNMENT


def is_aligned(tensor: Tensor) -> bool:
    # A fake tensor has no address, but allocations are aligned.
    start = tensor.storage_offset() * tensor.itemsize if is_fake(tensor) else tensor.data_ptr()
    return start % TMA_ALIGNMENT == 0


def _layout(name: str, tensor: Tensor) -> Matrix:
    axes = OPERANDS[name].axes
    if len(axes) == 2 and "_scales" not in name and "_zeros" not in name:
        return matrix_of(tensor)
    # Along a dimension of size 1 the stride is 0, so that any index finds the one element.
    steps = [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    if len(axes) == 2:
        return Matrix(tensor.dtype, *tensor.shape[-2:], *[0, *steps][-3:], is_aligned(tensor))  # type: ignore[call-arg]
    if len(axes) == 1:
        return Matrix(tensor.dtype, 1, tensor.shape[-1], [0, *steps][-2], 0, steps[-1])
    return Matrix(tensor.dtype, 1, 1, max(steps, default=0), 0, 0)


def _unswizzled(scales: Tensor, format: Format, rows: int, k: int) -> Matrix:
    """The layout that (groups, rows, K) scales would have in row-major order."""
    rows, blocks = format.scale_shape(rows, k)
    strides = (rows * blocks * (len(scales) > 1), blocks * (rows > 1), int(blocks > 1))
    return Matrix(scales.dtype, rows, blocks, *strides, is_aligned(scales))
