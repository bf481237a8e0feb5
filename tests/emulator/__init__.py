"""Runs kernels compiled for SM100 on a Hopper GPU. See docs/emulation.md."""
