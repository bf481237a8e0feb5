"""GEMMs in plain PyTorch, one group at a time in fp32.

This is the only backend that reads group sizes on the host.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from hybrid._backends import Launch, for_each_size
from hybrid._core.device import Device
from hybrid._core.formats import Format
from hybrid._core.operands import OPERANDS, Operands
from hybrid._core.problem import Epilogue, Grouping, Problem
from hybrid.config import GemmConfig

from . import activations
from .quantization import dequantize
from .routing import gather

_ALL = slice(None)


def unavailable(device: Device) -> str | None:
    return None


def decline(problem: Problem, device: Device, wanted: GemmConfig) -> str | None:
    return "it does not fuse quantize_to" if problem.quantize_to else None


def candidates(problem: Problem, device: Device, wanted: GemmConfig) -> Iterator[GemmConfig]:
    yield wanted


def plan(problem: Problem, device: Device, config: GemmConfig) -> Launch:
    return for_each_size(problem, lambda sized: partial(_run, sized))


def group_boundaries(cu_seqlens: Tensor, total: int) -> Tensor:
    """`cu_seqlens` as every backend reads it: never decreasing, and within [0, total]."""
    return cu_seqlens.long().clamp(0, total).cummax(0).values


def _run(problem: Problem, operands: Operands) -> None:
    with torch.no_grad(), torch.autocast(operands.a.device.type, enabled=False):
        for name in (*problem.zero_padding, "drow_scale"):
            if (result := getattr(operands, name)) is not None:
                result.zero_()
        for group, (rows, ks) in enumerate(_ranges(problem, operands.extents)):
            if problem.n and len(range(problem.m)[rows]):
                x = _of_group(problem, operands, group)
                a, b = _a_values(problem, x, rows, ks), _b_values(problem, x)[ks].float()
                if not problem.batch_invariant or problem.symmetric:
                    _epilogue(problem, x, rows, (a @ b) * x.alpha)
                    continue
                # BLAS and vectorised loops treat a row by its position and its alignment.
                for i, row in enumerate(range(problem.m)[rows]):
                    _epilogue(problem, x, slice(row, row + 1), (a[i].clone()[None] @ b) * x.alpha)
        if operands.signals is not None:
            operands.signals.view(torch.int32).add_(problem.sm_count)


def _ranges(problem: Problem, extents: Tensor) -> list[tuple[slice, slice]]:
    """Each group's output rows, and its part of K."""
    if problem.grouping is Grouping.BATCH:
        return [(_ALL, _ALL)] * problem.groups
    if problem.grouping is Grouping.MASKED:
        return [(slice(max(count, 0)), _ALL) for count in extents.tolist()]
    if problem.grouping is Grouping.VARLEN_M:
        return [(slice(*r), _ALL) for r in pairwise(group_boundaries(extents, problem.m).tolist())]
    return [(_ALL, slice(*r)) for r in pairwise(group_boundaries(extents, problem.k).tolist())]


def _of_group(problem: Problem, operands: Operands, group: int) -> Operands:
    """One group's matrices, vectors and numbers."""
    views = {
        name: layout.view(getattr(operands, name), problem.groups)[
            (group, 0, 0)[: 3 - len(OPERANDS[name].axes)]
        ]
        for name, layout in problem.layouts._asdict().items()
        if layout
    }
    return operands._replace(**{"c": None, **views})


def _values(data: Tensor, scales: Tensor, extra: Any, format: Format) -> Tensor:
    """A quantized matrix that has K last, in fp32."""
    out = data.new_empty(len(data), data.shape[1] * format.element.per_byte, dtype=torch.float32)
    dequantize(out, data, scales, extra, format)
    return out


def _a_values(problem: Problem, x: Operands, rows: slice, ks: slice) -> Tensor:
    a = _values(x.a, x.a_scales, x.a_global, problem.a_format) if problem.a_format else x.a
    if x.a_idx is None:
        return a[rows, ks].float()
    if problem.grouping is Grouping.VARLEN_M:
        return gather(a, x.a_idx[rows])
    return gather(a.T, x.a_idx[ks]).T


def _b_values(problem: Problem, x: Operands) -> Tensor:
    if x.b_up is not None:
        gate = x._replace(b_up=None)
        others = (name for name in Operands._fields if name.endswith("_up") and name != "b_up")
        up = gate._replace(b=x.b_up, **{name[:-3]: getattr(x, name) for name in others})
        return torch.cat([_b_values(problem, half).T for half in (gate, up)]).T
    if problem.b_format:
        extra = x.b_global if x.b_zeros is None else x.b_zeros.T
        return _values(x.b.T, x.b_scales.T, extra, problem.b_format).T
    return x.b


def _scaled_c(x: Operands, rows: slice) -> Tensor:
    """``beta * c``, where a beta of 0 hides even NaN."""
    c = x.c[rows].float()
    return torch.where(torch.as_tensor(x.beta == 0, device=c.device), 0.0, x.beta * c)


def _epilogue(problem: Problem, x: Operands, rows: slice, product: Tensor) -> None:
    scale = 1.0 if x.row_scale is None else x.row_scale[rows, None].float()
    gating = (problem.activation, problem.gate_interleave)
    if problem.epilogue is Epilogue.DACT:
        out, y = activations.backward(product * scale, _scaled_c(x, rows), *gating)
        if x.drow_scale is not None:
            x.drow_scale[rows] = (product * y).sum(-1)
    else:
        out = product if x.c is None else product + _scaled_c(x, rows)
        if x.bias is not None:
            out = out + (x.bias if x.bias_up is None else torch.cat([x.bias, x.bias_up]))
        if problem.symmetric:
            out = torch.where(torch.ones_like(out, dtype=torch.bool).tril(), out, out.T)
        y = activations.forward(out, *gating)

    if x.out is not None:
        x.out[rows] = out
    if x.postact is not None:
        x.postact[rows] = y * scale
    if x.amax is not None:
        result = getattr(x, problem.quantized_result)
        x.amax.copy_(torch.maximum(x.amax, result[rows].abs().max()))
