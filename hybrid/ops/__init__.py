"""The public ops. The modules that define them are private."""

from ._activation import activation, dactivation
from ._gemm import gemm, gemm_act, gemm_dact, gemm_symmetric
from ._grouped_mm import grouped_mm
from ._linear import linear, mlp
from ._masked import grouped_gemm_nt_masked
from ._moe import moe
from ._quantize import quantize
from ._routing import combine, cu_seqlens, route
from ._swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "activation",
    "combine",
    "cu_seqlens",
    "dactivation",
    "gemm",
    "gemm_act",
    "gemm_dact",
    "gemm_symmetric",
    "grouped_gemm_nt_masked",
    "grouped_mm",
    "linear",
    "mlp",
    "moe",
    "quantize",
    "route",
    "swizzle_scales",
    "unswizzle_scales",
]
