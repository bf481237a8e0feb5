"""Cases drawn from a seed, over the projections of real models."""

from dataclasses import replace
from functools import partial
from itertools import cycle

from hybrid import ops

from .. import inputs
from ..case import MICROSECONDS, Case
from ..models import Draw
from ..peers import deep_gemm, humming, pytorch, quack
from .gemms import FP8_BLOCKS, gemm_case, quantized, shape_name

_PRODUCTS = {
    "forward": inputs.dense,
    "dgrad": inputs.input_gradient,
    "wgrad": inputs.weight_gradient,
}
# The draws take these in turn.
_ROWWISE_FORMATS = ("fp8_row", "fp8_tensor")
_FP4_FORMATS = ("mxfp4", "nvfp4")


def product(kind: str, m: int, n: int, k: int) -> Case:
    """One of the three GEMMs of a linear layer, against cuBLAS."""
    name, make = f"{kind} {shape_name(m, n, k)}", partial(_PRODUCTS[kind], m, n, k)
    return gemm_case(name, ops.gemm, make, pytorch.CUBLAS, unit=MICROSECONDS)


def fp8_block_product(m: int, n: int, k: int) -> Case:
    return quantized(product("forward", m, n, k), *FP8_BLOCKS, deep_gemm.DENSE)


def rowwise_product(format: str, m: int, n: int, k: int) -> Case:
    rival = replace(pytorch.SCALED_MM, hopper=format == "fp8_row")  # a CPU takes no row scales
    return quantized(product("forward", m, n, k), format, format, rival)


def w4_product(format: str, m: int, n: int, k: int) -> Case:
    return quantized(product("forward", m, n, k), None, format, *humming.dense(n), *quack.w4a16(m))


def _from(projection: str, case: Case) -> Case:
    return replace(case, name=f"{case.name}, {projection}")


def dense_drawn(draw: Draw) -> list[Case]:
    return [
        _from(name, product(kind, *shape))
        for m, (name, n, k) in draw.problems("dense_drawn")
        for kind, shape in {"forward": (m, n, k), "dgrad": (m, k, n), "wgrad": (n, k, m)}.items()
    ]


def fp8_block(draw: Draw) -> list[Case]:
    problems = draw.problems("fp8_block", 128)
    return [_from(name, fp8_block_product(m, n, k)) for m, (name, n, k) in problems]


def fp8_rowwise(draw: Draw) -> list[Case]:
    problems = zip(cycle(_ROWWISE_FORMATS), draw.problems("fp8_rowwise", 16))
    return [_from(name, rowwise_product(format, m, n, k)) for format, (m, (name, n, k)) in problems]


def w4a16(draw: Draw) -> list[Case]:
    """A third of the cases are int4, whose groups of 128 need a draw of their own."""
    int4 = draw._replace(size=-(-draw.size // 2)).problems("int4", 128)
    problems = [*zip(cycle(_FP4_FORMATS), draw.problems("w4a16", 64)), *zip(cycle(["int4"]), int4)]
    return [_from(name, w4_product(format, m, n, k)) for format, (m, (name, n, k)) in problems]
