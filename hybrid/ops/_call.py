"""The arguments of any GEMM op as one record, and the checks that need only their shapes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..activations import Activation
from ..config import GemmConfig
from ..formats import FORMATS, check_blocks
from ..problem import Grouping
from ._checks import (
    FLOATS,
    INDICES,
    SIGNALS,
    check_activation,
    check_count,
    check_gate_width,
    check_shape,
    check_tensor,
)

Shape = tuple[int, ...]


class Call(NamedTuple):
    """Tensors that are read, tensors that are written, numbers, and options, in that order.

    A quantized operand is held as its raw parts, oriented as the caller sees it, and its format.
    `grouped_gemm_nt_masked` passes its scales swizzled, with six dimensions.
    """

    a: Tensor
    b: Tensor
    c: Tensor | None  # gemm_dact's preact
    bias: Tensor | None
    alpha_tensor: Tensor | None
    beta_tensor: Tensor | None
    row_scale: Tensor | None
    cu_seqlens_m: Tensor | None
    cu_seqlens_k: Tensor | None
    masked_m: Tensor | None
    a_idx: Tensor | None
    group_order: Tensor | None
    a_scales: Tensor | None
    b_scales: Tensor | None
    a_global: Tensor | None
    b_global: Tensor | None

    out: Tensor | None  # gemm_act's preact_out, gemm_dact's dpreact_out
    postact_out: Tensor | None
    amax: Tensor | None
    signals: Tensor | None

    alpha: float  # 1 where there is a tensor
    beta: float

    op: str
    activation: str | None
    gate_interleave: int | None
    store_preact: bool
    out_dtype: torch.dtype | None
    a_format: str | None
    b_format: str | None
    quantize_to: str | None
    backend: str | None
    sm_count: int | None
    config: GemmConfig | None


READ = slice(0, Call._fields.index("out"))
WRITTEN = slice(READ.stop, Call._fields.index("alpha"))
_TENSORS = slice(WRITTEN.stop)
_OPTIONS = slice(Call._fields.index("op"), None)


def inputs_of(call: Call) -> Any:
    return call[READ]


def outputs_of(call: Call) -> Any:
    return call[WRITTEN]


def tensors_of(call: Call) -> Any:
    return call[_TENSORS]


def options_of(call: Call) -> Any:
    return call[_OPTIONS]


def is_swizzled(scales: Tensor | None) -> bool:
    return scales is not None and scales.ndim == 6


# What a GEMM op yields, in the roles of `Operands`: out, postact, drow_scale, out_scales and
# out_global.
Results = tuple[Tensor | None, ...]

_ARGUMENT_NAMES = {
    ("gemm_act", "out"): "preact_out",
    ("gemm_dact", "out"): "dpreact_out",
    ("gemm_dact", "c"): "preact",
}


def argument_name(op: str, field: str) -> str:
    """What the caller of `op` calls a field of `Call`."""
    return _ARGUMENT_NAMES.get((op, field), field.removesuffix("_tensor"))


class Geometry(NamedTuple):
    """What the shapes of a valid call amount to."""

    grouping: Grouping
    groups: int
    product: Shape  # of a @ b
    k: int
    activation: Activation
    dtype: torch.dtype  # of the outputs that the op allocates, before any is quantized
    # For each of `Results`, its shape and dtype if the op has to allocate it.
    allocations: tuple[tuple[Shape, torch.dtype] | None, ...]


def check(call: Call) -> Geometry:
    """Raises on a wrong type, dtype, device, shape or name. Sizes may be symbolic."""
    _check_tensors(call)
    _check_options(call)
    activation = check_activation(call.activation, call.gate_interleave)
    grouping, groups, product, k = _check_operands(call)
    _check_vectors(call, grouping, groups, product)

    rows, n = product[:-1], product[-1]
    out_shape, postact_shape = product, product
    if call.op == "gemm_act":
        postact_shape = (*rows, check_gate_width("b", n, activation, call.gate_interleave))
    elif call.op == "gemm_dact" and activation.gated:
        out_shape = (*rows, 2 * n)
        check_gate_width("preact", 2 * n, activation, call.gate_interleave)
    elif call.op == "gemm_symmetric" and rows[-1] != n:
        raise ValueError(f"b has {n} columns; expected {rows[-1]}, so that a @ b is square")

    if call.op == "gemm_dact":
        check_tensor("preact", call.c, FLOATS)
    if call.c is not None:
        shared = out_shape if call.op == "gemm_dact" else out_shape[-2:]
        check_shape(argument_name(call.op, "c"), call.c, out_shape, shared)
    if call.out is not None:
        check_shape(argument_name(call.op, "out"), call.out, out_shape)
    if call.postact_out is not None:
        check_shape("postact_out", call.postact_out, postact_shape)

    dtype = call.out_dtype or (torch.bfloat16 if call.a_format else call.a.dtype)
    has_postact = call.op in ("gemm_act", "gemm_dact")
    allocations = [
        (out_shape, dtype) if call.store_preact and call.out is None else None,
        (postact_shape, dtype) if has_postact and call.postact_out is None else None,
        (rows, torch.float32) if call.op == "gemm_dact" and call.row_scale is not None else None,
        None,
        None,
    ]
    if call.quantize_to is not None:
        index = quantized_result(call.op)
        shape = (out_shape, postact_shape)[index]
        allocations[index], *allocations[3:] = _quantized_allocations(call, shape)
    return Geometry(grouping, groups, product, k, activation, dtype, tuple(allocations))


def quantized_result(op: str) -> int:
    """Which of `Results` quantize_to applies to."""
    return 0 if op == "gemm_dact" else 1


def _quantized_allocations(call: Call, shape: Shape) -> list[tuple[Shape, torch.dtype] | None]:
    """Those of the elements, scales and global scale of a quantized result of `shape`."""
    format = FORMATS[str(call.quantize_to)]
    field = ("out", "postact_out")[quantized_result(call.op)]
    name = argument_name(call.op, field)
    if getattr(call, field) is not None:
        raise ValueError(f"{name} is a tensor; expected None, since quantize_to is given")
    *batch, rows, cols = shape
    check_blocks(name.removesuffix("_out"), cols, format)
    return [
        ((*batch, rows, cols // format.element.per_byte), format.element.raw),
        ((*batch, *format.scale_shape(rows, cols)), format.scale.raw),
        (tuple(batch), torch.float32) if format.two_level else None,
    ]


_BYTES = (torch.uint8,)
_DTYPES = {
    **dict.fromkeys(("c", "bias", "row_scale", "out", "postact_out"), FLOATS),
    **dict.fromkeys(("alpha_tensor", "beta_tensor", "amax"), (torch.float32,)),
    **dict.fromkeys(("cu_seqlens_m", "cu_seqlens_k", "masked_m", "a_idx", "group_order"), INDICES),
    "signals": SIGNALS,
}


def _check_tensors(call: Call) -> None:
    check_tensor("a", call.a, _BYTES if call.a_format else FLOATS, ndim=(2, 3))
    device = call.a.device
    check_tensor("b", call.b, _BYTES if call.b_format else (call.a.dtype,), device, ndim=(2, 3))
    for field, dtypes in _DTYPES.items():
        if (tensor := getattr(call, field)) is not None:
            ndim = 1 if dtypes is INDICES else None
            if field == "out" and is_swizzled(call.b_scales):
                dtypes += (torch.float8_e4m3fn, torch.float8_e5m2)
            check_tensor(argument_name(call.op, field), tensor, dtypes, device, ndim)


def _check_options(call: Call) -> None:
    if call.out_dtype is not None:
        if call.out_dtype not in FLOATS:
            raise TypeError(f"out_dtype is {call.out_dtype!r}; expected one of {FLOATS}")
        for field in ("out", "postact_out"):
            if (tensor := getattr(call, field)) is not None and tensor.dtype != call.out_dtype:
                raise TypeError(
                    f"{argument_name(call.op, field)} has dtype {tensor.dtype}; "
                    f"expected {call.out_dtype}, which is out_dtype"
                )
    if call.out is not None and not call.store_preact:
        raise ValueError("preact_out is a tensor; expected None, since store_preact is False")
    if call.sm_count is not None:
        check_count("sm_count", call.sm_count, 1)
    if call.config is not None and not isinstance(call.config, GemmConfig):
        raise TypeError(f"config is {call.config!r}; expected a hybrid.GemmConfig")


class _Values(NamedTuple):
    """Stands in for an operand in checks of its shape, which for fp4 is not that of its bytes."""

    shape: Shape
    ndim: int


def _values(operand: Tensor, format: str | None, k_dim: int) -> Any:
    shape = list(operand.shape)
    shape[k_dim] *= FORMATS[format].element.per_byte if format else 1
    return _Values(tuple(shape), operand.ndim)


def _check_operands(call: Call) -> tuple[Grouping, int, Shape, int]:
    """The grouping, the number of groups, the shape of the product, and K."""
    a, b = _values(call.a, call.a_format, -1), _values(call.b, call.b_format, -2)
    modes = (Grouping.VARLEN_M, Grouping.VARLEN_K, Grouping.MASKED)
    given = [mode for mode in modes if getattr(call, mode.value) is not None]
    if len(given) > 1:
        raise ValueError(f"{given[0].value} and {given[1].value} are both given; expected one")
    grouping = given[0] if given else Grouping.BATCH
    (m, k), n = a.shape[-2:], b.shape[-1]

    if grouping in (Grouping.BATCH, Grouping.MASKED):
        if call.a_idx is not None:
            raise ValueError("a_idx is given alone; expected it with cu_seqlens_m or cu_seqlens_k")
        batch = tuple(
            a.shape[:-2] if b.ndim == 2 or (a.ndim == 3 and b.shape[0] == 1) else b.shape[:1]
        )
        groups, product = batch[0] if batch else 1, (*batch, m, n)
        if a.ndim == 3 and a.shape[0] != 1:
            check_shape("b", b, (a.shape[0], k, n), (k, n), (1, k, n))
        if call.masked_m is not None:
            if not batch:
                raise ValueError(f"a has shape {(m, k)}; expected (G, M, K), as masked_m is given")
            check_shape("masked_m", call.masked_m, batch)
        check_shape("b", b, (*b.shape[:-2], k, n))
        return grouping, groups, product, k

    groups = getattr(call, grouping.value).shape[0] - 1
    if groups < 0:
        raise ValueError(f"{grouping.value} is empty; expected one entry more than the groups")
    if a.ndim != 2:
        raise ValueError(
            f"a has shape {tuple(a.shape)}; expected 2 dimensions, as {grouping.value} is given"
        )
    if grouping is Grouping.VARLEN_K:
        k = k if call.a_idx is None else call.a_idx.shape[0]
        check_shape("b", b, (k, n))
        return grouping, groups, (groups, m, n), k
    if b.ndim == 3:
        check_shape("cu_seqlens_m", getattr(call, grouping.value), (b.shape[0] + 1,))
    check_shape("b", b, (groups, k, n))
    return grouping, groups, (m if call.a_idx is None else call.a_idx.shape[0], n), k


def _check_vectors(call: Call, grouping: Grouping, groups: int, product: Shape) -> None:
    if call.bias is not None:
        check_shape("bias", call.bias, product[-1:], (groups, product[-1]))
    if call.row_scale is not None:
        check_shape("row_scale", call.row_scale, product[:-1], product[-2:-1])
    for name, tensor in (("alpha", call.alpha_tensor), ("beta", call.beta_tensor)):
        if tensor is not None and tensor.numel() != 1:
            _check_per_group(name, tensor, groups, "1 element, or ")
    if call.amax is not None:
        _check_per_group("amax", call.amax, groups, "")
    if call.group_order is not None:
        if grouping is Grouping.VARLEN_K or (grouping is Grouping.BATCH and len(product) == 2):
            raise ValueError("group_order is given; expected it only with cu_seqlens_m or a batch")
        check_shape("group_order", call.group_order, (groups,))
    if call.signals is not None:
        if grouping is not Grouping.MASKED:
            raise ValueError("signals is given alone; expected it with masked_m")
        check_shape("signals", call.signals, (groups,))


def _check_per_group(name: str, tensor: Tensor, groups: int, alternative: str) -> None:
    if tensor.numel() != groups or sum(1 for size in tensor.shape if size != 1) > 1:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}; "
            f"expected {alternative}a vector with one element for each of {groups} groups"
        )
