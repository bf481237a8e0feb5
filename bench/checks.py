"""Checks whole results before they are timed, to the tests' reference and tolerance.

The exact answer is computed in fp32, which is ample for 16-bit results and halves the memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybrid import QuantizedTensor, ops
from tests import recipes, reference

from .binds import training
from .case import DTYPE, Bind, Inputs, bind_plainly

Check = Callable[..., None]  # takes a result, and optionally a factor that widens the bound
_CHUNK = 2**26  # elements compared at once


def tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x)]


def _values(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, QuantizedTensor):
        return x.dequantize(dtype, backend="torch")
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x


def _against(expect: Callable[[torch.dtype], Any], dtype: torch.dtype = DTYPE) -> Check:
    exact, own = tensors(expect(torch.float32)), tensors(expect(dtype))

    def check(result: Any, slack: float = 1) -> None:
        for i, outputs in enumerate(zip(tensors(result), exact, own, strict=True)):
            rows = _CHUNK // outputs[0].shape[-1]
            chunks = (x.flatten(0, -2).split(rows) for x in outputs)
            for j, chunk in enumerate(zip(*chunks, strict=True)):
                got, truth, pytorch = chunk
                if slack != 1:
                    pytorch = truth + slack * (pytorch - truth)
                reference.assert_accurate(got, truth, pytorch, f"output {i} from row {j * rows}")

    return check


def gemm(name: str, inputs: Inputs) -> Check:
    ordered = ("a", "b", "preact", "activation")
    args = [inputs[key] for key in ordered if key in inputs]
    skipped = (*ordered, "out", "expected_m")
    kwargs = {key: value for key, value in inputs.items() if key not in skipped}
    function = getattr(reference, name)
    dtype = args[0].dtype if torch.is_tensor(args[0]) else DTYPE
    args = [_values(x, torch.float32) if isinstance(x, QuantizedTensor) else x for x in args]
    return _against(lambda dtype: function(*args, **kwargs, dtype=dtype), dtype)


def activation(inputs: Inputs) -> Check:
    function: Any = reference.dactivation if "grad" in inputs else reference.activation
    args = [inputs[key] for key in ("grad", "x") if key in inputs]
    return _against(lambda dtype: function(*(x.to(dtype) for x in args), inputs["activation"]))


def quantize(inputs: Inputs) -> Check:
    expected = ops.quantize(**inputs, backend="torch")

    def check(result: Any) -> None:
        for name in ("data", "scales"):
            pair = (getattr(q, name).flatten().view(torch.uint8) for q in (result, expected))
            if not torch.equal(*pair):
                raise AssertionError(f"{name} differs from the torch backend's")

    return check


def _rounded(x: Tensor, format: str | None) -> Tensor:
    return x if format is None else _values(ops.quantize(x, format, backend="torch"), x.dtype)


def _plain_experts(
    groups: Sequence[Tensor],
    w1: Tensor,
    w2: Tensor,
    activation: str = "swiglu",
    gate_interleave: int | None = None,
    activation_format: str | None = None,
) -> Tensor:
    """The exact answer leaves the activation unquantized, so quantizing it counts as error.

    Two correct kernels round it differently, since they quantize slightly different values.
    """
    preact = torch.cat([rows @ up.T for rows, up in zip(groups, w1.unbind(), strict=True)])
    hidden = reference.activation(preact, activation, gate_interleave)
    if hidden.dtype != torch.float32:
        hidden = _rounded(hidden, activation_format)
    groups = hidden.split([len(rows) for rows in groups])
    return torch.cat([rows @ down.T for rows, down in zip(groups, w2.unbind(), strict=True)])


def _plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.T


def _plain_mlp(x: Tensor, w1: Tensor, w2: Tensor, **options: Any) -> Tensor:
    x = _rounded(x, options.get("activation_format"))
    return _plain_experts([x], w1[None], w2[None], **options)


def _plain_moe(
    x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w1: Tensor, w2: Tensor, **options: Any
) -> Tensor:
    x = _rounded(x, options.get("activation_format"))
    order = topk_ids.flatten().argsort()
    counts = topk_ids.flatten().bincount(minlength=len(w1)).tolist()
    y = _plain_experts(x[order // topk_ids.shape[1]].split(counts), w1, w2, **options)
    return (y[order.argsort()].unflatten(0, topk_ids.shape) * topk_weights[..., None]).sum(1)


_LAYERS: dict[str, Any] = {"linear": _plain_linear, "mlp": _plain_mlp, "moe": _plain_moe}


def layer(name: str, inputs: Inputs, bind: Bind = bind_plainly) -> Check:
    def expect(dtype: torch.dtype) -> Any:
        return bind(_LAYERS[name], {key: _values(x, dtype) for key, x in inputs.items()})()

    return _against(expect)


def recipe(name: str, recipe: str, inputs: Inputs) -> Check:
    """Quantizing counts as error, and PyTorch's model of the recipe sets the bound."""

    def expect(dtype: torch.dtype) -> Any:
        model = partial(getattr(recipes, name), recipe=None if dtype is torch.float32 else recipe)
        return training(model, {key: _values(x, dtype) for key, x in inputs.items()})()

    return _against(expect)
