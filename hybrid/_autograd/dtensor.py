"""Runs an op on the local shards of DTensors, given a rule that names their axes as einsum does.

Each dimension of the mesh divides one axis, or none. A tensor that has this axis is sharded along
it. One that lacks it is replicated, and its gradient is a partial sum, as is a result without it.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hybrid._core.checks import check_shape, check_tensor
from hybrid._core.operands import FLOATS
from hybrid._core.subclasses import compile_time_constant


class Rule(NamedTuple):
    """How an op's tensors may be sharded.

    Attributes:
        axes: a character for each dimension, by argument. The first argument that is sharded along
            one of `divisible` stays as it is, and the others move. "I" holds a gate and an up
            for each of "i".
        result: the axes of the result.
        addend: the argument that is added to the result, which a sum of shards must count once.
        gate_interleave: the layout of "I".
        even: the axes whose shards must be equal.
    """

    axes: dict[str, str]
    result: str
    divisible: str
    addend: str
    gate_interleave: int | None = None
    even: str = ""


def run_sharded(
    rule: Rule, tensors: dict[str, Any], run: Callable[[dict[str, Any], dict[str, slice]], Tensor]
) -> Tensor:
    """`run` takes the local tensors, and the part of each of `rule.even` that they hold."""
    mesh = _mesh(tensors)
    sizes = _sizes(rule, tensors)
    divided = [_divided_axis(rule, tensors, mesh, dim) for dim in range(mesh.ndim)]
    counts = {a: prod([mesh.size(d) for d, b in enumerate(divided) if a == b]) for a in sizes}
    _check_shards(rule, sizes, counts)
    local = {name: _local(rule, name, tensors, mesh, divided) for name in tensors}

    parts = {axis: slice(0, sizes[axis]) for axis in rule.even}
    for dim, axis in enumerate(divided):
        if axis in parts:
            length = (parts[axis].stop - parts[axis].start) // mesh.size(dim)
            start = parts[axis].start + mesh.get_local_rank(dim) * length
            parts[axis] = slice(start, start + length)
        summed = axis and axis not in rule.result
        if summed and rule.addend in local and axis not in rule.axes[rule.addend]:
            check_tensor(rule.addend, local[rule.addend], FLOATS)
            # Not on one rank alone: different graphs may order their collectives differently.
            local[rule.addend] = local[rule.addend].float() / mesh.size(dim)

    out = run(local, parts)
    placements = [_placement(rule.result, axis, Partial()) for axis in divided]
    if all(sizes[axis] % counts[axis] == 0 for axis in rule.result):
        return DTensor.from_local(out, mesh, placements)
    shape = [sizes[axis] for axis in rule.result]
    stride = tuple([prod(shape[dim + 1 :]) for dim in range(len(shape))])
    return DTensor.from_local(out, mesh, placements, shape=torch.Size(shape), stride=stride)


def _mesh(tensors: dict[str, Any]) -> Any:
    """A plain tensor of indices counts as replicated."""
    first, mesh = next((n, t.device_mesh) for n, t in tensors.items() if isinstance(t, DTensor))
    for name, t in tensors.items():
        if isinstance(t, DTensor):
            if t.device_mesh != mesh:
                raise ValueError(f"{name} is on {t.device_mesh}; expected {mesh}, like {first}")
        elif not isinstance(t, Tensor) or t.is_floating_point():
            raise TypeError(
                f"{name} has type {type(t).__name__}; expected a DTensor, since {first} is one"
            )
    return mesh


def _sizes(rule: Rule, tensors: dict[str, Any]) -> dict[str, int]:
    """Checked here, since a mismatch may show in the shards of only some ranks, or of none."""
    sizes: dict[str, int] = {}
    for name, axes in rule.axes.items():
        if name not in tensors:
            continue
        shape = tuple(tensors[name].shape)
        if len(shape) != len(axes):
            raise ValueError(f"{name} has shape {shape}; expected {len(axes)} dimensions")
        for axis, size in zip(axes, shape, strict=True):
            sizes.setdefault(axis.lower(), size // 2 if axis == "I" else size)
        check_shape(name, shape, [2 * sizes["i"] if a == "I" else sizes[a] for a in axes])
    return sizes


def _in_halves(rule: Rule, axis: str) -> bool:
    return axis == "I" and rule.gate_interleave is None


@compile_time_constant  # Dynamo cannot read split_factor
def _pieces(shard: Any) -> int:
    """A strided shard takes its part of each of several pieces."""
    return 1 if type(shard) is Shard else shard.split_factor


def _divided_axis(rule: Rule, tensors: dict[str, Any], mesh: Any, dim: int) -> str:
    """The axis that a dimension of the mesh divides, or ""."""
    has_halves = any(_in_halves(rule, axis) for axis in "".join(rule.axes.values()))
    for name, axes in rule.axes.items():
        if not isinstance(tensors.get(name), DTensor):
            continue
        placement = tensors[name].placements[dim]
        if placement.is_replicate() or placement.is_partial():
            continue
        axis, pieces = axes[placement.dim], _pieces(placement)
        if _in_halves(rule, axis):
            if pieces == 2 or mesh.size(dim) == 1:
                return "i"
            raise ValueError(
                f"{name} is sharded as {placement}, which parts its gates from their ups; expected "
                "a strided shard with split_factor=2, gate_interleave, or w1=(gate, up)"
            )
        if pieces == 1 and axis.lower() in rule.divisible and not (axis == "i" and has_halves):
            return axis.lower()
    return ""


def _check_shards(rule: Rule, sizes: dict[str, int], counts: dict[str, int]) -> None:
    for name, axes in rule.axes.items():
        for dim, axis in enumerate(axes):
            if axis in rule.even + "I" and counts.get(axis.lower(), 1) > 1:
                size, count = sizes[axis.lower()], counts[axis.lower()]
                width, block = (2, rule.gate_interleave or 1) if axis == "I" else (1, 1)
                if size % (count * block):
                    raise ValueError(
                        f"{name} has {width * size} entries in dimension {dim}; expected a "
                        f"multiple of {width * count * block}, for {count} equal shards"
                    )


def _placement(axes: str, axis: str, otherwise: Placement) -> Placement:
    if not axis:
        return Replicate()
    return Shard(axes.lower().index(axis)) if axis in axes.lower() else otherwise


def _local(rule: Rule, name: str, tensors: dict[str, Any], mesh: Any, divided: list[str]) -> Tensor:
    tensor, axes = tensors[name], rule.axes[name]
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
    placements = [_placement(axes, axis, Replicate()) for axis in divided]
    gradient = [_placement(axes, axis, Partial()) for axis in divided]
    halves = [dim for dim, axis in enumerate(divided) if axis == "i" and mesh.size(dim) > 1]
    if not (halves and any(_in_halves(rule, axis) for axis in axes)):
        return tensor.redistribute(mesh, placements).to_local(grad_placements=gradient)

    # PyTorch can move nothing to or from such a strided shard.
    own: Any
    for dim, (own, wanted) in enumerate(zip(tensor.placements, placements, strict=True)):
        if dim in halves:
            fits = not (own.is_replicate() or own.is_partial()) and _pieces(own) == 2
            fits, gradient[dim] = fits and axes[own.dim] == "I", own
        else:
            fits = own == wanted or mesh.size(dim) == 1
        if not fits:
            expected = "a strided shard of its gates and ups" if dim in halves else wanted
            raise ValueError(f"{name} is {own} in mesh dimension {dim}; expected {expected}")
    return tensor.to_local(grad_placements=gradient)
