"""The kernel variant that a supported `Problem` needs. No DSL import."""

from dataclasses import replace

import torch

from hybrid._core.activations import ACTIVATIONS
from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Matrix, Problem
from hybrid.config import GemmConfig
from hybrid.cute_kernels import operands as kernel
from hybrid.cute_kernels.formats.base import Format
from hybrid.cute_kernels.variant import Variant

from .support import OUTPUT_FORMATS, TMA_OPERANDS, is_row_major

TILE_KNOBS = ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "pingpong")
# The kernel's operands, by their names in `Operands`. It writes drow_scale as partial sums, and
# stream-K's workspace, which is the last, is no operand of the call.
HOST_NAMES = [name.replace("drow_partials", "drow_scale") for name in kernel.Operands._fields[:-1]]
_INPUTS = ("a", "b", "a_scales", "b_scales")


def dtype_name(matrix: Matrix) -> str:
    return str(matrix.dtype).removeprefix("torch.")


def _storage(problem: Problem, name: str) -> kernel.Storage | None:
    """alpha, beta and the table may have the address 0, so their presence makes no new variant."""
    if name == "table":
        return kernel.Storage("int32")
    if (matrix := getattr(problem.layouts, name)) is None or name in ("alpha", "beta"):
        return None
    if name == "b_global" and not problem.layouts.b_global_up:  # it is folded into alpha
        return None
    # A symmetric result is its own transpose.
    either = name in TMA_OPERANDS and not (name == "out" and problem.symmetric)
    return kernel.Storage(dtype_name(matrix), bool(is_row_major(problem, name)) if either else True)


def untiled(problem: Problem, format: Format) -> Variant:
    """With its tile left at 0."""
    return Variant(
        kernel.Operands(*(_storage(problem, name) for name in HOST_NAMES)),
        problem.activation,
        epilogue=problem.epilogue.value,
        grouping=problem.grouping.value,
        gate_interleave=problem.gate_interleave,
        symmetric=problem.symmetric,
        format=format,
        quantize_to=OUTPUT_FORMATS[problem.quantize_to.name] if problem.quantize_to else None,
    )


def partial_products(problem: Problem) -> Problem:
    """Split-K's first launch: plain fp32 products, with no epilogue."""
    m, n = problem.m, problem.n
    layouts = dict.fromkeys(Operands._fields) | {"out": Matrix(torch.float32, m, n, m * n, n, 1)}
    layouts |= {name: getattr(problem.layouts, name) for name in _INPUTS}
    plain = {"epilogue": Epilogue.LINEAR, "activation": ACTIVATIONS[None], "gate_interleave": None}
    return replace(problem, layouts=Operands(**layouts), **plain)  # type: ignore[arg-type]


def configured(variant: Variant, config: GemmConfig, stream_k: bool = False) -> Variant:
    """`variant` with the tile, cluster and split of a complete `config`.

    With `stream_k`, the kernel sums its own slices of K. Otherwise a second launch does.
    """
    if config.split_k != 1 and stream_k:
        operands = variant.operands._replace(partials=kernel.Storage("float32"))
        variant = replace(variant, operands=operands, stream_k=True)
    elif config.split_k != 1:
        kept = {name: getattr(variant.operands, name) for name in (*_INPUTS, "table")}
        operands = kernel.Operands(out=kernel.Storage("float32"), **kept)
        variant = Variant(operands, ACTIVATIONS[None], split_k=True, format=variant.format)
    return replace(variant, **{knob: getattr(config, knob) for knob in TILE_KNOBS})
