"""From a call to its launches: dispatch, the passes around a GEMM, layers, and cached plans."""
