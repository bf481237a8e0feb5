"""The portable GEMM. `kernel.py` puts together the tile map, the operand loads and the epilogue."""
