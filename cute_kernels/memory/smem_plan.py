"""The partition of a CTA's shared memory. No DSL import."""

from dataclasses import dataclass

from ..epilogue.buffers import EpilogueBuffers
from .layout import ALIGNMENT, SCALE_RUN

SHARED_MEMORY = 227 * 1024
CONTROL_BYTES = 1024  # barriers and the tile queue


@dataclass(frozen=True)
class SmemPlan:
    """In order: the mainloop's stages, the epilogue's, the bias buffers, and the barriers."""

    stages: int
    stage_bytes: int  # scales included
    buffers: EpilogueBuffers
    warp_sets: int  # sets of epilogue warps, each with its own `buffers`
    scale_bytes: int = 0  # of a stage whose scales are fetched a run ahead

    @property
    def epilogue_at(self) -> int:
        ahead = SCALE_RUN * self.scale_bytes
        return -(-(self.stages * self.stage_bytes + ahead) // ALIGNMENT) * ALIGNMENT

    @property
    def bias_at(self) -> int:
        return self.epilogue_at + self.warp_sets * self.buffers.bytes

    @property
    def control_at(self) -> int:
        return self.bias_at + self.warp_sets * self.buffers.bias_bytes

    @property
    def bytes(self) -> int:
        return self.control_at + CONTROL_BYTES
