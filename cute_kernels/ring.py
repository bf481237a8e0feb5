"""Shared-memory barriers, and the rings of buffers that they guard."""

from typing import Any

from cutlass import AddressSpace, Int32, Int64, cute

from . import ptx
from .trace import Var, one_lane, where

BARRIER_BYTES = 8


def barrier_at(address: Any) -> Any:
    return cute.make_ptr(Int64, Int32(address), AddressSpace.smem, assumed_align=BARRIER_BYTES)


def init_barriers(address: Any, count: int, arrivals: Any) -> None:
    """Called by a whole warp. The instruction is scalar, so more lanes would only add fences."""
    with one_lane():
        for i in range(count):
            cute.arch.mbarrier_init(barrier_at(address + i * BARRIER_BYTES), arrivals)


def arrive(barrier: Any, ctas: int = 1, first_cta: bool = False) -> None:
    """One arrival for the calling warp, at the barrier of each of a cluster's `ctas`, or the first.

    Lanes are predicated. After a branch on the lane, ptxas would no longer trust the warp to be
    converged, and would keep the MMA descriptors out of uniform registers.
    """
    remote = "mapa.shared::cluster.u32 at, $0, $1; @p mbarrier.arrive.shared::cluster.b64 _, [at];"
    body = remote if ctas > 1 else "@p mbarrier.arrive.shared::cta.b64 _, [$0];"
    lanes = 1 if first_cta else ctas
    text = f"{{ .reg .pred p; .reg .b32 at; setp.lt.u32 p, $1, {lanes}; {body} }}"
    ptx.asm(text, Int32(barrier), cute.arch.lane_idx())


def arrive_at(barrier: Any, cta: Any) -> None:
    """One arrival for the calling warp, at the barrier of the CTA with that rank."""
    text = (
        "{ .reg .pred p; .reg .b32 at; setp.eq.u32 p, $1, 0; mapa.shared::cluster.u32 at, $0, $2; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [at]; }"
    )
    ptx.asm(text, Int32(barrier), cute.arch.lane_idx(), Int32(cta))


class Cursor:
    """One role's position in a ring: a slot, and the parity of the laps that it has made."""

    def __init__(self, slots: int, start: Any = 0) -> None:
        self._slots = slots
        self._slot, self._lap = Var(start), Var(0)

    @property
    def slot(self) -> Any:
        return self._slot.get() if self._slots > 1 else 0

    def barrier(self, barriers: Any) -> Any:
        return barriers + self.slot * BARRIER_BYTES

    def wait_filled(self, barriers: Any) -> None:
        cute.arch.mbarrier_wait(barrier_at(self.barrier(barriers)), self._lap.get())

    def wait_emptied(self, barriers: Any) -> None:
        """Passes at once on the first lap."""
        cute.arch.mbarrier_wait(barrier_at(self.barrier(barriers)), self._lap.get() ^ 1)

    def advance(self) -> None:
        following = self._slot.get() + 1
        wraps = following == self._slots
        self._slot.set(where(wraps, 0, following))
        self._lap.set(self._lap.get() ^ Int32(wraps))

    def skip(self, count: Any) -> None:
        ahead = self._slot.get() + count
        laps = ahead // self._slots
        self._slot.set(ahead - laps * self._slots)
        self._lap.set(self._lap.get() ^ (laps & 1))
