"""Cases of the ops that only stream memory: activations and quantizers."""

from functools import partial
from typing import Any

from hybrid import ops

from .. import checks, inputs, work
from ..case import Case, Inputs
from ..peers import pytorch

# How often each format must read its input: a scale for the whole matrix takes a pass of its own.
FORMAT_READS = {
    "fp8_tensor": 2,
    "fp8_row": 1,
    "fp8_1x128": 1,
    "fp8_128x128": 1,
    "mxfp8": 1,
    "mxfp8_e5m2": 1,
    "mxfp4": 1,
    "nvfp4": 2,
}


def _quantize_bytes(x: Inputs, result: Any) -> float:
    return FORMAT_READS[x["format"]] * x["x"].nbytes + work.size(result)


def _streaming(name: str, op: Any, make: Any, check: Any, moved: Any = work.all_bytes) -> Case:
    return Case(name, op, make, check, moved, (pytorch.COPY,), "TB/s")


def cases() -> list[Case]:
    cases = []
    for name, narrowing in (("swiglu", 2), ("gelu_tanh", 1)):
        forward = partial(inputs.light, activation=name)
        backward = partial(inputs.light_backward, name, narrowing)
        cases += [
            _streaming(f"activation {name}", ops.activation, forward, checks.activation),
            _streaming(f"dactivation {name}", ops.dactivation, backward, checks.activation),
        ]
    for format, reads in FORMAT_READS.items():
        name = f"quantize {format}{' (two reads)' * (reads == 2)}"
        make = partial(inputs.light, format=format)
        cases.append(_streaming(name, ops.quantize, make, checks.quantize, _quantize_bytes))
    return cases
