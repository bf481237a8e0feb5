"""The host's time for eager calls on tiny tensors, each with a goal in multiples of PyTorch's."""

from functools import partial
from typing import Any

import torch.nn.functional as F

from hybrid import ops

from .. import binds, checks, inputs, work
from ..case import MICROSECONDS, Bind, Case, Inputs, Peer, bind_plainly
from ..models import Model
from ..peers import pytorch
from .gemms import dense

_SIZE = 128
_MOE = Model(64, 8, 2, _SIZE, _SIZE)
# 25 calls a burst, 20 bursts and two timings use 1,000 of the 1,024 new counts that this leaves.
_MANY_COUNTS = _MOE._replace(tokens=2560)


def _linear_inputs(x: Inputs) -> Inputs:
    return inputs.linear(_SIZE)


def _layer(name: str, op: Any, make: Any, bind: Bind, burst: int, goal: float) -> Case:
    """`F.linear` runs both ways if the op does."""
    both = bind is binds.training
    check = partial(checks.layer, op.__name__, bind=bind if both else bind_plainly)
    linear = Peer(
        "F.linear",
        F.linear,
        prepare=_linear_inputs,
        restore=None,
        bind=bind if both else binds.in_order,
    )
    return Case(
        name, op, make, check, work.all_bytes, (linear,), MICROSECONDS, bind, burst=burst, goal=goal
    )


def cases() -> list[Case]:
    linear, moe = partial(inputs.linear, _SIZE), partial(inputs.moe, _MOE)
    many = partial(inputs.moe, _MANY_COUNTS)
    return [
        dense((_SIZE,) * 3, pytorch.MM, unit=MICROSECONDS, bind=binds.in_order, burst=200, goal=1),
        _layer("linear, forward", ops.linear, linear, binds.in_order, 200, 1.2),
        _layer("linear, both ways", ops.linear, linear, binds.training, 25, 1.3),
        _layer("moe, forward", ops.moe, moe, binds.in_order, 50, 5),
        _layer("moe, both ways", ops.moe, moe, binds.training, 25, 2.5),
        _layer("moe, new token counts", ops.moe, many, binds.new_token_counts, 25, 8),
    ]
