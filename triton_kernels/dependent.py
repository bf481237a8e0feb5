"""Programmatic dependent launch (PDL): a kernel starts while the previous one is still running.

Both functions do nothing before Hopper, on AMD GPUs and in the interpreter.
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
    """griddepcontrol.launch_dependents: the stream's next kernel may start, if launched by PDL."""
    if _available():
        gdc_launch_dependents()


@triton.jit
def wait_for_previous() -> None:
    """griddepcontrol.wait: returns once the previous kernel ends and its writes are visible."""
    if _available():
        gdc_wait()
