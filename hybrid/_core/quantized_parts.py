"""Checks and slices the parts of a `QuantizedTensor`, which it keeps raw and with K last."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .checks import check_count, check_shape, check_tensor
from .formats import FP32, INT4, INT4_GROUPS, Format, check_blocks
from .operands import FLOATS


def viewed_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def widened(scales: Tensor) -> Tensor:
    """Scales in fp32, from any dtype that may stand for it. Bytes are e8m0."""
    if scales.dtype is torch.float32:
        return scales
    return (scales if scales.is_floating_point() else scales.view(torch.float8_e8m0fnu)).float()


def blocks_run_down(name: str, tensor: Tensor, dim: Any) -> bool:
    """Whether `dim` is the first of the tensor's two matrix dimensions rather than the last."""
    if tensor.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected at least 2 dimensions")
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is {dim!r}; expected an int")
    if dim not in (-1, -2, tensor.ndim - 1, tensor.ndim - 2):
        raise ValueError(
            f"dim is {dim}; expected one of the last two dimensions of {name}, "
            f"which has shape {tuple(tensor.shape)}"
        )
    return dim in (-2, tensor.ndim - 2)


def check_dtypes(data: Any, scales: Any, format: Format) -> None:
    signed = (torch.int8,) if format.element.per_byte == 2 else ()
    check_tensor("data", data, (format.element.native, format.element.raw, *signed))
    dtypes: tuple[torch.dtype, ...] = (format.scale.native, format.scale.raw)
    if format.element is INT4:
        dtypes = FLOATS
    elif format.scale is FP32:
        dtypes = (*FLOATS, torch.float8_e8m0fnu, *((torch.uint8,) if format.block_k else ()))
    check_tensor("scales", scales, dtypes, data.device)


def checked_data(data: Tensor, scales: Tensor, format: Format, transposed: bool) -> Tensor:
    data, per_byte = viewed_as(data, format.element.raw), format.element.per_byte
    if transposed:
        data = data.mT
    elif format.block_k and scales.ndim >= 2:
        split = (*scales.shape, format.block_k // per_byte)
        if data.ndim == len(split) and tuple(data.shape) == split:
            data = data.flatten(-2)
    check_blocks("data", data.shape[-1] * per_byte, format)
    return data


def checked_scales(scales: Tensor, data: Tensor, format: Format, transposed: bool) -> Tensor:
    if scales.element_size() == 1:
        scales = viewed_as(scales, torch.uint8)
    *batch, rows, width = data.shape
    k = width * format.element.per_byte
    down, across = format.scale_shape(rows, k)
    counts = [across]
    if format.element is INT4:
        counts += [k // group for group in INT4_GROUPS if k % group == 0]
    shapes = [(*batch, count, down) if transposed else (*batch, down, count) for count in counts]
    if format.block_k is None:
        shapes.append((*batch, rows) if format.block_rows else tuple(batch))
    if format.block_rows is None and scales.numel() == 1:
        return scales.reshape(()).expand(*batch, 1, 1)
    values = (*batch, k, rows) if transposed else (*batch, rows, k)
    check_shape(f"scales, for {format.name} values of shape {values},", scales, *shapes)
    if scales.ndim != data.ndim:
        scales = scales.reshape(shapes[0])
    return scales.mT if transposed else scales


def checked_global_scale(scale: Tensor | None, data: Tensor, format: Format) -> Tensor | None:
    if scale is None:
        return None
    if not format.two_level:
        raise ValueError(f"global_scale is given; expected None, since {format.name!r} has none")
    check_tensor("global_scale", scale, FLOATS, data.device)
    batch, scale = tuple(data.shape[:-2]), scale.detach().resolve_neg()
    if scale.numel() == 1:
        return scale.reshape(()).expand(batch)
    check_shape("global_scale", scale, batch, (*batch, 1, 1), (math.prod(batch),), ())
    return scale.reshape(batch)


def checked_zero_points(
    zeros: Tensor | None, scales: Tensor, format: Format, transposed: bool
) -> Tensor | None:
    """`scales` have been checked."""
    if zeros is None:
        return None
    if format.element is not INT4:
        raise ValueError(f"zero_points is given; expected None, since {format.name!r} has none")
    check_tensor("zero_points", zeros, (torch.uint8,), scales.device)
    if scales.shape[-1] == 1 and zeros.shape == scales.shape[:-1]:
        return zeros.detach()[..., None]
    check_shape("zero_points", zeros, (scales.mT if transposed else scales).shape)
    return zeros.detach().mT if transposed else zeros.detach()


def checked_batch_index(index: Any, shape: torch.Size) -> tuple[Any, ...]:
    """`index` as a tuple, which applies alike to every part."""
    index = index if isinstance(index, tuple) else (index,)
    if (used := sum(_dimensions_used(entry) for entry in index)) > len(shape) - 2:
        raise IndexError(
            f"index covers {used} dimensions of shape {tuple(shape)}; expected at most "
            f"{len(shape) - 2}, since only batch dimensions can be indexed"
        )
    return index


def _dimensions_used(index: Any) -> int:
    if index is Ellipsis:
        raise IndexError("index holds ...; expected indices of batch dimensions only")
    if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8):
        return index.ndim
    return 0 if index is None else 1


def checked_start(start: Any, length: Any, extent: int) -> int:
    """`start`, counted from the front."""
    check_count("start", start, -extent)
    check_count("length", length, 0)
    start += extent if start < 0 else 0
    if start + length > extent:
        raise ValueError(f"start + length is {start + length}; expected at most {extent}")
    return start


def narrow_blocks(
    part: Tensor, dim: int, start: int, length: int, extent: int, block: int | None
) -> Tensor:
    """Some of `extent` values, in a part with an entry for each `block` of them, or for all."""
    if block is None:
        return part
    end = start + length
    if start % block != 0 or (end % block != 0 and end != extent):
        raise ValueError(
            f"start and length are {start} and {length}; expected multiples of {block}, "
            "so that no block or byte is cut"
        )
    return part.narrow(dim, start // block, (length + block - 1) // block)


def checked_copy(name: str, target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """The two, in separate memory, and without the dimensions that `target` is expanded along."""
    check_shape(f"other.{name}", source, target.shape)
    if target.dtype is torch.float32:
        source = widened(source)
    elif source.dtype != target.dtype:
        raise TypeError(
            f"other.{name} has dtype {source.dtype}; expected {target.dtype}, so that none rounds"
        )
    for dim, size in enumerate(target.shape):
        if size > 1 and target.stride(dim) == 0:
            first = source.narrow(dim, 0, 1)
            if source.stride(dim) != 0 and not torch.equal(source, first.expand_as(source)):
                raise ValueError(
                    f"other.{name} varies along dimension {dim}; expected it not to, since this "
                    "tensor has only one there"
                )
            target, source = target.narrow(dim, 0, 1), first
    if not is_compiling() and source.untyped_storage() is target.untyped_storage():
        source = source.clone()
    return target, source
