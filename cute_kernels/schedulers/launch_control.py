"""Cluster launch control, Blackwell's own work source.

The grid has a cluster for each tile. One that is running cancels the launch of one that is not, and
takes its tile. That balances the load as the work counter does, and needs no memory to be zeroed.
"""

from typing import Any

from cutlass import Int32, cute

from ..dsl import ptx
from ..dsl.control_flow import elect_one, where
from ..memory.barriers import BARRIER_BYTES, PipelineState, barrier_at, init_barriers

_RESPONSE_BYTES = 16
LAUNCH_CONTROL_BYTES = _RESPONSE_BYTES + BARRIER_BYTES
_QUERY = "clusterlaunchcontrol.query_cancel"


class LaunchControl:
    """The scheduler warp's. `base` is a multiple of 16."""

    def __init__(self, base: Any, cluster_size: int) -> None:
        self._response, self._barrier = Int32(base), Int32(base + _RESPONSE_BYTES)
        self._shift, self._state = cluster_size.bit_length() - 1, PipelineState(1)

    def init(self) -> None:
        init_barriers(self._barrier, 1, 1)

    def next_index(self, end: Any) -> Any:
        """A cancelled cluster's index, or else `end`, after which no request may follow.

        A request may fail while clusters are still pending. Those then start by themselves.
        """
        with elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barrier_at(self._barrier), _RESPONSE_BYTES)
            request = "try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128"
            ptx.asm(f"clusterlaunchcontrol.{request} [$0], [$1];", self._response, self._barrier)
        self._state.wait_full(self._barrier)
        self._state.advance()
        text = (
            "{ .reg .b128 r; .reg .pred p; .reg .b32 x; ld.shared.b128 r, [$1]; mov.b32 x, -1;\n"
            f"{_QUERY}.is_canceled.pred.b128 p, r;\n"
            f"@p {_QUERY}.get_first_ctaid::x.b32.b128 x, r;\n"
            "mov.b32 $0, x; }"
        )
        (first_cta,) = ptx.asm(text, self._response, results=[Int32])
        cute.arch.fence_view_async_shared()  # orders this read before the next response
        cute.arch.sync_warp()
        return where(first_cta < 0, end, first_cta >> self._shift)
