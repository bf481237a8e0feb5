"""The operands of a GEMM kernel, each declared once. No DSL import."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """One value for each operand, or None where the kernel lacks it.

    The values are `Storage`s in a variant, and addresses or `Strides` in a launch. Each comment
    gives the dimensions whose strides the kernel reads. A stride of 0 broadcasts.
    """

    a: Any = None  # (group, row, col), as are the next four
    b: Any = None
    out: Any = None  # with split-K, packed (slice, group, m, n) partial products: `row` alone
    c: Any = None
    postact: Any = None
    bias: Any = None  # (group, col)
    row_scale: Any = None  # (group, row)
    alpha: Any = None  # (group). At address 0, the launch's float stands in
    beta: Any = None  # likewise, and present exactly where alpha is
    amax: Any = None  # (group)
    a_idx: Any = None  # (row)
    signals: Any = None  # (group)
    a_scales: Any = None  # (group, row, col), oriented like the matrix that they scale
    b_scales: Any = None
    b_zeros: Any = None
    out_scales: Any = None
    b_global: Any = None  # (group), only as a pair
    # A pair: these are the up halves, and have the strides of the gate halves above.
    b_up: Any = None
    b_scales_up: Any = None
    b_zeros_up: Any = None
    b_global_up: Any = None
    bias_up: Any = None
    drow_partials: Any = None  # packed fp32 (column tiles, all rows): shares of drow_scale
    table: Any = None  # packed: see schedulers.table. Always present, at address 0 if unused
    partials: Any = None  # stream-K's workspace: see sm90.fixup

    def present(self) -> list[str]:
        """The names of those that are not None, in field order."""
        return [name for name, value in zip(self._fields, self, strict=True) if value is not None]


class Storage(NamedTuple):
    """An operand's element type and, for a matrix, its major order."""

    dtype: str
    row_major: bool = True


class Strides(NamedTuple):
    """In bytes."""

    group: Any = 0
    row: Any = 0
    col: Any = 0
