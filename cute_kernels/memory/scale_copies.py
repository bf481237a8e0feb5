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
from ..schedulers.maps import minimum
from ..schedulers.queue import WorkTile
from .barriers import PipelineState
from .layout import SCALE_RUN
from .pipeline import MainloopPipeline


class ScaleLoader:
    """One copy warp's state. The format says what is copied."""

    def __init__(self, pipeline: MainloopPipeline, params: Params, warp: Any) -> None:
        self._pipeline, self._params, self._warp = pipeline, params, warp
        self._state = PipelineState(pipeline.scale_stages)

    def load(self, tile: WorkTile, rows: list[Any], k_tile: Any) -> None:
        """Call it before acquiring each stage: the scale stages of a run from there on are free.

        Lane i holds the i-th of this warp's `rows` of a, or -1.
        """
        with when((k_tile & (SCALE_RUN - 1)) == 0):
            self._start_run(tile, rows, k_tile)
        self._state.advance()

    def _start_run(self, tile: WorkTile, rows: list[Any], first_k_tile: Any) -> None:
        # Read afresh, or every address that follows is hoisted out of the K loop, and spilled.
        lane = ptx.asm("mov.u32 $0, %laneid;", results=[Int32])[0]
        pipeline, variant = self._pipeline, self._pipeline.variant
        # A lane past the last K tile repeats that one's copies, which is cheaper than a predicate.
        left = pipeline.k_tiles(tile) - 1 - first_k_tile
        ahead, line = minimum(lane & (SCALE_RUN - 1), left), lane >> (SCALE_RUN.bit_length() - 1)
        stage = self._state.index + ahead
        stage = where(stage < pipeline.scale_stages, stage, stage - pipeline.scale_stages)
        address, in_tile = pipeline.scales(stage), (lane & (SCALE_RUN - 1)) <= left
        run = ScaleRun(tile, self._warp, rows, first_k_tile + ahead, line, address, in_tile)
        variant.format.copy_scales(variant, self._params, run)
