"""The operands of a GEMM, each declared once.

Argument checks, plan keys, layouts, overlap checks and the torch.library schema all follow from
this table.
"""

from enum import Enum
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
SIGNALS = (torch.int32, torch.uint32)
INT32_MAX = 2**31 - 1
_FP32 = (torch.float32,)
_SCALES = (*FLOATS, torch.uint8)


class Access(Enum):
    READ = "read"
    RESULT = "result"  # written, and allocated by the op unless the caller passes it
    UPDATE = "update"  # changed in place


class Operand(NamedTuple):
    """One row of the table.

    Attributes:
        axes: what indexes it within a group: "m", "n" or "k" of the product, or "i" for a list of
            indices. Two make a matrix, one a vector, and none a number for each group.
        dtypes: those that it may have, unless it holds quantized elements, which are bytes.
    """

    axes: str
    dtypes: tuple[torch.dtype, ...]
    access: Access = Access.READ


class Operands(NamedTuple):
    """A value for each operand, or None: a call's tensors, or a `Problem`'s layouts."""

    a: Annotated[Any, Operand("mk", FLOATS)] = None
    b: Annotated[Any, Operand("kn", FLOATS)] = None
    # gemm's result, gemm_act's preact or gemm_dact's dpreact
    out: Annotated[Any, Operand("mn", FLOATS, Access.RESULT)] = None
    postact: Annotated[Any, Operand("mn", FLOATS, Access.RESULT)] = None
    c: Annotated[Any, Operand("mn", FLOATS)] = None  # also gemm_dact's preact
    bias: Annotated[Any, Operand("n", FLOATS)] = None
    row_scale: Annotated[Any, Operand("m", FLOATS)] = None
    drow_scale: Annotated[Any, Operand("m", _FP32, Access.RESULT)] = None  # contiguous
    alpha: Annotated[Any, Operand("", _FP32)] = 1.0  # in a call, a tensor or a float
    beta: Annotated[Any, Operand("", _FP32)] = 1.0
    amax: Annotated[Any, Operand("", _FP32, Access.UPDATE)] = None
    signals: Annotated[Any, Operand("", SIGNALS, Access.UPDATE)] = None

    extents: Annotated[Any, Operand("i", INDICES)] = None  # cu_seqlens_m, cu_seqlens_k or masked_m
    a_idx: Annotated[Any, Operand("i", INDICES)] = None
    group_order: Annotated[Any, Operand("i", INDICES)] = None
    # The schedule table of `extents`, if routing has written it. Otherwise a launch does.
    table: Annotated[Any, Operand("i", INDICES)] = None

    # Scales are oriented like the matrix that they scale. Those of a result are contiguous.
    a_scales: Annotated[Any, Operand("mk", _SCALES)] = None
    b_scales: Annotated[Any, Operand("kn", _SCALES)] = None
    b_zeros: Annotated[Any, Operand("kn", (torch.uint8,))] = None  # int4's, shaped like its scales
    out_scales: Annotated[Any, Operand("mn", _SCALES, Access.RESULT)] = None
    a_global: Annotated[Any, Operand("", _FP32)] = None
    b_global: Annotated[Any, Operand("", _FP32)] = None
    out_global: Annotated[Any, Operand("", _FP32, Access.RESULT)] = None

    # A pair: the operand without the suffix is the gate half, and this is the up half, in the same
    # layout at another address. Only a gated gemm_act takes them, with gate and up as halves.
    b_up: Annotated[Any, Operand("kn", FLOATS)] = None
    b_scales_up: Annotated[Any, Operand("kn", _SCALES)] = None
    b_zeros_up: Annotated[Any, Operand("kn", (torch.uint8,))] = None
    b_global_up: Annotated[Any, Operand("", _FP32)] = None
    bias_up: Annotated[Any, Operand("n", FLOATS)] = None


OPERANDS: dict[str, Operand] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Operands, include_extras=True).items()
}
INPUTS = tuple(name for name, operand in OPERANDS.items() if operand.access is Access.READ)
OUTPUTS = tuple(name for name, operand in OPERANDS.items() if operand.access is not Access.READ)
RESULTS = tuple(name for name, operand in OPERANDS.items() if operand.access is Access.RESULT)


# These build `Operands` by position. Keywords would take two or three times the host time.
_DEFAULTS = tuple(Operands())
_AFTER_OUT, _AFTER_TABLE, _NO_PAIR = _DEFAULTS[3:], _DEFAULTS[16:], _DEFAULTS[-5:]


def plain_operands(a: Any, b: Any, out: Any) -> Operands:
    return tuple.__new__(Operands, (a, b, out) + _AFTER_OUT)  # noqa: RUF005


def layer_operands(up_to_alpha: tuple[Any, ...], groups: Any, a: Any, b: Any, out: Any) -> Operands:
    """`groups` is (extents, table, a_idx). The last three are (elements, scales, third part)."""
    extents, table, a_idx = groups
    first = up_to_alpha + (1.0, None, None, extents, a_idx, None, table)  # noqa: RUF005
    if b[1] is None:
        return tuple.__new__(Operands, first + _AFTER_TABLE)
    b_zeros, b_global = _zeros_or_global(b[2])
    scales = a[1], b[1], b_zeros, out[1], a[2], b_global, out[2]
    return tuple.__new__(Operands, first + scales + _NO_PAIR)


def paired_operands(gate: Operands, b: Any, scales: Any, extra: Any, bias: Any) -> Operands:
    """`gate` and an up half."""
    return tuple.__new__(Operands, (*gate[:-5], b, scales, *_zeros_or_global(extra), bias))


def _zeros_or_global(extra: Any) -> tuple[Any, Any]:
    """A quantized b's third part is zero points, or else a global scale."""
    return (extra, None) if extra is not None and extra.dtype is torch.uint8 else (None, extra)


def extra_operand(extra: Any) -> dict[str, Any]:
    """A quantized b's third part, as keywords."""
    zeros, global_scale = _zeros_or_global(extra)
    return {"b_zeros": zeros, "b_global": global_scale}


def tensors_of(operands: Operands, names: tuple[str, ...] = Operands._fields) -> dict[str, Any]:
    """Those of `names` that the call has as tensors."""
    values = {name: getattr(operands, name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
