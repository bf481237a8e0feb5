"""The public ops."""

from ._activation import activation, dactivation
from ._gemm import gemm, gemm_act, gemm_dact, gemm_symmetric
from ._routing import cu_seqlens, route

__all__ = [
    "activation",
    "cu_seqlens",
    "dactivation",
    "gemm",
    "gemm_act",
    "gemm_dact",
    "gemm_symmetric",
    "route",
]
