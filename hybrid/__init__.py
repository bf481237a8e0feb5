"""Fused, grouped and block-scaled GEMMs for PyTorch.

The public names are those in `__all__`, `__version__`, the functions in `hybrid.ops`, and
`hybrid.integrations.transformers.register`.

Every other module is private, with or without a leading underscore, and may change in any release:
`activations`, `backends`, `config`, `device`, `dispatch`, `formats`, `problem`, `quantized`,
`routes`, `cute_kernels` and `triton_kernels`. So are the custom ops in `torch.ops.hybrid`.
"""

from . import _flops, integrations, ops  # noqa: F401 - _flops registers its formulas
from ._autotune import autotune
from ._checkpoint import checkpoint_ops
from ._explain import explain
from ._settings import use_backend
from .config import GemmConfig
from .quantized import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "GemmConfig",
    "QuantizedTensor",
    "autotune",
    "checkpoint_ops",
    "explain",
    "integrations",
    "ops",
    "use_backend",
]
