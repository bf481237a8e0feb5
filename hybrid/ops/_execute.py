"""Runs a `Call` on real tensors. Work that depends on metadata alone is done once, in a plan."""

from collections.abc import Callable
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch._prims_common import make_contiguous_strides_for

from .. import routes
from .._settings import checking_indices, forced_backend
from ..backends import Launch
from ..config import GemmConfig
from ..device import describe
from ..dispatch import Decision
from ..problem import Grouping, Operands
from ._call import (
    Call,
    Geometry,
    Results,
    argument_name,
    check,
    options_of,
    outputs_of,
    tensors_of,
)
from ._checks import check_range
from ._modes import on_device, plain_eager
from ._overlap import overlap_check
from ._problem import allow_tf32, make_problem, reads_c

_MAX_PLANS = 4096
_DEFAULT_CONFIG = GemmConfig()
_PLAIN_CALL = Call._make([None] * len(Call._fields))._replace(
    op="gemm", alpha=1.0, beta=1.0, store_preact=True
)
_NO_OTHER_OPERANDS = tuple(Operands._field_defaults.values())


class _Plan(NamedTuple):
    launch: Launch
    geometry: Geometry
    gpu: int | None
    check_overlap: Callable[[Call], None] | None  # None if the caller passes no output
    strides: tuple[int, ...] = ()  # of a plain product


_plans: dict[Any, _Plan] = {}
_plans_lock = Lock()  # for writers; a lone dict read is atomic
_find: Callable[..., routes.Route] = routes.find


def plain_product(a: Any, b: Any, backend: str | None) -> Tensor | None:
    """``a @ b`` with the least host time, or None if the call must take the general route.

    Small GEMMs are bound by the host, and with no other argument there is no need for a `Call`.
    """
    if not plain_eager(a, b) or (dtype := a.dtype) is torch.float32:
        return None
    try:
        key = (
            backend := forced_backend(backend),
            a.shape, a.stride(), dtype, a.device, a.data_ptr() & 15, a.is_neg(),
            b.shape, b.stride(), b.dtype, b.device, b.data_ptr() & 15, b.is_neg(),
        )  # fmt: skip
    except RuntimeError:  # sparse, say: the general route words the error
        return None
    plan = _plans.get(key)
    if plan is None:
        call = _PLAIN_CALL._replace(a=a, b=b, backend=backend)
        plan = _make_plan(call)
        strides = make_contiguous_strides_for(plan.geometry.product)
        plan = _remember(key, plan._replace(strides=strides))
    launch, geometry, gpu, _, strides = plan
    if gpu is None:
        out = a.new_empty(geometry.product)
    elif gpu == torch._C._cuda_getDevice():
        # As inductor allocates: it skips the dispatcher, which is half of the time of `empty`.
        out = _empty_strided_cuda(geometry.product, strides, dtype)
    else:
        return None
    launch(tuple.__new__(Operands, (a, b, out) + _NO_OTHER_OPERANDS))  # noqa: RUF005 - faster
    return out


def execute(call: Call) -> Results:
    """Checks, allocates and launches, unseen by autograd."""
    tensors = tensors_of(call)
    try:
        key = (
            options_of(call),
            type(call.gate_interleave),  # True and 1.0 equal 1, but are refused
            type(call.sm_count),
            call.beta == 0.0,
            call.a.dtype is torch.float32 and allow_tf32(),
            *[
                t
                if t is None
                else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.is_neg())
                for t in tensors
            ],
        )
        plan = _plans.get(key)
    except (AttributeError, TypeError, RuntimeError):
        check(call)  # names the argument that is no dense tensor, or cannot be hashed
        raise
    if plan is None:
        plan = _remember(key, _make_plan(call))
    launch, geometry, gpu, check_overlap, _ = plan
    if checking_indices():
        _check_indices(call, geometry)
    if check_overlap is not None:
        check_overlap(call)
        torch.autograd.graph.increment_version([t for t in outputs_of(call) if t is not None])

    (
        a, b, c, bias, alpha, beta, row_scale, cu_m, cu_k, masked_m, a_idx, order,
        a_scales, b_scales, a_global, b_global, out, postact, amax, signals,
    ) = tensors  # fmt: skip
    new_out, new_postact, new_drow_scale, new_scales, new_global = geometry.allocations
    if new_out:
        out = a.new_empty(new_out[0], dtype=new_out[1])
    if new_postact:
        postact = a.new_empty(new_postact[0], dtype=new_postact[1])
    drow_scale = new_drow_scale and a.new_empty(new_drow_scale[0], dtype=new_drow_scale[1])
    out_scales = out_global = None
    if new_scales:
        # A row outside every group must dequantize to zero, so its scales may not be NaN.
        allocate = a.new_empty if geometry.grouping is Grouping.BATCH else a.new_zeros
        out_scales = allocate(new_scales[0], dtype=new_scales[1])
        out_global = new_global and a.new_empty(new_global[0], dtype=new_global[1])
    operands = tuple.__new__(Operands, (
        a, b, out,
        call.alpha if alpha is None else alpha,
        call.beta if beta is None else beta,
        c if c is None or reads_c(call) else None,
        bias, postact, row_scale, drow_scale, amax,
        cu_m if cu_m is not None else cu_k if cu_k is not None else masked_m,
        a_idx, order, signals, a_scales, b_scales, a_global, b_global, out_scales, out_global,
    ))  # fmt: skip
    if gpu is None or gpu == torch._C._cuda_getDevice():
        launch(operands)
    else:
        with torch.cuda.device(gpu):
            launch(operands)
    return out, postact, drow_scale, out_scales, out_global


