"""mbarriers, and a warp's position in a pipeline that they guard.

Each stage of a pipeline has a full barrier, which its producer completes, and an empty barrier,
which its consumers complete.
"""

from typing import Any

from cutlass import AddressSpace, Int32, Int64, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, elect_one, where

BARRIER_BYTES = 8


def barrier_at(address: Any) -> Any:
    return cute.make_ptr(Int64, Int32(address), AddressSpace.smem, assumed_align=BARRIER_BYTES)


def init_barriers(address: Any, count: int, arrivals: Any) -> None:
    """Called by a whole warp. The instruction is scalar, so more lanes would only add fences."""
    with elect_one():
        for i in range(count):
            cute.arch.mbarrier_init(barrier_at(address + i * BARRIER_BYTES), arrivals)


def arrive(barrier: Any, ctas: int = 1, first_cta: bool = False, after: Any = None) -> None:
    """Arrives once for the warp, in each of the cluster's `ctas` or in its first CTA alone.

    Lanes are predicated. After a branch on the lane, ptxas would assume that the warp is diverged,
    and would keep the MMA descriptors out of uniform registers.

    Args:
        after: a zero, for whose computation the arrival waits.
    """
    remote = "mapa.shared::cluster.u32 at, $0, $1; @p mbarrier.arrive.shared::cluster.b64 _, [at];"
    body = remote if ctas > 1 else "@p mbarrier.arrive.shared::cta.b64 _, [$0];"
    lanes = 1 if first_cta else ctas
    text = f"{{ .reg .pred p; .reg .b32 at; setp.lt.u32 p, $1, {lanes}; {body} }}"
    lane = cute.arch.lane_idx()
    ptx.asm(text, Int32(barrier), lane if after is None else lane | after)


def arrive_at(barrier: Any, cta: Any, semantics: str = "") -> None:
    """Arrives once for the warp, at the barrier of the CTA with that rank."""
    text = (
        "{ .reg .pred p; .reg .b32 at; setp.eq.u32 p, $1, 0; mapa.shared::cluster.u32 at, $0, $2; "
        f"@p mbarrier.arrive{semantics}.shared::cluster.b64 _, [at]; }}"
    )
    ptx.asm(text, Int32(barrier), cute.arch.lane_idx(), Int32(cta))


class PipelineState:
    """A stage index, and a phase bit that flips each time the index wraps."""

    def __init__(self, stages: int, start: Any = 0) -> None:
        self._stages = stages
        self._index, self._phase = Var(start), Var(0)

    @property
    def index(self) -> Any:
        return self._index.get() if self._stages > 1 else 0

    @property
    def phase(self) -> Any:
        return self._phase.get()

    def barrier(self, barriers: Any) -> Any:
        return barriers + self.index * BARRIER_BYTES

    def wait_full(self, barriers: Any) -> None:
        cute.arch.mbarrier_wait(barrier_at(self.barrier(barriers)), self._phase.get())

    def wait_empty(self, barriers: Any) -> None:
        """Passes at once until the index first wraps, since all stages start empty."""
        cute.arch.mbarrier_wait(barrier_at(self.barrier(barriers)), self._phase.get() ^ 1)

    def advance(self) -> None:
        following = self._index.get() + 1
        wraps = following == self._stages
        self._index.set(where(wraps, 0, following))
        self._phase.set(self._phase.get() ^ Int32(wraps))

    def skip(self, count: Any) -> None:
        ahead = self._index.get() + count
        wraps = ahead // self._stages
        self._index.set(ahead - wraps * self._stages)
        self._phase.set(self._phase.get() ^ (wraps & 1))
