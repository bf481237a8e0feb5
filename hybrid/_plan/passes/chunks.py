"""Cuts a GEMM into smaller ones, by groups or by columns, so that each needs only part of b."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from hybrid._core.operands import Operands
from hybrid._core.problem import Epilogue, Grouping, Problem

SCRATCH_BYTES = 256 << 20  # of b's values at once, unless one matrix is larger and cannot be cut
_COLUMN_STEP = 256  # a multiple of every block of scales and of gates, and of 16 bytes

# Elements, scales and any zero points, as (groups, N, K).
Parts = tuple[Tensor, Tensor, Tensor | None]
Views = tuple[Tensor, Tensor, Tensor, Tensor | None]  # where to write b's values, and their `Parts`


def _sliced(b: Parts, elements: Any, blocks: Any) -> Parts:
    return b[0][elements], b[1][blocks], None if b[2] is None else b[2][blocks]


@dataclass(frozen=True)
class Chunk:
    """The whole GEMM. Its subclasses are parts of one."""

    problem: Problem

    def operands(self, x: Operands) -> Operands:
        """This part of the whole GEMM's operands, but for b."""
        return x

    def weights(self, out: Tensor, b: Parts, block: int | None) -> list[Views]:
        """What fills `out` with this part of b, given all of it. `block` rows share a scale."""
        return [(out, *b)]


@dataclass(frozen=True)
class _Groups(Chunk):
    groups: slice

    def operands(self, x: Operands) -> Operands:
        first, stop = self.groups.start, self.groups.stop
        parts = {
            name: layout.view(getattr(x, name), stop)[first:]
            for name, layout in self.problem.layouts._asdict().items()
            if layout and layout.group_stride and name != "b"
        }
        if x.extents is not None:
            parts["extents"] = x.extents[
                first : stop + (self.problem.grouping is Grouping.VARLEN_M)
            ]
        return x._replace(group_order=None, **parts)

    def weights(self, out: Tensor, b: Parts, block: int | None) -> list[Views]:
        return [(out, *_sliced(b, self.groups, self.groups))]


@dataclass(frozen=True)
class _Columns(Chunk):
    """Some units, which are columns of postact if there is one. `total` is how many there are."""

    first: int
    count: int
    total: int

    def _spans(self, width: int) -> list[slice]:
        """This chunk's columns of a matrix that is `width` wide."""
        if width > self.total and self.problem.has_halves:
            return [slice(i, i + self.count) for i in (self.first, self.total + self.first)]
        per_unit = width // self.total
        return [slice(self.first * per_unit, (self.first + self.count) * per_unit)]

    def operands(self, x: Operands) -> Operands:
        parts = {
            name: tensor[..., self._spans(tensor.shape[-1])[0]]
            for name in ("out", "c", "postact", "bias")
            if (tensor := getattr(x, name)) is not None
        }
        return x._replace(**parts)

    def weights(self, out: Tensor, b: Parts, block: int | None) -> list[Views]:
        per_byte = max(self.total // b[0].shape[1], 1)  # elements may be packed along N
        spans, views = self._spans(b[0].shape[1] * per_byte), []
        for target, span in zip(out.chunk(len(spans), 1), spans, strict=True):
            blocks = slice(span.start // block, -(-span.stop // block)) if block else slice(None)
            elements = slice(span.start // per_byte, span.stop // per_byte)
            views.append((target, *_sliced(b, (slice(None), elements), (slice(None), blocks))))
        return views


def _units(problem: Problem) -> int:
    paired = problem.activation.gated and problem.epilogue is Epilogue.ACT
    return problem.n // 2 if paired else problem.n


def _columns_are_independent(problem: Problem) -> bool:
    if problem.symmetric or problem.grouping is Grouping.VARLEN_K:
        return False
    if problem.layouts.signals or (problem.epilogue is Epilogue.DACT and problem.layouts.row_scale):
        return False
    # A chunk's gates and ups are brought together in scratch memory, but in no other tensor.
    apart = (
        problem.layouts.out or problem.layouts.c or problem.layouts.bias or _units(problem) % 128
    )
    return not (problem.has_halves and apart)


def _some_groups(problem: Problem, first: int, step: int) -> Chunk:
    count = min(step, problem.groups - first)
    part = replace(problem, groups=count).with_layouts(group_order=None, table=None)
    if extents := problem.layouts.extents:
        part = part.with_layouts(
            extents=extents._replace(cols=extents.cols - problem.groups + count)
        )
    if problem.grouping is Grouping.VARLEN_M:
        part = replace(part, zero_padding=())
    return _Groups(part, slice(first, first + count))


def _some_columns(problem: Problem, first: int, step: int) -> Chunk:
    total = _units(problem)
    count = min(step, total - first)
    narrowed = {
        name: matrix._replace(cols=matrix.cols // total * count)
        for name in ("b", "out", "c", "postact", "bias")
        if (matrix := getattr(problem.layouts, name))
    }
    if problem.layouts.b.col_stride == 1:  # so that the scratch is as narrow as the chunks
        narrowed["b"] = narrowed["b"]._replace(row_stride=step)
    part = replace(problem, n=problem.n // total * count).with_layouts(**narrowed)
    return _Columns(part, first, count, total)


def split(problem: Problem) -> list[Chunk]:
    """Chunks whose part of b fits SCRATCH_BYTES. The first is largest."""
    b = problem.layouts.b
    matrix_bytes = max(problem.n * b.pitch(False), problem.k * b.pitch(True), 1)
    if problem.layouts.b.group_stride:
        cut, total, step = _some_groups, problem.groups, max(SCRATCH_BYTES // matrix_bytes, 1)
    elif _columns_are_independent(problem):
        cut, total = _some_columns, _units(problem)
        step = max(total * SCRATCH_BYTES // matrix_bytes // _COLUMN_STEP, 1) * _COLUMN_STEP
    else:
        return [Chunk(problem)]
    if step >= total or (cut is _some_columns and matrix_bytes <= SCRATCH_BYTES):
        return [Chunk(problem)]
    return [cut(problem, first, step) for first in range(0, total, step)]
