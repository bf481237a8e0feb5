"""How the copy warps load scales into their ring, which has an entry for each K tile.

Scales are row-major, so loading one K tile's would touch a sector of every row. They are therefore
loaded for a run of K tiles at once, with neighbouring lanes along K, as soon as the K tile before
that run has been issued. These warps compete with the consumers for issue slots, so the code is
kept short.
"""

from typing import Any

from cutlass import Int32

from ..dsl import ptx
from ..dsl.control_flow import when, where
from ..formats.base import ScaleRun
from ..params import Params
from ..schedulers.queue import WorkTile
from .barriers import PipelineState
from .layout import SCALE_RUN
from .pipeline import MainloopPipeline


class ScaleLoader:
    """One copy warp's state. The format says what is copied."""

    def __init__(self, pipeline: MainloopPipeline, params: Params, warp: Any) -> None:
        self._pipeline, self._params, self._warp = pipeline, params, warp
        self._state = PipelineState(pipeline.scale_stages)

    def begin(self, tile: WorkTile, rows: list[Any]) -> None:
        """Starts a tile's first run. Lane i holds the i-th of this warp's `rows` of a, or -1."""
        self._tile, self._rows = tile, rows
        self._start_run(0)

    def follow(self, k_tile: Any) -> None:
        """Call it after acquiring the stage of `k_tile`: the next run's scale stages are free."""
        self._state.advance()
        with when(((k_tile + 1) & (SCALE_RUN - 1)) == 0):
            self._start_run(k_tile + 1)

    def _start_run(self, first_k_tile: Any) -> None:
        # Read afresh, or every address that follows is hoisted out of the K loop, and spilled.
        lane = ptx.asm("mov.u32 $0, %laneid;", results=[Int32])[0]
        ahead, line = lane & (SCALE_RUN - 1), lane >> (SCALE_RUN.bit_length() - 1)
        pipeline, variant = self._pipeline, self._pipeline.variant
        k_tile, stage = first_k_tile + ahead, self._state.index + ahead
        stage = where(stage < pipeline.scale_stages, stage, stage - pipeline.scale_stages)
        in_tile, address = k_tile < pipeline.k_tiles(self._tile), pipeline.scales(stage)
        run = ScaleRun(self._tile, self._warp, self._rows, k_tile, line, address, in_tile)
        variant.format.copy_scales(variant, self._params, run)
