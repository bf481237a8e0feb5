"""What no CuTe kernel can run, whatever its tensor cores multiply. No DSL import."""

from hybrid._core.problem import TMA_ALIGNMENT, Epilogue, Grouping, Problem
from hybrid.cute_kernels.formats.base import Format
from hybrid.cute_kernels.formats.block_scaled import Mxfp8Output
from hybrid.cute_kernels.formats.fp8_blocks import Fp8BlockOutput, Fp8Blocks
from hybrid.cute_kernels.formats.fp8_rowwise import Fp8Rowwise
from hybrid.cute_kernels.schedulers.maps import MAX_SEARCH, MAX_TILES

OUTPUT_FORMATS = {each.name: each for each in (Fp8BlockOutput(), Mxfp8Output())}
TMA_OPERANDS = ("a", "b", "b_up", "c", "out", "postact")
_MAX_EXTENT = 2**31 - 2**12  # coordinates are Int32, and a cluster's tile may overhang
_MAX_GATHERED_BYTES = 2**35


def fp8_format(problem: Problem) -> Format | str:
    """For two FP8 operands with fp32 scales; or else why there is none."""
    assert problem.a_format and problem.b_format
    if problem.grouping is Grouping.VARLEN_K and problem.layouts.a_idx:
        return "FP8 operands cannot be gathered along K"
    if not (problem.a_format.block_k or problem.b_format.block_k):
        return Fp8Rowwise()
    if problem.b_format.block_rows == 1:
        return Fp8Blocks("column")
    # A tile's up columns start half of N on, which may be in the middle of a block.
    fused = problem.has_halves and problem.epilogue is Epilogue.ACT and not problem.layouts.b_up
    straddles = fused and problem.n % 128
    return Fp8Blocks("column" if problem.b_format.block_rows and straddles else "block")


def _required_major(problem: Problem, name: str) -> bool | None:
    """Whether a matrix must be row-major, or None if either order will do.

    A group may begin or end anywhere, which TMA allows only along a strided dimension.
    """
    name = name.removesuffix("_up")
    if name in ("a", "b") and problem.b_format:
        return name == "a"  # 8-bit MMAs, and the mixed-input mainloop, read only along K
    if problem.quantize_to and name == problem.quantized_result:
        return True
    if problem.grouping is Grouping.VARLEN_K:
        return {"a": False, "b": True}.get(name)
    if problem.grouping is Grouping.VARLEN_M:
        return None if name == "b" else True
    if problem.grouping is Grouping.MASKED:
        return True if name in ("out", "postact") else None
    return None


def is_row_major(problem: Problem, name: str) -> bool | None:
    """The order in which TMA addresses a matrix, or None if it cannot."""
    matrix, required = getattr(problem.layouts, name), _required_major(problem, name)
    orders = (True, False) if required is None else (required,)
    return next((row_major for row_major in orders if matrix.tma_addressable(row_major)), None)


def matrix_reason(problem: Problem, name: str) -> str | None:
    matrix, row_major = getattr(problem.layouts, name), is_row_major(problem, name)
    if not matrix.aligned:
        return f"{name} does not start on a 16-byte boundary"
    if not 0 < min(matrix.rows, matrix.cols) <= max(matrix.rows, matrix.cols) <= _MAX_EXTENT:
        return f"{name} is empty, or has more than {_MAX_EXTENT} rows or columns"
    if row_major is None:
        orders = {None: "row- or column-major", True: "row-major", False: "column-major"}
        return (
            f"{name} has strides {(matrix.group_stride, matrix.row_stride, matrix.col_stride)}, "
            f"but must be {orders[_required_major(problem, name)]} with lines and matrices a "
            "multiple of 16 bytes apart"
        )
    lines = matrix if row_major else matrix.transposed
    overhangs = lines.cols * matrix.dtype.itemsize % TMA_ALIGNMENT and not matrix.padded
    if name in ("out", "postact") and overhangs:
        return f"TMA would write past the end of each line of {name}, up to a multiple of 16 bytes"
    gathered = name == "a" and problem.layouts.a_idx
    if gathered and lines.rows * lines.pitch(True) > _MAX_GATHERED_BYTES:
        return "a gathered a spans more than 32 GiB"
    fused_b = name == "b" and problem.epilogue is Epilogue.ACT and not problem.layouts.b_up
    halved = fused_b or name in ("c", "out")
    up_offset = matrix.cols // 2 * matrix.dtype.itemsize
    if halved and problem.has_halves and row_major and up_offset % TMA_ALIGNMENT:
        return f"the up half of {name} does not start on a 16-byte boundary"
    return None


def _quantize_reason(problem: Problem) -> str | None:
    if problem.quantize_to is None:
        return None
    name = problem.quantize_to.name
    if name not in OUTPUT_FORMATS:
        return f"the epilogue does not quantize to {name}"
    backward = problem.epilogue is Epilogue.DACT
    if backward and problem.has_halves and problem.n % OUTPUT_FORMATS[name].block:
        return f"a block of {name} would straddle the gate and up halves"
    return None


def unsupported_reason(problem: Problem) -> str | None:
    if reason := _quantize_reason(problem):
        return reason
    if 0 in (problem.m, problem.n, problem.k):
        return "the problem has a size of 0"
    if problem.grouping is not Grouping.BATCH and problem.groups > MAX_SEARCH:
        return f"there are more than {MAX_SEARCH} groups"
    if max(problem.m, problem.k) > _MAX_EXTENT or most_tiles(problem, 64, 16) > MAX_TILES:
        return "the problem has too many tiles for 32-bit indices"
    present = (name for name in TMA_OPERANDS if getattr(problem.layouts, name))
    return next(filter(None, (matrix_reason(problem, name) for name in present)), None)


def most_tiles(problem: Problem, rows: int, cols: int) -> int:
    """How many rows × cols tiles cover the output, however the groups' sizes fall."""
    blocks = -(-problem.m // rows)
    if problem.grouping is Grouping.VARLEN_M:
        return (blocks + min(problem.groups, problem.m) - 1) * -(-problem.n // cols)
    return blocks * problem.groups * -(-problem.n // cols)
