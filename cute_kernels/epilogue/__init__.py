"""The fused epilogue, shared by all architectures."""
