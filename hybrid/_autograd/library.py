"""Registers an op with torch.library, for torch.compile, dispatch modes and tensor subclasses."""

from collections.abc import Callable, Iterable
from typing import Any, get_type_hints

import torch
from torch.utils.flop_counter import register_flop_formula

from hybrid._plan.dispatch import Decision
from hybrid.config import GemmConfig

# For `explain`: by operator, a function of its arguments that says what it would launch.
STEPS: dict[Any, Callable[..., Iterable[Decision]]] = {}
# For `precompile`: the implementation of each operator that multiplies matrices.
PRODUCTS: dict[Any, Callable[..., Any]] = {}

_SCHEMA_TYPES = {
    bool: "bool",
    str: "str",
    str | None: "str?",
    int | None: "SymInt?",
    torch.dtype | None: "ScalarType?",
    GemmConfig | None: "int[]?",
}


def options_schema(options: type) -> str:
    """A NamedTuple's fields as arguments."""
    return ", ".join(f"{_SCHEMA_TYPES[t]} {name}" for name, t in get_type_hints(options).items())


def tensors_schema(names: Iterable[str], mutable: Iterable[str] = ()) -> str:
    return ", ".join(f"Tensor({n}!)? {n}" if n in mutable else f"Tensor? {n}" for n in names)


def define_op(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    schema: str | None = None,
    steps: Callable[..., Iterable[Decision]] | None = None,
    flops: Callable[..., int] | None = None,
) -> Any:
    """Returns the operator ``hybrid::name``. All four functions take its arguments.

    Args:
        schema: by default, inferred from the annotations of `run`.
        flops: what `FlopCounterMode` counts: as much as for the same `F.linear` calls. Group
            lengths are on the device, so a ragged op counts every row that it has room for.
    """
    qualified = f"hybrid::{name}"
    schema = schema or torch.library.infer_schema(run, mutates_args=())
    torch.library.define(qualified, schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(qualified, "default", run)
    torch.library.register_fake(qualified, fake)
    packet = getattr(torch.ops.hybrid, name)
    if steps:
        STEPS[packet.default] = steps
    if flops:
        PRODUCTS[packet.default] = run
        register_flop_formula(packet, get_raw=True)(lambda *args, out_val=None: flops(*args))
    return packet.default
