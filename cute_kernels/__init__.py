"""GEMM kernels in CuTe DSL. Importing this package does not import the DSL."""
