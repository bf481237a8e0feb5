"""The CTAs that share one MMA: a single one, or two neighbours of which the first is the leader."""

from typing import Any

from cutlass import Int32, cute

from ..dsl import ptx
from ..memory.barriers import arrive, arrive_at, barrier_at
from ..variant import Variant


class CtaPair:
    def __init__(self, variant: Variant) -> None:
        self.size = variant.mma_ctas
        self.leads: Any = True
        self.mask = None  # for a multicast to both
        if self.size > 1:
            rank = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster())
            self._leader = rank & -2
            self.leads, self.mask = rank == self._leader, Int32(3) << self._leader

    def arrive(self, barrier: Any) -> None:
        """One arrival for the calling warp, at the leader's barrier."""
        if self.size > 1:
            arrive_at(barrier, self._leader)
        else:
            arrive(barrier)

    def publish(self, barrier: Any) -> None:
        """As `arrive`, and releases this CTA's shared memory to the leader.

        A plain release at cluster scope would become a GPU-wide fence.
        """
        if self.size > 1:
            ptx.asm("fence.release.sync_restrict::shared::cta.cluster;")
            arrive_at(barrier, self._leader, ".relaxed.cluster")
        else:
            arrive(barrier)

    def acquire(self, barrier: Any, phase: Any) -> None:
        """The leader's wait for `publish`."""
        if self.size == 1:
            cute.arch.mbarrier_wait(barrier_at(barrier), phase)
            return
        text = (
            "{ .reg .pred p; again:\n"
            "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [$0], $1;\n"
            "@!p bra again; }\n"
            "fence.acquire.sync_restrict::shared::cluster.cluster;"
        )
        ptx.asm(text, Int32(barrier), Int32(phase))
