"""fp32 block scales, which the tensor cores cannot apply.

Each K tile is multiplied into an accumulator of its own. The epilogue warps scale that and add it
to their registers, while the tensor cores fill the next ones. The copy warps load the scales, as on
Hopper, and their arrival reaches these warps by way of the MMA warp's commit.
"""

from typing import Any

from cutlass import Float32, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, loop
from ..epilogue.epilogue import ReadAccumulator
from ..epilogue.packed import Pair, Paired, halves
from ..formats.fp8_blocks import Fp8Blocks
from ..memory.barriers import PipelineState
from ..memory.pipeline import MainloopPipeline
from ..schedulers.queue import WorkTile
from .accumulators import Accumulators
from .resources import WARP_ROWS
from .tcgen05 import LOAD_COLUMNS


def _floats(address: Any, count: int) -> list[Any]:
    return ptx.unpack(ptx.load_shared(address, 4 * count), "float32")


class Promotion:
    """One epilogue warp's."""

    def __init__(self, pipeline: MainloopPipeline, accumulators: Accumulators, warp: Any) -> None:
        self._pipeline, self._accumulators, self._warp = pipeline, accumulators, warp
        self._scales = PipelineState(pipeline.scale_stages)

    def _column_scales(self, stage: Any, first: int) -> Any:
        """A function from an even column, among 32 from `first` on, to its scale or its pair's."""
        variant, format = self._pipeline.variant, self._pipeline.variant.format
        assert isinstance(format, Fp8Blocks)
        base, span = stage + format.b_offset(variant), format.cols_per_scale(variant)
        if span > 1:
            (scale,) = _floats(base + 4 * (first // span), 1)
            return lambda col: scale
        quads = (_floats(base + 4 * (first + col), 4) for col in range(0, LOAD_COLUMNS, 4))
        return Paired(dict(enumerate(scale for quad in quads for scale in quad))).__getitem__

    def run(self, tile: WorkTile) -> ReadAccumulator:
        """Sums a work tile's K tiles."""
        pipeline, row = self._pipeline, self._warp * WARP_ROWS + cute.arch.lane_idx()
        sums = [Var(0.0, Float32) for _ in range(pipeline.variant.tile_n)]
        for _ in loop(pipeline.k_tiles(tile)):
            with self._accumulators.read(self._warp, idle=False) as read:
                stage = pipeline.scales(self._scales.index)
                (of_row,) = _floats(stage + 4 * row, 1)
                for first in range(0, len(sums), LOAD_COLUMNS):
                    of_column = self._column_scales(stage, first)
                    product = Paired(read(0, first, LOAD_COLUMNS))
                    for col in range(0, LOAD_COLUMNS, 2):
                        low, high = sums[first + col :][:2]
                        term = product[0, col] * (of_column(col) * of_row)
                        total = halves(Pair(low.get(), high.get()) + term)
                        low.set(total[0])
                        high.set(total[1])
            self._scales.advance()
        return lambda block, first, cols: {(0, c): sums[first + c].get() for c in range(cols)}
