"""Fused, grouped and block-scaled GEMMs for PyTorch.

The public names are those in `__all__`, `__version__`, the functions in `hybrid.ops`, and
those in `hybrid.integrations.transformers`.

Everything else is private and may change in any release, and so are the operators in
`torch.ops.hybrid`. `hybrid.activation`, `hybrid.config` and `hybrid.quantized` stay importable,
since saved objects name them.
"""

from . import integrations, ops
from ._autograd.checkpoint import checkpoint_ops
from ._autograd.explain import explain
from ._autograd.precompile import precompile
from ._core.settings import batch_invariant, use_backend
from ._plan.autotune import autotune
from ._plan.layers.weight_cache import cache_quantized_weights
from .activation import Activation
from .config import GemmConfig
from .quantized import QuantizedTensor

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "GemmConfig",
    "QuantizedTensor",
    "autotune",
    "batch_invariant",
    "cache_quantized_weights",
    "checkpoint_ops",
    "explain",
    "integrations",
    "ops",
    "precompile",
    "use_backend",
]
