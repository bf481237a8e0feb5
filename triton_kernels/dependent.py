"""Programmatic dependent launch, by which a kernel starts while the one before it still runs.

Both functions do nothing on a GPU that lacks it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from .interpreter import INTERPRETED


@triton.constexpr_function
def _available() -> tl.constexpr:
    return not INTERPRETED and cuda_capability_geq(9)


@triton.jit
def let_next_start() -> None:
    if _available():
        gdc_launch_dependents()


@triton.jit
def wait_for_previous() -> None:
    """What the kernel before wrote is visible after this."""
    if _available():
        gdc_wait()
