"""Quantization, dequantization and the scale swizzle."""
