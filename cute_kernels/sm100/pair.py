"""The CTAs that share one MMA: a single one, or two neighbours of which the first is the leader."""

from typing import Any

from cutlass import Int32, cute

from ..memory.barriers import arrive, arrive_at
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
