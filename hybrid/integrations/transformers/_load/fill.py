"""Copies a checkpoint's matrices into their modules, one at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hybrid._core.formats import DEFAULT_ZERO_POINT, FORMATS
from hybrid._core.operands import FLOATS

from .._experts import _gating
from .files import StoredMatrix
from .modules import QuantizedExperts, QuantizedProjection
from .weights import Request, Weight

Read = Callable[[Request], Weight]


def fill_linear(linear: Any, stored: StoredMatrix, read: Read) -> None:
    device = _pop_placeholder(linear).device
    weight = read(Request(stored, linear.out_features, linear.in_features, device))
    if linear.bias is None:  # else transformers has loaded it
        _check_no_bias(stored)
    _store(linear, stored.name, [weight], device)


def fill_plain(module: Any, stored: StoredMatrix, read: Read) -> None:
    """Dequantizes into the weight of a module that is not a plain product, such as a router."""
    (rows, k), device = module.weight.shape, module.weight.device
    linear = QuantizedProjection(k, rows)
    _store(linear, stored.name, [read(Request(stored, rows, k, device))], device)
    columns = slice(None) if linear.column_order is None else linear.column_order
    module.weight[:, columns] = linear.weight.dequantize(module.weight.dtype)
    module.weight = nn.Parameter(module.weight)


def fill_experts(
    experts: QuantizedExperts, original: Any, stored: dict[str, list[StoredMatrix]], read: Read
) -> None:
    """`stored` has each expert's matrix for each projection, in the order in which they run."""
    placeholder = _pop_placeholder(experts)
    device, count = placeholder.device, experts.num_experts
    experts.activation, interleave = _gating(original)
    experts.gate_interleave = interleave if "gate_up_proj" in stored else None
    _, hidden, width = (
        original.down_proj.mT if original.is_transposed else original.down_proj
    ).shape
    shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}

    def read_expert(projection: str, index: int) -> Weight:
        matrix, (rows, k) = stored[projection][index], shapes.get(projection, (width, hidden))
        weight = read(Request(matrix, rows, k, device))
        if original.has_bias:
            weight.rows["bias"] = matrix.take("bias", FLOATS, (rows,)).to(placeholder.dtype)
        else:
            _check_no_bias(matrix)
        return weight

    for index in range(count):
        name = stored["down_proj"][index].name.rpartition(".")[0]
        weights = {projection: read_expert(projection, index) for projection in stored}
        *first, down = weights.values()
        _align_orders(name, first, down)
        if index == 0:
            joined = len(first) == 2 and _joinable(first[0], first[1], width)
            for projection in ("gate_up_proj", "down_proj") if joined else stored:
                rows, k = shapes.get(projection, (width, hidden))
                experts.add_module(projection, QuantizedProjection(k, rows).eval())
        for projection, linear in experts.named_children():
            parts = [weights[projection]] if projection in weights else first
            _store(linear, f"{name}'s {projection}", parts, device, (index, count))


def _pop_placeholder(module: Any) -> Tensor:
    """An element in the model's dtype, on the device that transformers chose for the module."""
    placeholder = module.placeholder
    del module.placeholder
    return placeholder


def _check_no_bias(stored: StoredMatrix) -> None:
    if "bias" in stored and stored.peek("bias").any():  # AutoGPTQ saves zeros
        raise ValueError(f"{stored.parts['bias'][0]} is not zero, but the model has no such bias")


def _align_orders(name: str, first: list[Weight], down: Weight) -> None:
    """Has the first projection write its result in the order that the second one reads."""
    if (order := down.shared.pop("column_order", None)) is not None:
        for weight in first:
            weight.rows = {part: t.to(order.device)[order] for part, t in weight.rows.items()}
    orders = [weight.shared.get("column_order", torch.empty(0)).cpu() for weight in first]
    if not torch.equal(orders[0], orders[-1]):
        raise ValueError(f"the gate and up projections of {name} differ in g_idx; expected one")


def _joinable(gate: Weight, up: Weight, rows: int) -> bool:
    """Whether one above the other is still a matrix of their format."""
    format = FORMATS[gate.format]
    whole_blocks = format.block_rows is not None and rows % format.block_rows == 0
    return gate.format == up.format and whole_blocks and not format.two_level


def _store(
    linear: Any,
    name: str,
    weights: list[Weight],
    device: torch.device,
    expert: tuple[int, int] | None = None,
) -> None:
    """Copies `weights`, one above the other, into a layer or its `expert` (index, count)."""
    index, batch = (expert[0], expert[1:]) if expert else (..., ())
    for position, weight in enumerate(weights):
        if not linear.format:
            linear.format, linear.activation_format = weight.format, weight.activation_format
        for part, tensor in (weight.rows | weight.shared).items():
            pieces = len(weights) if part in weight.rows else 1
            if getattr(linear, part) is None:
                shape = (pieces * len(tensor), *tensor.shape[1:]) if tensor.ndim else ()
                setattr(linear, part, _allocate(part, (*batch, *shape), tensor.dtype, device))
            target = getattr(linear, part)[index]
            target = target.chunk(pieces)[position] if pieces > 1 else target
            if (weight.format, tensor.shape, tensor.dtype) != (
                linear.format,
                target.shape,
                target.dtype,
            ):
                raise ValueError(
                    f"{name} is {weight.format}, with {part} of {tuple(tensor.shape)} in "
                    f"{tensor.dtype}; expected the scheme of the layer's other experts: "
                    f"{linear.format}, with {tuple(target.shape)} in {target.dtype}"
                )
            target.copy_(tensor)


def _allocate(part: str, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    """Parts that only some experts have start with the values that stand for their absence."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if part == "zero_points":
        return tensor.fill_(DEFAULT_ZERO_POINT)
    if part == "column_order":
        return tensor.copy_(torch.arange(shape[-1], device=device))
    return nn.Parameter(tensor, requires_grad=False) if part == "bias" else tensor
