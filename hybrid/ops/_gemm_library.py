"""The GEMM ops as torch.library sees them, for torch.compile, dispatch modes and subclasses.

Only an op that mutates nothing may have a backward, so there is one that does and one that does
not. Each returns all five `Results`, with an empty tensor for any that it did not allocate.
"""

from dataclasses import fields
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_compiling

from ..config import GemmConfig
from ..dispatch import recording
from . import _gemm_backward
from ._call import (
    READ,
    WRITTEN,
    Call,
    Results,
    argument_name,
    check,
    inputs_of,
    options_of,
    outputs_of,
    tensors_of,
)
from ._execute import execute, steps
from ._subclasses import check_subclass

_KNOBS = tuple(knob.name for knob in fields(GemmConfig))
_RASTERS = ("m", "n")
_READ_SCHEMA = ", ".join(f"Tensor? {field}" for field in Call._fields[READ])
_WRITTEN_SCHEMA = ", ".join(
    f"Tensor(a{index}!)? {field}" for index, field in enumerate(Call._fields[WRITTEN])
)
_REST_SCHEMA = (
    "float alpha, float beta, str op, str? activation, int? gate_interleave, bool store_preact, "
    "ScalarType? out_dtype, str? a_format, str? b_format, str? quantize_to, str? backend, "
    "SymInt? sm_count, int[]? config"
)
_RESULTS_SCHEMA = "(Tensor, Tensor, Tensor, Tensor, Tensor)"
_MUTATING_SCHEMA = f"({_READ_SCHEMA}, {_WRITTEN_SCHEMA}, {_REST_SCHEMA}) -> {_RESULTS_SCHEMA}"


def _encode(config: GemmConfig | None) -> list[int] | None:
    if config is None:
        return None
    values = [getattr(config, knob) for knob in _KNOBS]
    return [
        -1 if v is None else _RASTERS.index(v) if isinstance(v, str) else int(v) for v in values
    ]


@cache
def _decode(codes: tuple[int, ...]) -> GemmConfig:
    values: dict[str, Any] = {k: code for k, code in zip(_KNOBS, codes, strict=True) if code >= 0}
    for knob in values.keys() & {"pingpong", "persistent", "dynamic"}:
        values[knob] = bool(values[knob])
    if "raster" in values:
        values["raster"] = _RASTERS[values["raster"]]
    return GemmConfig(**values)


def to_call(arguments: tuple[Any, ...]) -> Call:
    *rest, config = arguments
    if len(arguments) < len(Call._fields):
        rest[READ.stop : READ.stop] = [None] * (WRITTEN.stop - WRITTEN.start)
    return Call._make([*rest, config and _decode(tuple(config))])


def _real(*arguments: Any) -> tuple[Tensor | None, ...]:
    call = to_call(arguments)
    given = (call.out, call.postact_out, None, None, None)
    return tuple(
        call.a.new_empty(0) if result is own else result
        for result, own in zip(execute(call), given, strict=True)
    )


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    call = to_call(arguments)
    return tuple(
        call.a.new_empty(new[0], dtype=new[1]) if new else call.a.new_empty(0)
        for new in check(call).allocations
    )


_functional = torch.library.custom_op(
    "hybrid::gemm",
    _real,
    mutates_args=(),
    schema=f"({_READ_SCHEMA}, {_REST_SCHEMA}) -> {_RESULTS_SCHEMA}",
)
_mutating = torch.library.custom_op(
    "hybrid::gemm_into",
    _real,
    mutates_args=Call._fields[WRITTEN],
    schema=_MUTATING_SCHEMA,
)
_functional.register_fake(_fake)
_mutating.register_fake(_fake)
_functional.register_autograd(
    lambda ctx, *grads: (
        *_gemm_backward.gradients(ctx, *grads),
        *[None] * (len(Call._fields) - WRITTEN.stop),
    ),
    setup_context=lambda ctx, inputs, output: _gemm_backward.save(ctx, to_call(inputs)),
)


def _has_dynamic_offset(tensor: Tensor | None) -> bool:
    """Whether `tensor` is a view, made in the compiled code, whose offset is symbolic."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not isinstance(tensor, FunctionalTensor) or get_base(tensor) is None:
        return False
    return not has_static_value(tensor.storage_offset())


def _mutate_views(*arguments: Any) -> Any:
    """Inductor drops the symbolic offset of a view that an op writes, so that gets a copy."""
    call, given = to_call(arguments), list(arguments)
    views = [i for i in range(WRITTEN.start, WRITTEN.stop) if _has_dynamic_offset(arguments[i])]
    if views and call.signals is not None:  # which could then be raised before the rows are there
        raise ValueError(
            f"{argument_name(call.op, Call._fields[views[0]])} is a view whose offset depends on a "
            "dynamic size; expected a fixed offset under torch.compile, since signals is given"
        )
    for i in views:
        given[i] = torch.empty_like(arguments[i]).copy_(arguments[i])
    results = _mutating(*given)
    for i in views:
        arguments[i].copy_(given[i])
    return results


# A composite op, which the compiler expands once it knows the offsets. Dynamo cannot read them.
torch.library.define("hybrid::gemm_into_views", _MUTATING_SCHEMA)
torch.library.impl("hybrid::gemm_into_views", "CompositeImplicitAutograd", _mutate_views)


def _writer() -> Any:
    if is_compiling():
        return torch.ops.hybrid.gemm_into_views
    # `explain` may hold the caller's real outputs, whose versions the op would raise.
    return _mutating if recording.get() is None else _fake


def run_registered(call: Call) -> Results:
    if is_compiling():  # where `check` runs later, on tensors that a subclass has unwrapped
        check_subclass("a", call.a)
        check_subclass("b", call.b)
    else:
        geometry = check(call)  # before the schema's own, less helpful errors
        if (decisions := recording.get()) is not None:
            decisions += steps(call, geometry)
    rest = (call.alpha, call.beta, *options_of(call)[:-1], _encode(call.config))
    if all(tensor is None for tensor in outputs_of(call)):
        out, postact, drow_scale, *scales = _functional(*inputs_of(call), *rest)
    else:
        out, postact, drow_scale, *scales = _writer()(*tensors_of(call), *rest)
    has_postact = call.op in ("gemm_act", "gemm_dact")
    return (
        out if call.out is None and call.store_preact else call.out,
        postact if call.postact_out is None and has_postact else call.postact_out,
        drow_scale if call.op == "gemm_dact" and call.row_scale is not None else None,
        *(scales if call.quantize_to else (None, None)),
    )