def steps(call: Call, geometry: Geometry) -> tuple[Decision, ...]:
    """What `execute` would launch, for `explain`."""
    if not _is_empty(call, geometry):
        return _find_route(call, geometry).steps
    backend = call.backend or ("triton" if call.a.is_cuda else "torch")
    return (Decision(f"{call.op} with an empty result, which launches nothing", backend),)


def _is_empty(call: Call, geometry: Geometry) -> bool:
    return geometry.groups == 0 or (0 in geometry.product and call.signals is None)


def _find_route(call: Call, geometry: Geometry) -> routes.Route:
    device = describe(call.a.device)
    request = routes.Request(call.op, device, call.config or _DEFAULT_CONFIG, call.backend)
    return _find(request, make_problem(call, geometry, device), geometry.dtype)


def swap_planner(find: Callable[..., routes.Route], plans: dict[Any, _Plan]) -> tuple[Any, ...]:
    """Puts another way to find routes, and its plans, in use. Returns the two that were."""
    global _find, _plans
    with _plans_lock:
        previous, _find, _plans = (_find, _plans), find, plans
    return previous


def _make_plan(call: Call) -> _Plan:
    geometry = check(call)
    if call.a.is_meta:
        return _Plan(lambda operands: None, geometry, None, None)
    for field, tensor in zip(Call._fields, tensors_of(call), strict=False):
        if tensor is not None and tensor.is_neg():  # its memory holds the opposite of its values
            name = argument_name(call.op, field)
            raise ValueError(f"{name} is a lazily negated view; expected {name}.resolve_neg()")
    writes = any(tensor is not None for tensor in outputs_of(call))
    check_overlap = overlap_check(call) if writes else None
    gpu = call.a.device.index if call.a.is_cuda else None
    if _is_empty(call, geometry):
        return _Plan(_zero_allocations(geometry), geometry, gpu, check_overlap)

    with on_device(call.a.device):
        launch = _find_route(call, geometry).plan()
    return _Plan(launch, geometry, gpu, check_overlap)


def _remember(key: Any, plan: _Plan) -> _Plan:
    with _plans_lock:
        if len(_plans) >= _MAX_PLANS:
            del _plans[next(iter(_plans))]  # the oldest
        _plans[key] = plan
    return plan


def _zero_allocations(geometry: Geometry) -> Launch:
    """For a call with no product to compute. Its new outputs can still have elements."""

    def launch(operands: Operands) -> None:
        x = operands
        outputs = (x.out, x.postact, x.drow_scale, x.out_scales, x.out_global)
        for output, allocated in zip(outputs, geometry.allocations, strict=True):
            if allocated and output is not None:
                output.zero_()

    return launch


def _check_indices(call: Call, geometry: Geometry) -> None:
    rows = geometry.product[-2]
    if call.cu_seqlens_m is not None:
        _check_boundaries("cu_seqlens_m", call.cu_seqlens_m, rows, call.a_idx, call.a.shape[0])
    if call.cu_seqlens_k is not None:
        _check_boundaries(
            "cu_seqlens_k", call.cu_seqlens_k, geometry.k, call.a_idx, call.a.shape[1]
        )
    if call.masked_m is not None:
        check_range("masked_m", call.masked_m, rows)
    if call.group_order is not None:
        order = call.group_order.tolist()
        if sorted(order) != list(range(len(order))):
            raise ValueError(f"group_order is {order}; expected each group exactly once")


def _check_boundaries(
    name: str, boundaries: Tensor, total: int, a_idx: Tensor | None, sources: int
) -> None:
    check_range(name, boundaries, total)
    values = boundaries.tolist()
    if values[0] != 0 or values != sorted(values):
        raise ValueError(f"{name} is {boundaries}; expected it to start at 0 and never decrease")
    if a_idx is not None:  # entries past the last group may hold anything
        check_range("a_idx", a_idx[: values[-1]], sources - 1)
