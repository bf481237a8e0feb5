"""GEMMs in plain PyTorch, one group at a time in fp32: for CPU tensors, and for debugging.

This is the only backend that reads group sizes on the host.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..config import GemmConfig
from ..device import Device
from ..problem import Epilogue, Grouping, Problem, Scales
from . import Launch, torch_light
from .torch_quantize import dequantize

_ALL = slice(None)


def unavailable(device: Device) -> str | None:
    return None


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    return "it does not fuse quantize_to" if problem.quantize_to else None


def configure(problem: Problem, device: Device, wanted: GemmConfig) -> GemmConfig:
    return wanted


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> list[GemmConfig]:
    return [wanted]


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    return partial(_run, problem)


def group_boundaries(cu_seqlens: Tensor, total: int) -> Tensor:
    """`cu_seqlens` as every backend reads it: never decreasing, and within [0, total]."""
    return cu_seqlens.long().clamp(0, total).cummax(0).values


def _run(problem: Problem, x: Any) -> None:
    with torch.no_grad(), torch.autocast(x.a.device.type, enabled=False):
        if problem.zero_out:
            x.out.zero_()
        if problem.zero_postact:
            x.postact.zero_()
        if x.drow_scale is not None:
            x.drow_scale.zero_()
        for group, (rows, depth) in enumerate(_ranges(problem, x.extents)):
            if problem.n and len(range(problem.m)[rows]):
                _finish(problem, x, group, rows, _product(problem, x, group, rows, depth))
        if x.signals is not None:
            x.signals.view(torch.int32).add_(problem.sm_count)


def _ranges(problem: Problem, extents: Tensor) -> list[tuple[slice, slice]]:
    """Each group's output rows, and its part of K."""
    if problem.grouping is Grouping.BATCH:
        return [(_ALL, _ALL)] * problem.groups
    if problem.grouping is Grouping.MASKED:
        return [(slice(max(count, 0)), _ALL) for count in extents.tolist()]
    if problem.grouping is Grouping.VARLEN_M:
        return [(slice(*r), _ALL) for r in pairwise(group_boundaries(extents, problem.m).tolist())]
    return [(_ALL, slice(*r)) for r in pairwise(group_boundaries(extents, problem.k).tolist())]


def _of_group(tensor: Tensor, group: int, ndim: int = 2) -> Tensor:
    """The group's `ndim`-dimensional part of a tensor that the groups may share."""
    return tensor if tensor.ndim == ndim else tensor[group if len(tensor) > 1 else 0]


def _factor(value: Tensor | float, group: int) -> Tensor | float:
    return _of_group(value.flatten(), group, 0) if isinstance(value, Tensor) else value


def _gather(matrix: Tensor, index: Tensor) -> Tensor:
    """``matrix[index]``, with zeros for an index outside it."""
    if len(matrix) == 0:
        return matrix.new_zeros(len(index), matrix.shape[1])
    clamped = index.long().clamp(0, len(matrix) - 1)
    return torch.where((clamped == index)[:, None], matrix[clamped], 0.0)


def _values(data: Tensor, scales: Any, outer: Any, described: Scales, group: int) -> Tensor:
    """One group's part of a quantized operand that has K last, in fp32."""
    data, format = _of_group(data, group), described.format
    out = data.new_empty(len(data), data.shape[1] * format.element.per_byte, dtype=torch.float32)
    outer = None if outer is None else _of_group(outer, group, 0)
    dequantize(out, data, _of_group(scales, group), outer, format)
    return out


def _product(problem: Problem, x: Any, group: int, rows: slice, depth: slice) -> Tensor:
    a, b = _of_group(x.a, group), _of_group(x.b, group)
    if problem.a_scales:
        a = _values(x.a, x.a_scales, x.a_global, problem.a_scales, group)
    if problem.b_scales:
        b = _values(x.b.mT, x.b_scales.mT, x.b_global, problem.b_scales, group).T
    if x.a_idx is None:
        a = a[rows, depth]
    elif problem.grouping is Grouping.VARLEN_M:
        a = _gather(a, x.a_idx[rows])
    else:
        a = _gather(a.T, x.a_idx[depth]).T
    return (a.float() @ b[depth].float()) * _factor(x.alpha, group)


def _scaled_c(x: Any, group: int, rows: slice) -> Tensor:
    """``beta * c``, where a beta of 0 hides even NaN."""
    c, beta = _of_group(x.c, group)[rows].float(), _factor(x.beta, group)
    if isinstance(beta, Tensor):
        return torch.where(beta == 0, 0.0, beta * c)
    return beta * c if beta else torch.zeros_like(c)


def _finish(problem: Problem, x: Any, group: int, rows: slice, product: Tensor) -> None:
    """The epilogue of one group."""
    scale = 1.0 if x.row_scale is None else _of_group(x.row_scale, group, 1)[rows, None].float()
    gating = (problem.activation, problem.gate_interleave)
    if problem.epilogue is Epilogue.DACT:
        out, y = torch_light.backward(product * scale, _scaled_c(x, group, rows), *gating)
        if x.drow_scale is not None:
            _of_group(x.drow_scale, group, 1)[rows] = (product * y).sum(-1)
    else:
        out = product if x.c is None else product + _scaled_c(x, group, rows)
        if x.bias is not None:
            out = out + _of_group(x.bias, group, 1)
        if problem.symmetric:
            out = torch.where(torch.ones_like(out, dtype=torch.bool).tril(), out, out.T)
        y = torch_light.forward(out, *gating)

    if x.out is not None:
        _of_group(x.out, group)[rows] = out
    if x.postact is not None:
        _of_group(x.postact, group)[rows] = y * scale
    if x.amax is not None:
        watched = x.out if problem.epilogue is Epilogue.DACT else x.postact
        entry = x.amax.view(-1)[group]
        entry.copy_(torch.maximum(entry, _of_group(watched, group)[rows].abs().max()))
