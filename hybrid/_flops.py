"""What `FlopCounterMode` counts for the custom ops: as much as for the same `F.linear` calls.

Group lengths are on the device, so a ragged op counts every row that it has room for.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .ops._call import check
from .ops._gemm_library import to_call
from .problem import Grouping


def _register() -> None:
    ops = torch.ops.hybrid
    register_flop_formula([ops.gemm, ops.gemm_into], get_raw=True)(_gemm)
    for layer in ("linear", "mlp", "moe"):
        _register_by_name(getattr(ops, layer), _layer_forward)
        _register_by_name(getattr(ops, f"{layer}_backward"), _layer_backward)


def _register_by_name(op: Any, formula: Callable[[dict[str, Any]], int]) -> None:
    names = [argument.name for argument in op.default._schema.arguments]

    @register_flop_formula(op, get_raw=True)
    def _(*arguments: Any, out_val: Any = None) -> int:
        return formula(dict(zip(names, arguments, strict=True)))


def _gemm(*arguments: Any, out_val: Any = None) -> int:
    geometry = check(to_call(arguments))
    groups_divide_k = geometry.grouping is Grouping.VARLEN_K
    return 2 * prod(geometry.product[-2:] if groups_divide_k else geometry.product) * geometry.k


def _projections(arguments: dict[str, Any], tokens: Tensor) -> list[int]:
    """The FLOPs of one product with each of a layer's weights, in order."""
    rows = arguments.get("a_idx", tokens).shape[0]
    weights = [arguments[name] for name in ("weight", "w1", "w2") if name in arguments]
    return [2 * rows * weight.shape[-2] * weight.shape[-1] for weight in weights]


def _layer_forward(arguments: dict[str, Any]) -> int:
    return sum(_projections(arguments, arguments["x"]))


def _layer_backward(arguments: dict[str, Any]) -> int:
    needs, total = arguments["needs"], 0  # of x, then of each weight and its bias
    for index, flops in enumerate(_projections(arguments, arguments["grad"])):
        weight = 1 + 2 * index
        total += flops * (any(needs[:weight]) + needs[weight])
    return total


_register()  # now, since a counter copies the formulas when it is made
