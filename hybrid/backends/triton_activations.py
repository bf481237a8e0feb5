"""Each activation by name, as a function that Triton kernels take as a constexpr argument."""

import triton

from ..activations import bind
from ..triton_kernels.activation import MATHS

ACTIVATIONS = bind(MATHS, triton.jit)
