"""Refuses tensor subclasses that give matrix products a meaning of their own.

A subclass sees hybrid's custom ops, in `__torch_function__` and in `__torch_dispatch__`. But one
that waits for `F.linear` or `torch._grouped_mm` lets them pass, and its meaning would be lost.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .torch_internals import disable_dispatch_modes

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def compile_time_constant(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its slow import of the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_dtensor(value: Any) -> bool:
    """Without the slow import of `torch.distributed.tensor`."""
    return type(value) not in PLAIN_TYPES and hasattr(value, "device_mesh")


def check_subclass(name: str, tensor: Any) -> None:
    if is_dtensor(tensor):
        raise TypeError(
            f"{name} is a DTensor; expected a plain tensor, as from to_local(). Only the layers "
            "take DTensors, if their input is one too"
        )
    if overrides_products(tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, a tensor subclass whose __torch_function__ may "
            "redefine matrix products, which hybrid's kernels would bypass; expected a plain "
            "tensor or, for a quantized weight, a hybrid.QuantizedTensor"
        )


def overrides_products(value: Any) -> bool:
    return type(value) not in PLAIN_TYPES and isinstance(value, Tensor) and _overrides(type(value))


@compile_time_constant
def _overrides(kind: type) -> bool:  # Dynamo would trace through a cache's wrapper
    return _classify(kind)


@cache
def _classify(kind: Any) -> bool:
    foreign = [base for base in kind.__mro__ if base.__module__.partition(".")[0] != "torch"]
    disabled = torch._C._disabled_torch_function_impl
    if all(vars(base).get("__torch_function__", disabled) is disabled for base in foreign):
        return False
    # A wrapper of other tensors cannot be built here, so it cannot be tried.
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or not _multiplies_plainly(kind)


def _multiplies_plainly(kind: Any) -> bool:
    """Whether a small weight of this class gives the same products as a plain one."""
    with disable_dispatch_modes(), torch.no_grad():
        values = torch.arange(2048, dtype=torch.float32, device="cpu").sin().bfloat16()
        x, weight = values.view(2, 32, 32)
        groups = {"offs": torch.tensor([32], dtype=torch.int32, device="cpu")}
        products: list[tuple[Any, Tensor, dict[str, Tensor]]] = [
            (F.linear, weight, {}),
            (torch.mm, weight, {}),
            (torch.matmul, weight, {}),
            (Tensor.matmul, weight, {}),
            (torch._grouped_mm, weight[None], groups),
        ]
        for product, plain, options in products:
            expected = product(x, plain, **options)
            try:
                arguments = (x, Tensor._make_subclass(kind, plain))
                got = kind.__torch_function__(product, (kind,), arguments, options)
                with torch._C.DisableTorchFunctionSubclass():
                    if not torch.equal(got, expected):
                        return False
            except Exception:  # it needs attributes that only its own constructor sets
                return False
    return True
