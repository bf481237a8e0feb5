"""The private names of PyTorch that hybrid uses.

Each has a stand-in, so a rename upstream never breaks `import hybrid` or an eager call. It costs
host time, or a clear error, or the one feature that needs the name.
"""

import pkgutil
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _private(name: str, stand_in: Any) -> Any:
    try:
        return pkgutil.resolve_name(f"torch.{name}")
    except (AttributeError, ImportError):
        return stand_in


def _empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


def _any_autocast() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


def _never(*_: Any) -> bool:
    return False


def _no_fake_mode(**_: Any) -> None:
    raise NotImplementedError(f"hybrid cannot find FakeTensorMode in torch {torch.__version__}")


current_gpu = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream = _private(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
# Inductor's allocator, on the current GPU. It skips the dispatcher: half of `empty`'s time.
empty_strided_cuda = _private("_C._dynamo.guards._empty_strided_cuda", _empty_strided)
any_autocast_enabled = _private("_C._is_any_autocast_enabled", _any_autocast)
# If this is unknown, every call goes through torch.library, where any mode would see it.
dispatch_mode_count = _private("_C._len_torch_dispatch_stack", lambda: 1)
in_func_transform = _private("_C._are_functorch_transforms_active", _never)
in_jit_trace = _private("_C._is_tracing", torch.jit.is_tracing)
is_batched_gradient = _private("_C._functorch.is_legacy_batchedtensor", _never)
disable_dispatch_modes = _private("utils._python_dispatch._disable_current_modes", nullcontext)
TorchDispatchMode = _private("utils._python_dispatch.TorchDispatchMode", object)
FakeTensorMode = _private("_subclasses.FakeTensorMode", _no_fake_mode)
DECOMPOSITIONS = _private("_decomp.decomposition_table", {})
active_fake_mode = _private("_guards.active_fake_mode", _never)
register_pytree_node = _private("utils._pytree.register_pytree_node", lambda *_, **__: None)
GetAttrKey = _private("utils._pytree.GetAttrKey", str)
_creation_meta = _private("_C._autograd._get_creation_meta", lambda view: "DEFAULT")
_is_key_excluded = _private("_C._dispatch_tls_is_dispatch_key_excluded", _never)
_AUTOGRAD = _private("_C.DispatchKey.AutogradFunctionality", None)


def is_fake(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device.type == "meta"


def direct_apply(function: Any) -> Any:
    """An autograd function's `apply`, less the Python wrapper that serves `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def in_forward_ad() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def below_autograd() -> bool:
    """Whether this runs inside an operator, which autograd does not see into."""
    return _is_key_excluded(_AUTOGRAD)


def is_restricted_view(view: Tensor) -> bool:
    """Whether it came from chunk, split or unbind, or was made under no_grad."""
    return not str(_creation_meta(view)).endswith("DEFAULT")


def has_dynamic_offset(tensor: Tensor) -> bool:
    """Whether `tensor` is a view, made in compiled code, whose offset is symbolic."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if not isinstance(tensor, FunctionalTensor) or get_base(tensor) is None:
        return False
    return not has_static_value(tensor.storage_offset())
