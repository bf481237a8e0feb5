"""The GEMM ops as operators.

Only an operator that mutates nothing may have a backward, so there is one that does and one that
does not. Each returns all results, with an empty tensor for any that it did not allocate.
"""

from dataclasses import fields
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hybrid._core.call import GemmOptions, argument_name, check_call, product_shape
from hybrid._core.operands import INPUTS, OUTPUTS, RESULTS, Operands, tensors_of
from hybrid._core.subclasses import check_subclass
from hybrid._core.torch_internals import has_dynamic_offset
from hybrid._plan.call import execute, steps
from hybrid.config import GemmConfig

from .library import define_op, options_schema, tensors_schema

_KNOBS = tuple(knob.name for knob in fields(GemmConfig))
_RASTERS = ("m", "n")
# An operator takes these scalars, then the inputs and, if it mutates, the outputs.
_SCALARS = f"{options_schema(GemmOptions)}, float alpha_value, float beta_value"
SCALAR_COUNT = len(GemmOptions._fields) + 2


def _schema(names: tuple[str, ...]) -> str:
    results = ", ".join(["Tensor"] * len(RESULTS))
    return f"({_SCALARS}, {tensors_schema(names, OUTPUTS)}) -> ({results})"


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
    for knob in values.keys() & {"pingpong", "persistent", "dynamic", "swap_ab"}:
        values[knob] = bool(values[knob])
    if "raster" in values:
        values["raster"] = _RASTERS[values["raster"]]
    return GemmConfig(**values)


def to_call(arguments: tuple[Any, ...]) -> tuple[GemmOptions, Operands]:
    *values, alpha, beta = arguments[:SCALAR_COUNT]
    options: Any = GemmOptions._make(values)
    tensors = zip(INPUTS + OUTPUTS, arguments[SCALAR_COUNT:], strict=False)
    given = {name: tensor for name, tensor in tensors if tensor is not None}
    config = options.config and _decode(tuple(options.config))
    return options._replace(config=config), Operands(**{"alpha": alpha, "beta": beta, **given})


def _to_arguments(options: GemmOptions, x: Operands, names: tuple[str, ...]) -> list[Any]:
    values = [1.0 if isinstance(factor, Tensor) else factor for factor in (x.alpha, x.beta)]
    encoded: Any = _encode(options.config)
    tensors = tensors_of(x, names)
    return [*options._replace(config=encoded), *values, *[tensors.get(name) for name in names]]


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    options, given = to_call(arguments)
    done = execute(options, given)
    return tuple(
        given.a.new_empty(0) if getattr(done, name) is getattr(given, name) else getattr(done, name)
        for name in RESULTS
    )


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    options, x = to_call(arguments)
    allocations = check_call(options, x)
    specs = (allocations.get(name, ((0,), x.a.dtype)) for name in RESULTS)
    return tuple(x.a.new_empty(shape, dtype=dtype) for shape, dtype in specs)


def _steps(*arguments: Any) -> Any:
    return steps(*to_call(arguments))


def _flops(*arguments: Any) -> int:
    options, x = to_call(arguments)
    _, product, k = product_shape(options, x)
    return 2 * prod(product[-2:] if options.grouping == "cu_seqlens_k" else product) * k


_functional = define_op("gemm", _run, _fake, _schema(INPUTS), _steps, _flops)
_mutating = define_op("gemm_into", _run, _fake, _schema(INPUTS + OUTPUTS), _steps, _flops)


def _mutate_views(*arguments: Any) -> Any:
    """Inductor drops the symbolic offset of a view that an operator writes, so that gets a copy."""
    options, x = to_call(arguments)
    views = {name: t for name, t in tensors_of(x, OUTPUTS).items() if has_dynamic_offset(t)}
    if views and x.signals is not None:  # which could then be raised before the rows are there
        raise ValueError(
            f"{argument_name(options, next(iter(views)))} is a view whose offset depends on a "
            "dynamic size; expected a fixed offset under torch.compile, since signals is given"
        )
    copies = {name: torch.empty_like(view).copy_(view) for name, view in views.items()}
    results = _mutating(*_to_arguments(options, x._replace(**copies), INPUTS + OUTPUTS))
    for name, view in views.items():
        view.copy_(copies[name])
    return results


# A composite operator, which the compiler expands once it knows the offsets. Dynamo cannot.
torch.library.define("hybrid::gemm_into_views", _schema(INPUTS + OUTPUTS))
torch.library.impl("hybrid::gemm_into_views", "CompositeImplicitAutograd", _mutate_views)


def run_registered(options: GemmOptions, x: Operands) -> Operands:
    """As `execute`, but a result that the call does not have may be an empty tensor."""
    if is_compiling():  # where the checks run later, on tensors that a subclass has unwrapped
        check_subclass("a", x.a)
        check_subclass("b", x.b)
    else:
        check_call(options, x)  # before the schema's own, less helpful errors
    given = tensors_of(x, OUTPUTS)
    if given:
        operator = torch.ops.hybrid.gemm_into_views if is_compiling() else _mutating
        results = operator(*_to_arguments(options, x, INPUTS + OUTPUTS))
    else:
        results = _functional(*_to_arguments(options, x, INPUTS))
    return x._replace(**{n: t for n, t in zip(RESULTS, results, strict=True) if n not in given})
