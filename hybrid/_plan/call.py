"""Runs a call of a GEMM op. What depends on metadata alone, checks included, is done once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybrid._core.call import (
    Allocations,
    GemmOptions,
    argument_name,
    check_call,
    product_shape,
)
from hybrid._core.checks import check_offsets, check_range
from hybrid._core.memory import check_memory
from hybrid._core.operands import OUTPUTS, Operands, plain_operands, tensors_of
from hybrid._core.settings import allow_tf32, checking_indices
from hybrid._core.torch_internals import current_gpu, empty_strided_cuda

from . import cache
from .autotune import tuning
from .cache import tensor_key
from .dispatch import Decision
from .gemm import Gemm
from .overlap import overlap_check


class _Plan(NamedTuple):
    gemm: Gemm
    allocations: Allocations
    gpu: int | None
    check_overlap: Callable[[Operands], None] | None  # None if the caller passes no output


def execute(options: GemmOptions, operands: Operands) -> Operands:
    """Checks, allocates and launches, unseen by autograd. Returns the operands with the results."""
    try:
        entry = cache.entry(
            options,
            type(options.gate_interleave),  # True and 1.0 equal 1, but are refused
            type(options.sm_count),
            type(options.expected_m),
            type(operands.beta) is float and operands.beta == 0.0,
            operands.a.dtype is torch.float32 and allow_tf32(),
            tuning.active,
            *[tensor_key(t, t.shape) if isinstance(t, Tensor) else type(t) for t in operands],
        )
    except (AttributeError, TypeError, RuntimeError):
        check_call(options, operands)  # names the argument that is no dense tensor, or has no hash
        raise
    if entry.plan is None:
        entry.plan = _make_plan(options, operands)
    gemm, allocations, gpu, check_overlap = entry.plan
    if checking_indices() and not operands.a.is_meta:
        _check_indices(options, operands)
    if check_overlap is not None:
        check_overlap(operands)
    complete = _with_results(options, operands, allocations)
    if gpu is None or gpu == current_gpu():
        gemm.run(complete)
    else:
        with torch.cuda.device(gpu):
            gemm.run(complete)
    if check_overlap is not None:
        torch.autograd.graph.increment_version(list(tensors_of(operands, OUTPUTS).values()))
    return complete


def plain_product(a: Tensor, b: Tensor, backend: str | None) -> Tensor | None:
    """``a @ b`` with the least host time, or None if `execute` must run it."""
    try:
        (m, _), (_, n) = a_shape, b_shape = a.shape, b.shape
        dtype = a.dtype
        entry = cache.entry(
            backend,
            dtype is torch.float32 and allow_tf32(),
            tuning.active,
            tensor_key(a, a_shape),
            tensor_key(b, b_shape),
        )
    except (AttributeError, RuntimeError, ValueError):  # None, sparse, or a batch
        return None
    if entry.plan is None:
        entry.plan = _make_plan(GemmOptions(backend=backend), Operands(a, b))
    gemm, _, gpu, _ = entry.plan
    if gpu is not None and gpu != current_gpu():
        return None
    out = a.new_empty(m, n) if gpu is None else empty_strided_cuda((m, n), (n or 1, 1), dtype)
    gemm.run(plain_operands(a, b, out))
    return out


def steps(options: GemmOptions, operands: Operands) -> tuple[Decision, ...]:
    """What `execute` would launch. Call it on fake tensors."""
    allocations = check_call(options, operands)
    return _gemm(options, allocations).steps(_with_results(options, operands, allocations))


def _gemm(options: GemmOptions, allocations: Allocations) -> Gemm:
    return Gemm(options, zero_padding=tuple(n for n in ("out", "postact") if n in allocations))


def _make_plan(options: GemmOptions, operands: Operands) -> _Plan:
    allocations = check_call(options, operands)
    for name, tensor in tensors_of(operands).items():
        check_memory(argument_name(options, name), tensor)
    writes = tensors_of(operands, OUTPUTS) and not operands.a.is_meta
    return _Plan(
        _gemm(options, allocations),
        allocations,
        operands.a.device.index if operands.a.is_cuda else None,
        overlap_check(options, operands) if writes else None,
    )


def _with_results(options: GemmOptions, operands: Operands, allocations: Allocations) -> Operands:
    a = operands.a
    results = {
        name: a.new_empty(shape, dtype=dtype) for name, (shape, dtype) in allocations.items()
    }
    if options.quantize_to and options.grouping != "batch":
        results["out_scales"].zero_()  # so that a row outside every group dequantizes to zero
    return operands._replace(**results) if results else operands


def _check_indices(options: GemmOptions, x: Operands) -> None:
    _, (*_, m, _), k = product_shape(options, x)
    if options.grouping == "masked_m":
        check_range("masked_m", x.extents, m)
    elif x.extents is not None:
        total, dim = (m, 0) if options.grouping == "cu_seqlens_m" else (k, 1)
        check_offsets(options.grouping, x.extents, total)
        if x.extents[0] != 0:
            raise ValueError(f"{options.grouping} is {x.extents}; expected it to start at 0")
        if x.a_idx is not None:  # entries past the last group may hold anything
            check_range("a_idx", x.a_idx[: x.extents[-1]], x.a.shape[dim] - 1)
    if x.group_order is not None:
        order = x.group_order.tolist()
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"group_order is {order}; expected each group exactly once")
