"""Refuses a call whose outputs share memory with its other tensors, or with themselves."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid._core.call import GemmOptions, argument_name, reads_c
from hybrid._core.memory import span
from hybrid._core.operands import INPUTS, OUTPUTS, Operands, tensors_of


def overlap_check(options: GemmOptions, example: Operands) -> Callable[[Operands], None]:
    """The check for all calls with the shapes and strides of `example`, wherever they lie."""
    spans = {
        name: span(tensor)
        for name, tensor in tensors_of(example, INPUTS + OUTPUTS).items()
        if tensor.numel() and (name != "c" or reads_c(options, example))
    }
    names, pairs = list(spans), []
    for output in (name for name in names if name in OUTPUTS):
        check_distinct_elements(argument_name(options, output), getattr(example, output))
        pairs += [(output, other) for other in names[: names.index(output)]]

    def check(x: Operands) -> None:
        starts = {name: getattr(x, name).data_ptr() for name in names}
        for output, other in pairs:
            if -spans[other] < starts[other] - starts[output] < spans[output]:
                _check_disjoint(options, x, output, other)

    return check


def check_output(out: Tensor, inputs: dict[str, Any]) -> None:
    """The check of a layer's `out`, whose inputs may not have been checked yet."""
    if not out.is_contiguous():
        check_distinct_elements("out", out)
    storage = out.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    for name, x in inputs.items():
        dense = isinstance(x, Tensor) and x.layout is torch.strided
        near = dense and 0 <= x.data_ptr() - start < size and x.numel() and out.numel()
        if near and np.shares_memory(_addresses(out), _addresses(x)):
            raise ValueError(
                f"out overlaps {name} in memory; expected it to share no element with it"
            )


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and size of each dimension that has more than one element."""
    return [step for step in zip(tensor.stride(), tensor.shape, strict=True) if step[1] > 1]


def check_distinct_elements(name: str, tensor: Tensor) -> None:
    reach = 0
    for stride, size in sorted(_steps(tensor)):
        if stride <= reach:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so it may "
                "overlap itself; expected an output whose elements are distinct"
            )
        reach += stride * (size - 1)


def _check_disjoint(options: GemmOptions, operands: Operands, output: str, other: str) -> None:
    """For tensors whose address ranges meet. Column slices of one buffer do, and are fine."""
    x, y = getattr(operands, output), getattr(operands, other)
    in_place = (output, other) == ("out", "c")
    if in_place and (x.data_ptr(), x.dtype, _steps(x)) == (y.data_ptr(), y.dtype, _steps(y)):
        return
    if np.shares_memory(_addresses(x), _addresses(y)):
        raise ValueError(
            f"{argument_name(options, output)} overlaps {argument_name(options, other)} in memory; "
            f"expected it to share no element with it{', or be that very tensor' * in_place}"
        )


def _addresses(tensor: Tensor) -> np.ndarray:
    """An array at the tensor's addresses, for NumPy's exact overlap solver. It is never read."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * tensor.itemsize for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
