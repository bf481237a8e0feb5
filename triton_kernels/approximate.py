"""Single instructions, good to about one ulp. Triton's own add steps for subnormal numbers."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .interpreter import INTERPRETED


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8):
        x = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    else:
        x = 1.0 / x
    return x


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    if not INTERPRETED and cuda_capability_geq(8):
        x = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    else:
        x = tl.exp2(x)
    return x
