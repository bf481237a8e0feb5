"""Takes `QuantizedTensor` operands apart for a `Call`, and puts a quantized result together."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..formats import FORMATS, Format, check_format
from ..quantized import QuantizedTensor, assemble, history_of
from ._call import Call, Results, quantized_result
from ._modes import refuse_backward


def unwrap(call: Call) -> tuple[Call, tuple[Tensor | None, ...]]:
    """`call` with raw operands, and the tensors through which autograd reaches their sources."""
    a: Any = call.a
    b: Any = call.b
    if call.quantize_to is not None:
        check_format("quantize_to", call.quantize_to)
    if not isinstance(b, QuantizedTensor):
        if isinstance(a, QuantizedTensor):
            raise TypeError(
                f"b has type {type(b).__name__}; expected a QuantizedTensor, since a is one"
            )
        return call, ()
    parts: dict[str, Any] = {}
    histories: tuple[Tensor | None, ...] = (b._history,)
    if isinstance(a, QuantizedTensor):
        check_pair("a", FORMATS[a._format], "b", FORMATS[b._format])
        data, scales = _oriented("a", a, k_dim=-1)
        parts.update(a=data, a_scales=scales, a_global=a._global_scale, a_format=a._format)
        histories = (a._history, b._history)
    data, scales = _oriented("b", b, k_dim=-2)
    parts.update(b=data, b_scales=scales, b_global=b._global_scale, b_format=b._format)
    return call._replace(**parts), histories


def check_direction(name: str, q: QuantizedTensor, k_dim: int) -> None:
    if q.block_dim != k_dim and not FORMATS[q._format].square:
        remedy = "dim=-1" if k_dim == -1 else "dim=-2, or pass an (N, K) weight as w.mT"
        raise ValueError(
            f"{name} has {q._format} blocks that run along dimension {q.block_dim} of its shape "
            f"{tuple(q.shape)}; expected them along K, dimension {k_dim}. Quantize it with {remedy}"
        )


def _oriented(name: str, q: QuantizedTensor, k_dim: int) -> tuple[Tensor, Tensor]:
    """The raw elements and scales, in the order of dimensions that the caller sees."""
    check_direction(name, q, k_dim)
    return (q._data.mT, q._scales.mT) if q._transposed else (q._data, q._scales)


def check_pair(a_name: str, a: Format, b_name: str, b: Format) -> None:
    if a.scale.name != b.scale.name:
        raise ValueError(
            f"{b_name} has format {b.name!r}; expected one with {a.scale.name} scales, to go with "
            f"{a_name}, which is {a.name!r}"
        )


def wrap_results(call: Call, results: Results, sources: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """What the op returns. Backward raises there if any of `sources` wants a gradient."""
    what = f"ops.{call.op} with {'a QuantizedTensor' if call.b_format else 'quantize_to'}"
    outputs: list[Any] = list(results[:3])
    for index, output in enumerate(results[:3]):
        if output is None:
            continue
        if call.quantize_to is None or index != quantized_result(call.op):
            outputs[index] = refuse_backward(what, output, *sources) if sources else output
            continue
        scales: Any = results[3]
        global_scale = results[4] if FORMATS[call.quantize_to].two_level else None
        history = history_of(what, *sources)
        outputs[index] = assemble(output, scales, global_scale, call.quantize_to, False, history)
    return tuple(outputs)
