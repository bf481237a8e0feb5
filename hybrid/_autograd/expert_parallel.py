"""Expert parallelism: tokens visit the ranks that hold their experts, and partial sums come back.

A token goes to a rank once, however many of its experts are there, with all its ids and weights.
That rank runs an ordinary `moe`, which skips the ids of other ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from hybrid import _backends
from hybrid._core.device import on_device
from hybrid._core.operands import FLOATS
from hybrid._plan.dispatch import light_backend

from .light import route
from .modes import first_order_only


@dataclass(frozen=True)
class _Exchange:
    """One call's traffic. `send` and `collect` are linear, and each is the other's transpose."""

    group: dist.ProcessGroup
    tokens: Tensor  # the token of each row that is sent, sorted by rank
    rows: Tensor  # (T, ranks): the row in which a token goes to a rank, or -1
    sent: list[int]  # rows, by rank
    received: list[int]
    light_backend: str

    def send(self, values: Tensor) -> Tensor:
        """From one row for each of this rank's tokens to one for each visiting token."""
        return self._swap(values.index_select(0, self.tokens), self.sent, self.received)

    def collect(self, values: Tensor) -> Tensor:
        """From one row for each visiting token to the sum over ranks for each of our own."""
        returned = self._swap(values.contiguous(), self.received, self.sent)
        with on_device(values.device):
            return _backends.adapter(self.light_backend).combine(returned, self.rows, None)

    def _swap(self, values: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        out = values.new_empty(sum(incoming), values.shape[1])
        dist.all_to_all_single(out, values, incoming, outgoing, group=self.group)
        return out


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, move: Any, transpose: Any, *anchors: Tensor) -> Tensor:
        ctx.transpose = transpose
        return move(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        first_order_only("moe", grad)
        return ctx.transpose(grad), *[None] * (len(ctx.needs_input_grad) - 1)


def _tracked(values: Tensor, anywhere: bool) -> Tensor:
    """If any rank needs this gradient, all must join the exchange that carries it.

    The product saves a tensor, so this rank also joins the others in recomputing a checkpoint.
    """
    if anywhere and not values.requires_grad:
        return values * values.new_ones((), requires_grad=True)
    return values


@torch.compiler.disable(reason="expert parallelism reads message sizes on the host")
def uncompiled(function: Callable[..., Tensor], *args: Any) -> Tensor:
    return function(*args)


def run_across(
    group: dist.ProcessGroup | DeviceMesh,
    run: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    parameters: Sequence[Any],
    backend: str | None,
) -> Tensor:
    """`moe` over `group`, given ``run(x, local_ids, weights, kept)`` for this rank's experts."""
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f"group is {group}; expected one of its dimensions, as in mesh['ep']")
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r}; expected a ProcessGroup or DeviceMesh that this rank belongs to"
        )
    ranks, share = group.size(), parameters[0].shape[0]
    ids = ids.where((ids >= 0) & (ids < ranks * share), -1).int()
    weights = weights.float()
    rank_ids = torch.arange(ranks, device=x.device, dtype=torch.int32)
    choices = (ids[:, :, None] // share == rank_ids).sum(1)  # (T, ranks)
    backend = light_backend(x.device, backend)
    cu_seqlens, tokens, rows = route(rank_ids.where(choices > 0, -1), ranks, backend)

    # Besides sizes, each rank tells the others what must agree, so that a mismatch raises on all
    # of them and leaves none waiting.
    shared = {
        "the number of experts in w1": share,
        "the last dimension of x": x.shape[1],
        "the last dimension of topk_ids": ids.shape[1],
        "the dtype of x": FLOATS.index(x.dtype),
        "whether gradients are enabled": torch.is_grad_enabled(),
    }
    trained = [p for p in parameters if isinstance(p, Tensor) and p.requires_grad]
    needs = (x.requires_grad, weights.requires_grad, bool(trained))
    facts = tokens.new_tensor([*needs, *shared.values()])
    outgoing = torch.column_stack([cu_seqlens.diff(), choices.sum(0), facts.expand(ranks, -1)])
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    table = torch.column_stack([outgoing[:, 0], incoming]).T.tolist()  # waits for the device
    sent, received, kept, need_x, need_weights, need_parameters, *agreed = table
    for what, values in zip(shared, agreed, strict=True):
        others = [rank for rank, value in enumerate(values) if value != values[0]]
        if others:
            raise ValueError(f"{what} differs between rank 0 and ranks {others}; expected it equal")

    exchange = _Exchange(group, tokens[: sum(sent)], rows, sent, received, backend)
    # autograd.grad skips what leads to none of the inputs that this rank asks for, which would
    # leave the others waiting. So a transfer that has a backward leads to all of them.
    anchors = (x, weights, *trained)
    x, weights = (
        _Transfer.apply(_tracked(values, True), exchange.send, exchange.collect, *anchors)
        if any(needed)
        else exchange.send(values)
        for values, needed in ((x, need_x), (weights, need_weights))
    )
    partial = run(x, exchange.send(ids) - group.rank() * share, weights, sum(kept))
    return _Transfer.apply(_tracked(partial, any(need_parameters)), exchange.collect, exchange.send)
