"""The ways from a `Call` to `execute`: directly, through autograd, or through torch.library."""

from dataclasses import fields
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..config import GemmConfig
from ..dispatch import recording
from ..quantized import QuantizedTensor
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
from ._execute import execute, find_route
from ._gemm_quantized import unwrap, wrap_results
from ._modes import autocast, needs_grad, refuse_backward, traced


def run(call: Call) -> Any:
    """The `Results` of `call`, by the cheapest route that PyTorch's current modes allow."""
    a, b = autocast(call.a, call.b)
    if a is not call.a or b is not call.b:
        call = call._replace(a=a, b=b)
    if (
        call.quantize_to is not None
        or isinstance(b, QuantizedTensor)
        or isinstance(a, QuantizedTensor)
    ):
        return run_quantized(*unwrap(call))
    tensors = tensors_of(call)
    runner = _run_registered if traced(*tensors) else execute
    if not needs_grad(*tensors):
        return runner(call)
    if any(tensor is not None for tensor in outputs_of(call)):
        what = f"ops.{call.op} with an output argument"
        results = _run_unseen(runner, call)
        return tuple(t if t is None else refuse_backward(what, t, *tensors) for t in results)
    return _Differentiable.apply(*call) if runner is execute else runner(call)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Results:
        call = Call(*arguments)
        results = execute(call)
        _gemm_backward.save(ctx, call)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *_gemm_backward.gradients(ctx, *grads), *[None] * (len(Call._fields) - READ.stop)


def run_quantized(call: Call, histories: tuple[Tensor | None, ...]) -> Any:
    """For a call with raw operands, which autograd knows to be made from `histories`."""
    tensors = tensors_of(call)
    runner = _run_registered if traced(*tensors) else execute
    if needs_grad(*tensors, *histories):
        return wrap_results(call, _run_unseen(runner, call), (*tensors, *histories))
    return wrap_results(call, runner(call), ())


def _run_unseen(runner: Any, call: Call) -> Any:
    """Runs a call that has no backward while autograd is watching."""
    for field in ("out", "postact_out", "amax"):
        tensor = getattr(call, field)
        if needs_grad(tensor) and (tensor if tensor._base is None else tensor._base).is_leaf:
            raise ValueError(
                f"{argument_name(call.op, field)} is a leaf that requires grad, or a view of one; "
                "expected it to be written only under torch.no_grad()"
            )
    with torch.no_grad():
        return runner(call)


# torch.library lets only an op that mutates nothing have a backward, so there are two ops. Both
# return all five `Results`, with an empty tensor in place of each one that they did not allocate.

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


def _to_call(arguments: tuple[Any, ...]) -> Call:
    *rest, config = arguments
    if len(arguments) < len(Call._fields):
        rest[READ.stop : READ.stop] = [None] * (WRITTEN.stop - WRITTEN.start)
    return Call._make([*rest, config and _decode(tuple(config))])


def _real(*arguments: Any) -> tuple[Tensor | None, ...]:
    call = _to_call(arguments)
    given = (call.out, call.postact_out, None, None, None)
    return tuple(
        call.a.new_empty(0) if result is own else result
        for result, own in zip(execute(call), given, strict=True)
    )


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    call = _to_call(arguments)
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
    schema=f"({_READ_SCHEMA}, {_WRITTEN_SCHEMA}, {_REST_SCHEMA}) -> {_RESULTS_SCHEMA}",
)
_functional.register_fake(_fake)
_mutating.register_fake(_fake)
_functional.register_autograd(
    lambda ctx, *grads: (
        *_gemm_backward.gradients(ctx, *grads),
        *[None] * (len(Call._fields) - WRITTEN.stop),
    ),
    setup_context=lambda ctx, inputs, output: _gemm_backward.save(ctx, _to_call(inputs)),
)


def _run_registered(call: Call) -> Results:
    if not is_compiling():
        geometry = check(call)  # before the schema's own, less helpful errors
        if (decisions := recording.get()) is not None:
            decisions += find_route(call, geometry).steps
    rest = (call.alpha, call.beta, *options_of(call)[:-1], _encode(call.config))
    if any(tensor is not None for tensor in outputs_of(call)):
        out, postact, drow_scale, *scales = _mutating(*tensors_of(call), *rest)
    else:
        out, postact, drow_scale, *scales = _functional(*inputs_of(call), *rest)
    has_postact = call.op in ("gemm_act", "gemm_dact")
    return (
        out if call.out is None and call.store_preact else call.out,
        postact if call.postact_out is None and has_postact else call.postact_out,
        drow_scale if call.op == "gemm_dact" and call.row_scale is not None else None,
        *(scales if call.quantize_to else (None, None)),
    )
