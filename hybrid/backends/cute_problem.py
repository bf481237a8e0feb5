"""A `Problem` in the CuTe kernels' terms, and what TMA cannot address. No DSL import."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Literal

import torch

from ..activations import ACTIVATIONS
from ..config import GemmConfig
from ..cute_kernels.formats.base import UNSCALED, Format
from ..cute_kernels.formats.block_scaled import Mxfp8Output
from ..cute_kernels.formats.fp4_weights import Fp4Weights
from ..cute_kernels.formats.fp8_blocks import Fp8BlockOutput, Fp8Blocks
from ..cute_kernels.operands import Operands, Storage
from ..cute_kernels.schedulers.maps import MAX_SEARCH, MAX_TILES
from ..cute_kernels.variant import Variant
from ..formats import E2M1, FP32
from ..problem import Epilogue, Grouping, Matrix, Problem, Scales, Vector

TILE_KNOBS = ("tile_m", "tile_n", "tile_k", "cluster_m", "cluster_n", "pingpong")
_OUTPUT_FORMATS = {each.name: each for each in (Fp8BlockOutput(), Mxfp8Output())}
_MATRICES = ("a", "b", "c", "out", "postact")
_MAX_EXTENT = 2**31 - 2**12  # coordinates are Int32, and a cluster's tile may overhang
_MAX_PITCH = 2**32
_MAX_GATHERED_BYTES = 2**35
_MAX_GROUP_PITCH = 2**40


@cache
def toolchain_flaw() -> str | None:
    try:
        import_module(f"{__package__}.cute_plan")
    except Exception as error:  # a broken installation can raise anything
        return f"the CuTe DSL cannot be imported ({type(error).__name__}: {error})"
    return None


def _name(tensor: Matrix | Vector | None) -> str | None:
    return None if tensor is None else str(tensor.dtype).removeprefix("torch.")


def _required_order(problem: Problem, name: str) -> bool | None:
    """Whether a matrix must be row-major, or None if either order will do.

    A group may begin or end anywhere, which TMA allows only along a strided dimension.
    """
    if name in ("a", "b") and problem.b_scales:
        return name == "a"  # 8-bit MMAs, and the FP4 decoder, read only along K
    if problem.quantize_to and name == ("out" if problem.epilogue is Epilogue.DACT else "postact"):
        return True
    if problem.grouping is Grouping.VARLEN_K:
        return {"a": False, "b": True}.get(name)
    if problem.grouping is Grouping.VARLEN_M:
        return None if name == "b" else True
    if problem.grouping is Grouping.MASKED:
        return True if name in ("out", "postact") else None
    return None


def pitch(matrix: Matrix, row_major: bool) -> int:
    return (matrix.row_stride if row_major else matrix.col_stride) * matrix.dtype.itemsize


def _addressable(matrix: Matrix, row_major: bool) -> bool:
    step, extent = (
        (matrix.col_stride, matrix.cols) if row_major else (matrix.row_stride, matrix.rows)
    )
    bytes_apart = pitch(matrix, row_major)
    return (step == 1 or extent == 1) and bytes_apart % 16 == 0 and 0 < bytes_apart < _MAX_PITCH


def storage_of(problem: Problem, name: str) -> Storage | None:
    """None if the matrix is absent, or has no order that serves."""
    matrix, required = getattr(problem, name), _required_order(problem, name)
    for row_major in (True, False) if required is None else (required,):
        if matrix and _addressable(matrix, row_major):
            return Storage(str(_name(matrix)), row_major)
    return None


def _matrix_flaw(problem: Problem, name: str) -> str | None:
    matrix, storage = getattr(problem, name), storage_of(problem, name)
    if not matrix.aligned:
        return f"{name} does not start on a 16-byte boundary"
    if not 0 < min(matrix.rows, matrix.cols) <= max(matrix.rows, matrix.cols) <= _MAX_EXTENT:
        return f"{name} is empty, or has more than {_MAX_EXTENT} rows or columns"
    if storage is None:
        orders = {None: "row- or column-major", True: "row-major", False: "column-major"}
        return (
            f"{name} has strides ({matrix.row_stride}, {matrix.col_stride}), but must be "
            f"{orders[_required_order(problem, name)]} with lines a multiple of 16 bytes apart"
        )
    line = (matrix.cols if storage.row_major else matrix.rows) * matrix.dtype.itemsize
    if name in ("out", "postact") and line % 16:
        return f"TMA would write past the end of each line of {name}, up to a multiple of 16 bytes"
    lines = matrix.rows if storage.row_major else matrix.cols
    gathered = name == "a" and problem.a_idx
    if gathered and lines * pitch(matrix, storage.row_major) > _MAX_GATHERED_BYTES:
        return "a gathered a spans more than 32 GiB"
    group_pitch = matrix.group_stride * matrix.dtype.itemsize
    if group_pitch % 16 or group_pitch >= _MAX_GROUP_PITCH:
        return f"the matrices of {name} are not a multiple of 16 bytes apart"
    halved = name in ("c", "out") or (name == "b" and problem.epilogue is Epilogue.ACT)
    if halved and problem.has_halves:
        up_offset = matrix.cols // 2 * matrix.dtype.itemsize
        if storage.row_major and up_offset % 16:
            return f"the up half of {name} does not start on a 16-byte boundary"
    return None


def decodes(problem: Problem) -> bool:
    """Whether b alone is quantized, to FP4."""
    return problem.a_scales is None and problem.b.dtype is E2M1.native


def _decoding_flaw(problem: Problem) -> str | None:
    assert problem.b_scales
    scales = problem.b_scales.matrix
    if problem.a.dtype is not torch.bfloat16:
        return f"an FP4 b is decoded to bfloat16, but a is {_name(problem.a)}"
    if problem.epilogue is Epilogue.DACT or problem.quantize_to:
        return "an FP4 b is not decoded in a GEMM that runs backward or quantizes its result"
    if problem.grouping is Grouping.VARLEN_K or problem.symmetric:
        return "an FP4 b is not decoded in a GEMM that is symmetric or grouped along K"
    if problem.b_scales.swizzled or (scales.row_stride != 1 and scales.rows > 1):
        return "the scales of b are not contiguous along K"
    return None


def _decoding(problem: Problem) -> Fp4Weights | None:
    if not (problem.b_scales and decodes(problem)):
        return None
    format, scales = problem.b_scales.format, problem.b_scales.matrix
    assert format.block_k
    in_words = scales.aligned and scales.col_stride % 4 == scales.group_stride % 4 == 0
    return Fp4Weights(format.scale.name, format.block_k, skewed=not in_words)


def _operand_flaw(problem: Problem) -> str | None:
    scales = (problem.a_scales, problem.b_scales)
    if not any(scales):
        half = problem.a.dtype in (torch.bfloat16, torch.float16)
        return None if half else f"the operands are {_name(problem.a)}, not bfloat16 or float16"
    if decodes(problem):
        return _decoding_flaw(problem)
    if not all(each and each.format.scale is FP32 for each in scales):
        return "the tensor cores take quantized operands only if both are FP8 with fp32 scales"
    if problem.grouping is Grouping.VARLEN_K:
        return "FP8 operands cannot be grouped along K"
    return None


def _quantize_flaw(problem: Problem) -> str | None:
    if problem.quantize_to is None:
        return None
    name = problem.quantize_to.format.name
    if name not in _OUTPUT_FORMATS:
        return f"the epilogue does not quantize to {name}"
    if (
        problem.has_halves
        and problem.epilogue is Epilogue.DACT
        and problem.n % _OUTPUT_FORMATS[name].block
    ):
        return f"a block of {name} would straddle the gate and up halves"
    return None


def _b_scales(problem: Problem) -> Literal["block", "column", "fixed"] | None:
    if problem.b_scales is None or decodes(problem):
        return None
    format = problem.b_scales.format
    if format.block_rows == 1:
        return "column" if format.block_k else "fixed"
    # A tile's up columns start half of N on, which may be in the middle of a block.
    straddles = problem.has_halves and problem.epilogue is Epilogue.ACT and problem.n % 128
    return "column" if format.block_rows and straddles else "block"


def _format(problem: Problem) -> Format:
    """As Hopper multiplies a and b."""
    b_scales = _b_scales(problem)
    return Fp8Blocks(b_scales) if b_scales else _decoding(problem) or UNSCALED


def flaw(problem: Problem) -> str | None:
    """Why the Hopper kernel cannot run `problem`, or None."""
    return _operand_flaw(problem) or layout_flaw(problem)


def layout_flaw(problem: Problem) -> str | None:
    """Why no CuTe kernel can run `problem`, whatever its tensor cores multiply, or None."""
    if reason := _quantize_flaw(problem):
        return reason
    if 0 in (problem.m, problem.n, problem.k):
        return "the problem has a size of 0"
    if problem.grouping is not Grouping.BATCH and problem.groups > MAX_SEARCH:
        return f"there are more than {MAX_SEARCH} groups"
    if max(problem.m, problem.k) > _MAX_EXTENT or most_tiles(problem, 64, 16) > MAX_TILES:
        return "the problem has too many tiles for 32-bit indices"
    flaws = (_matrix_flaw(problem, name) for name in _MATRICES if getattr(problem, name))
    return next(filter(None, flaws), None)


def most_tiles(problem: Problem, rows: int, cols: int) -> int:
    """How many rows × cols tiles cover the output, however the groups' sizes fall."""
    blocks = -(-problem.m // rows)
    if problem.grouping is Grouping.VARLEN_M:
        return (blocks + min(problem.groups, problem.m) - 1) * -(-problem.n // cols)
    return blocks * problem.groups * -(-problem.n // cols)


def split_flaw(problem: Problem) -> str | None:
    """Why K cannot be split, or None."""
    if problem.grouping is not Grouping.BATCH or problem.symmetric:
        return "split_k applies to dense and batched products only"
    if problem.quantize_to:
        return "split_k cannot be combined with a fused quantize_to"
    if problem.n % 4:
        return "split_k needs N to be a multiple of 4"
    return None


def scales_of(problem: Problem) -> dict[str, Scales | None]:
    """By their names among the kernel's operands."""
    a, b, out = problem.a_scales, problem.b_scales, problem.quantize_to
    return {"a_scales": a, "b_scales": b, "out_scales": out}


def features(problem: Problem) -> Variant:
    """The kernel that an unflawed `problem` needs, with its tile and cluster left at 0."""
    a, b, c, out, postact = (storage_of(problem, name) for name in _MATRICES)
    assert a and b
    if out and problem.symmetric:
        out = out._replace(row_major=True)  # the result is its own transpose
    vectors = ("bias", "row_scale", "amax", "a_idx", "signals")
    others = {name: getattr(problem, name) for name in vectors}
    others |= {name: scales and scales.matrix for name, scales in scales_of(problem).items()}
    sums_rows = problem.epilogue is Epilogue.DACT and problem.row_scale
    return Variant(
        operands=Operands(
            *(a, b, out, c, postact),
            **{name: tensor and Storage(str(_name(tensor))) for name, tensor in others.items()},
            drow_partials=Storage("float32") if sums_rows else None,
            table=Storage("int32"),
        ),
        activation=problem.activation,
        epilogue=problem.epilogue.value,
        grouping=problem.grouping.value,
        gate_interleave=problem.gate_interleave,
        symmetric=problem.symmetric,
        format=_format(problem),
        quantize_to=_OUTPUT_FORMATS[problem.quantize_to.format.name]
        if problem.quantize_to
        else None,
    )


def _partial_products(variant: Variant) -> Variant:
    """The kernel that computes `variant`'s split-K partials: plain fp32, with no epilogue."""
    kept = ("a", "b", "a_scales", "b_scales", "table")
    inputs = {name: getattr(variant.operands, name) for name in kept}
    return Variant(
        operands=Operands(out=Storage("float32"), **inputs),
        activation=ACTIVATIONS[None],
        split_k=True,
        format=variant.format,
    )


def configured(variant: Variant, config: GemmConfig) -> Variant:
    """`variant` with the tile, cluster and split of a complete `config`."""
    variant = variant if config.split_k == 1 else _partial_products(variant)
    return replace(variant, **{knob: getattr(config, knob) for knob in TILE_KNOBS})
