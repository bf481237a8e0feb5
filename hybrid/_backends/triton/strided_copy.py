"""A copy that runs near the memory's bandwidth, whatever the alignment of either side."""

from functools import lru_cache

from torch import Tensor
from triton import cdiv

from hybrid.triton_kernels.launch import Launcher
from hybrid.triton_kernels.strided_copy import copy_kernel

from .layouts import Matrices

_PLANS = 1024


@lru_cache(_PLANS)
def _plan_copy(device: int, out: Matrices, x: Matrices) -> Launcher:
    rows, cols = x.shape[-2:]
    block_rows, block_cols = (64, 64) if x.column_major or cols < 256 else (16, 256)
    return Launcher(
        copy_kernel,
        (x.batch * cdiv(rows, block_rows) * cdiv(cols, block_cols),),
        out.layout(),
        x.layout(),
        block_rows,
        block_cols,
        aligned={name for name, t in (("out", out), ("x", x)) if t.aligned},
        launch_pdl=True,
    )


def copy(out: Tensor, x: Tensor) -> None:
    """Both are matrices, or batches of them, of one shape and dtype."""
    if out.stride(-1) != 1:
        out, x = out.mT, x.mT
    _plan_copy(x.get_device(), Matrices.of(out), Matrices.of(x))(out, x)
