"""Whether Triton's interpreter runs the kernels on the CPU, as a constant that kernels can test."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
