"""Small stand-ins for the kinds of tensor subclass that other libraries make of weights."""

import torch
from torch.utils._pytree import tree_map_only

PRODUCTS = ("linear", "mm", "matmul", "_grouped_mm")


def rounded(tensor):
    return tensor.to(torch.float8_e4m3fn).to(tensor.dtype)


class Marker(torch.Tensor):
    """Overrides nothing."""


class Forwarding(torch.Tensor):
    """Sees every function, and changes none."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs or {})


class FakeQuantized(torch.Tensor):
    """Holds ordinary values, and rounds them in products."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in PRODUCTS:
                args = tree_map_only(cls, rounded, args)
            return function(*args, **kwargs or {})


class Wrapper(torch.Tensor):
    """Runs every operator on the tensor inside it."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        like = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **like)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return f"{type(self).__name__}({self.inner})"

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, shape, strides):
        return cls(tensors["inner"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda t: t.inner, (args, kwargs or {}))
        result = op(*args, **kwargs)
        return cls(result) if op is torch.ops.aten.detach.default else result


class Fp8Training(Wrapper):
    """As torchao's training weights: it rounds in products, and is unwrapped by anything else."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function.__name__ in PRODUCTS:
                args = tree_map_only(cls, rounded, args)
            return function(*args, **kwargs or {})


class QuantizedInference(Fp8Training):
    """As torchao's MX tensors: it turns off its base's hook, and knows only a few operators."""

    __torch_function__ = torch._C._disabled_torch_function_impl
