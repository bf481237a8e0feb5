"""Checks whole results before they are timed, to the tests' reference and tolerance.

The exact answer is computed in fp32, which is ample for 16-bit results and halves the memory.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hybrid import QuantizedTensor, ops
from tests import reference

from .case import DTYPE, Inputs, Run, bind_plainly

Check = Callable[[Any], None]
_CHUNK = 2**26  # elements compared at once


def tensors(result: Any) -> list[Tensor]:
    return [x for x in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(x)]


def _against(expect: Callable[[torch.dtype], Any], dtype: torch.dtype = DTYPE) -> Check:
    exact, own = tensors(expect(torch.float32)), tensors(expect(dtype))

    def check(result: Any) -> None:
        for i, outputs in enumerate(zip(tensors(result), exact, own, strict=True)):
            rows = _CHUNK // outputs[0].shape[-1]
            chunks = (x.flatten(0, -2).split(rows) for x in outputs)
            for j, chunk in enumerate(zip(*chunks, strict=True)):
                got, truth, pytorch = chunk
                reference.assert_accurate(got, truth, pytorch, f"output {i} from row {j * rows}")

    return check


def gemm(name: str, inputs: Inputs) -> Check:
    ordered = ("a", "b", "preact", "activation")
    args = [inputs[key] for key in ordered if key in inputs]
    kwargs = {key: value for key, value in inputs.items() if key not in (*ordered, "out")}
    function = getattr(reference, name)
    dtype = getattr(args[0], "dtype", DTYPE)
    args = [
        x.dequantize(torch.float32, backend="torch") if isinstance(x, QuantizedTensor) else x
        for x in args
    ]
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


def _plain_moe(x: Tensor, topk_ids: Tensor, topk_weights: Tensor, w1: Tensor, w2: Tensor) -> Tensor:
    order = topk_ids.flatten().argsort()
    counts = topk_ids.flatten().bincount(minlength=len(w1)).tolist()
    groups = x[order // topk_ids.shape[1]].split(counts)
    experts = zip(groups, w1.unbind(), w2.unbind(), strict=True)
    y = torch.cat(
        [reference.activation(rows @ up.T, "swiglu") @ down.T for rows, up, down in experts]
    )
    return (y[order.argsort()].unflatten(0, topk_ids.shape) * topk_weights[..., None]).sum(1)


def moe(bind: Callable[[Callable[..., Any], Inputs], Run], inputs: Inputs) -> Check:
    def expect(dtype: torch.dtype) -> Any:
        cast = {key: x.to(dtype) if x.is_floating_point() else x for key, x in inputs.items()}
        return bind(_plain_moe, cast)()

    return _against(expect)


moe_forward = partial(moe, bind_plainly)
