"""Where everything lies in a CTA's shared memory. No DSL import."""

from dataclasses import dataclass

from .epilogue.buffers import Buffers
from .panel import ALIGNMENT, SCALE_RUN

SHARED_MEMORY = 227 * 1024
CONTROL_BYTES = 1024  # barriers and the tile queue


@dataclass(frozen=True)
class Resources:
    """Shared memory holds the stages, each team's slots, their biases, and control words."""

    stages: int
    stage_bytes: int  # scales included
    buffers: Buffers
    teams: int
    scale_bytes: int = 0  # of a stage whose scales are fetched a run ahead

    @property
    def slots_at(self) -> int:
        ahead = SCALE_RUN * self.scale_bytes
        return -(-(self.stages * self.stage_bytes + ahead) // ALIGNMENT) * ALIGNMENT

    @property
    def bias_at(self) -> int:
        return self.slots_at + self.teams * self.buffers.bytes

    @property
    def control_at(self) -> int:
        return self.bias_at + self.teams * self.buffers.bias_bytes

    @property
    def bytes(self) -> int:
        return self.control_at + CONTROL_BYTES
