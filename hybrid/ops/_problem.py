"""Turns a checked `Call` into the `Problem` that backends plan for."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from ..device import Device
from ..formats import FORMATS, Format
from ..problem import Epilogue, Grouping, Matrix, Problem, Scales, Vector
from ._call import Call, Geometry, Shape, is_swizzled, quantized_result

_EPILOGUES = {"gemm_act": Epilogue.ACT, "gemm_dact": Epilogue.DACT}


def allow_tf32() -> bool:
    # Unlike the older flags, this reads right whichever of PyTorch's settings the user has set.
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def reads_c(call: Call) -> bool:
    return call.beta != 0.0 or call.op == "gemm_dact"


def make_problem(call: Call, geometry: Geometry, device: Device) -> Problem:
    if device.kind != "cpu" and (call.sm_count or 0) > device.sm_count:
        raise ValueError(
            f"sm_count is {call.sm_count}; expected at most the {device.sm_count} of {device.name}"
        )
    grouping = geometry.grouping
    new_out, new_postact, _, new_scales, new_global = geometry.allocations
    outputs = [_output(call.out, new_out), _output(call.postact_out, new_postact)]
    quantize_to = None
    if call.quantize_to and new_scales:
        format, index = FORMATS[call.quantize_to], quantized_result(call.op)
        outputs[index] = _elements(outputs[index], call.quantize_to)
        (*_, down, across), batched = new_scales[0], geometry.groups > 1 and len(new_scales[0]) > 2
        matrix = _scale_matrix(format, new_scales[0], (down * across, across, 1), True)
        quantize_to = Scales(format, matrix, new_global and Vector(torch.float32, int(batched), 0))
    return Problem(
        epilogue=_EPILOGUES.get(call.op, Epilogue.LINEAR),
        grouping=grouping,
        groups=geometry.groups,
        m=geometry.product[-2],
        n=geometry.product[-1],
        k=geometry.k,
        a=_elements(_matrix(call.a), call.a_format),
        b=_elements(_matrix(call.b), call.b_format),
        out=outputs[0],
        activation=geometry.activation,
        sm_count=call.sm_count or device.sm_count,
        gate_interleave=call.gate_interleave,
        symmetric=call.op == "gemm_symmetric",
        c=_matrix(call.c) if call.c is not None and reads_c(call) else None,
        postact=outputs[1],
        bias=_vector(call.bias),
        row_scale=_vector(call.row_scale),
        alpha=_per_group(call.alpha_tensor),
        beta=_per_group(call.beta_tensor),
        amax=_per_group(call.amax),
        extents=None if grouping is Grouping.BATCH else _vector(getattr(call, grouping.value)),
        a_idx=_vector(call.a_idx),
        group_order=_vector(call.group_order),
        signals=_vector(call.signals),
        zero_out=grouping.ragged_rows and new_out is not None,
        zero_postact=grouping.ragged_rows and new_postact is not None,
        allow_tf32=call.a.dtype is torch.float32 and allow_tf32(),
        a_scales=_scales(call, geometry, "a"),
        b_scales=_scales(call, geometry, "b"),
        quantize_to=quantize_to,
    )


def _is_aligned(tensor: Tensor) -> bool:
    if isinstance(tensor, FakeTensor):  # under `explain`; allocations are aligned
        return int(tensor.storage_offset()) * tensor.itemsize % 16 == 0
    return tensor.data_ptr() % 16 == 0


def _matrix(tensor: Tensor) -> Matrix:
    return _canonical(tensor.dtype, tensor.shape, tensor.stride(), _is_aligned(tensor))


def _elements(matrix: Any, format: str | None) -> Matrix:
    """A matrix of raw bytes, with the dtype of what they hold."""
    return replace(matrix, dtype=FORMATS[format].element.native) if format else matrix


def _scales(call: Call, geometry: Geometry, operand: str) -> Scales | None:
    name, scales = getattr(call, f"{operand}_format"), getattr(call, f"{operand}_scales")
    if name is None:
        return None
    format, shape, strides = FORMATS[name], scales.shape, scales.stride()
    if swizzled := is_swizzled(scales):
        rows, blocks = format.scale_shape(
            geometry.product[-2 if operand == "a" else -1], geometry.k
        )
        shape, strides = (len(scales), rows, blocks), (rows * blocks, blocks, 1)
        if operand == "b":
            shape, strides = (len(scales), blocks, rows), (rows * blocks, 1, blocks)
    matrix = _scale_matrix(format, shape, strides, _is_aligned(scales))
    return Scales(format, matrix, _per_group(getattr(call, f"{operand}_global")), swizzled)


def _scale_matrix(format: Format, shape: Shape, strides: Shape, aligned: bool) -> Matrix:
    sizes, steps = (1, *shape)[-3:], (0, *strides)[-3:]
    group, row, col = (step if size > 1 else 0 for size, step in zip(sizes, steps, strict=True))
    return Matrix(format.scale.raw, shape[-2], shape[-1], group, row, col, aligned)


def _output(given: Tensor | None, new: tuple[Shape, torch.dtype] | None) -> Matrix | None:
    if new is None:
        return None if given is None else _matrix(given)
    shape, dtype = new
    return _canonical(dtype, shape, (shape[-2] * shape[-1], shape[-1], 1), True)


def _canonical(dtype: torch.dtype, shape: Shape, strides: Shape, aligned: bool) -> Matrix:
    """Replaces each stride that no element uses by the one that suits a kernel best."""
    (rows, cols), (row_stride, col_stride) = shape[-2:], strides[-2:]
    group_stride = strides[0] if len(shape) == 3 and shape[0] > 1 else 0
    if 0 in shape:
        return Matrix(dtype, rows, cols, 0, _padded(cols), 1, True)
    if rows == 1 and (cols == 1 or col_stride == 1):
        row_stride, col_stride = _padded(cols), 1
    elif rows == 1:
        row_stride = 1
    elif cols == 1:
        col_stride = _padded(rows) if row_stride == 1 else 1
    return Matrix(dtype, rows, cols, group_stride, row_stride, col_stride, aligned)


def _padded(extent: int) -> int:
    return max(16, (extent + 15) // 16 * 16)


def _vector(tensor: Tensor | None) -> Vector | None:
    if tensor is None:
        return None
    group_stride = tensor.stride(0) if tensor.ndim == 2 and tensor.shape[0] > 1 else 0
    return Vector(tensor.dtype, group_stride, tensor.stride(-1) if tensor.shape[-1] > 1 else 1)


def _per_group(tensor: Tensor | None) -> Vector | None:
    if tensor is None:
        return None
    used = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return Vector(tensor.dtype, used[0] if used else 0, 0)
