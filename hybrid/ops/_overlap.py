"""Refuses a call whose outputs share memory with its other tensors, or with themselves."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ._call import (
    WRITTEN,
    Call,
    argument_name,
    tensors_of,
)
from ._problem import reads_c

_C, _OUT = Call._fields.index("c"), Call._fields.index("out")


def overlap_check(call: Call) -> Callable[[Call], None]:
    """The check for all calls with the shapes and strides of `call`, wherever their tensors lie."""
    spans = [
        (index, _span(tensor))
        for index, tensor in enumerate(tensors_of(call))
        if isinstance(tensor, Tensor) and tensor.numel() and (index != _C or reads_c(call))
    ]
    outputs = [(index, span) for index, span in spans if index >= WRITTEN.start]
    for index, _ in outputs:
        _check_distinct_elements(_name(call, index), call[index])

    def check(call: Any) -> None:
        for output, output_span in outputs:
            start = call[output].data_ptr()
            for other, span in spans:
                if other == output:
                    break
                if -span < call[other].data_ptr() - start < output_span:
                    _check_disjoint(call, output, other)

    return check


def _name(call: Call, index: int) -> str:
    return argument_name(call.op, Call._fields[index])


def _steps(tensor: Any) -> list[tuple[int, int]]:
    """The stride and size of each dimension that has more than one element."""
    return [step for step in zip(tensor.stride(), tensor.shape, strict=True) if step[1] > 1]


def _span(tensor: Tensor) -> int:
    return (1 + sum(stride * (size - 1) for stride, size in _steps(tensor))) * tensor.itemsize


def _check_distinct_elements(name: str, tensor: Any) -> None:
    reach = 0
    for stride, size in sorted(_steps(tensor)):
        if stride <= reach:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so it may "
                "overlap itself; expected an output whose elements are distinct"
            )
        reach += stride * (size - 1)


def _check_disjoint(call: Any, output: int, other: int) -> None:
    """For tensors whose address ranges meet. Column slices of one buffer do, and are fine."""
    x, y = call[output], call[other]
    if (output, other) == (_OUT, _C):
        same_place = x.data_ptr() == y.data_ptr() and x.dtype == y.dtype
        if same_place and _steps(x) == _steps(y):
            return
    if np.shares_memory(_addresses(x), _addresses(y)):
        exception = ", or be that very tensor" if (output, other) == (_OUT, _C) else ""
        raise ValueError(
            f"{_name(call, output)} overlaps {_name(call, other)} in memory; "
            f"expected it to share no element with it{exception}"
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
