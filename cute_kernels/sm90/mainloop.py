"""A consumer warpgroup's WGMMA loop over the K tiles of one work tile."""

from collections.abc import Callable
from typing import Any

from cutlass import AddressSpace, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from ..dsl import ptx
from ..dsl.control_flow import Var, if_else, loop
from ..epilogue.deferred_store import DeferredStore
from ..epilogue.fragment import Values
from ..memory.barriers import PipelineState
from ..memory.layout import ALIGNMENT, SmemLayout
from ..memory.pipeline import MainloopPipeline
from ..memory.tma import DTYPES
from .fragments import WarpgroupFragments
from .resources import BLOCK_ROWS, mma_cols


def operand(
    pipeline: MainloopPipeline, layout: SmemLayout, base: Any, extent: int, k_major: bool
) -> Any:
    """`extent` rows of a or columns of b, from `base` on, as an (extent, K, stage) tensor."""
    line, strip = layout.line_items, layout.line_items * layout.outer
    stage = pipeline.stage_bytes // layout.item_bytes
    shape: tuple[Any, Any]
    stride: tuple[Any, Any]
    if k_major:
        shape, stride = (extent, (line, layout.inner // line)), (line, (1, strip))
    else:
        shape, stride = ((line, extent // line), layout.outer), ((1, strip), line)
    dtype = DTYPES[layout.storage.dtype]
    pointer = cute.make_ptr(dtype, base, AddressSpace.smem, assumed_align=ALIGNMENT)
    swizzle = cute.make_swizzle(layout.line_bytes.bit_length() - 5, 4, 3)
    staged = cute.make_layout((*shape, pipeline.stages), stride=(*stride, stage))
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle, dtype), staged)


def clear(acc: Any) -> None:
    """Zeroes `acc`, which ends its registers' live range. Free if an MMA then overwrites it."""
    # A plain zero would be sunk past the WGMMA fence, which makes ptxas serialise the MMAs.
    for i in range(cute.size(acc)):
        acc[i] = ptx.asm("mov.f32 $0, 0f00000000;", results=[Float32])[0]


class Mainloop:
    """Multiplies `blocks` blocks of 64 rows, from `first_row` of each tile on."""

    def __init__(
        self,
        pipeline: MainloopPipeline,
        first_row: Any,
        blocks: int,
        fragments: WarpgroupFragments,
        deferred: DeferredStore | None,
    ) -> None:
        variant, self._deferred = pipeline.variant, deferred
        self._pipeline, self._fragments = pipeline, fragments
        self.state = PipelineState(pipeline.stages)
        self._cols = mma_cols(variant)
        k_major = (variant.operands.a.row_major, not variant.operands.b.row_major)
        self._overwrite, self._accumulate = (
            hopper_helpers.make_trivial_tiled_mma(
                DTYPES[variant.operands.a.dtype],
                DTYPES[variant.operands.b.dtype],
                *(OperandMajorMode.K if k else OperandMajorMode.MN for k in k_major),
                Float32,
                (1, 1, 1),
                (BLOCK_ROWS, self._cols),
            )
            for _ in range(2)
        )
        self._overwrite.set(warpgroup.Field.ACCUMULATE, False)
        self._accumulate.set(warpgroup.Field.ACCUMULATE, True)
        mma, share = self._accumulate, self._accumulate.get_slice(0)
        self._a = []
        for block in range(blocks):
            corner = pipeline.a.inner_outer(first_row + block * BLOCK_ROWS, 0)
            base = pipeline.base + pipeline.a.unswizzled(*corner)
            a = operand(pipeline, pipeline.a, base, BLOCK_ROWS, k_major[0])
            self._a.append(mma.make_fragment_A(share.partition_A(a)))
        self._b = []
        for col in range(0, variant.tile_n, self._cols):
            corner = pipeline.b.inner_outer(0, col)
            base = pipeline.base + pipeline.a.bytes + pipeline.b.unswizzled(*corner)
            b = operand(pipeline, pipeline.b, base, self._cols, k_major[1])
            self._b.append(mma.make_fragment_B(share.partition_B(b)))
        self._first_row, self._k_blocks = first_row, cute.size(self._b[0], mode=[2])
        self._acc = [[self._new_accumulator() for _ in self._b] for _ in self._a]

    def _new_accumulator(self) -> Any:
        shape = self._accumulate.partition_shape_C((BLOCK_ROWS, self._cols))
        return cute.make_rmem_tensor(shape, Float32)

    def run(self, k_tiles: Any, rows: Any, on_issued: Callable[[], None]) -> None:
        """Consumes `k_tiles` stages, and calls `on_issued` once the last MMA has been issued.

        Blocks that begin at or past `rows` are not multiplied: a group's last tile often has some.
        """
        self._dispatch_rows(len(self._acc), k_tiles, rows, on_issued)

    def skip(self, k_tiles: Any) -> None:
        """Passes over the other consumer's stages."""
        self.state.skip(k_tiles)

    def _dispatch_rows(
        self, blocks: int, k_tiles: Any, rows: Any, on_issued: Callable[[], None]
    ) -> None:
        """Branches to the loop for the fewest 64-row blocks that cover `rows`."""
        needed, spare = if_else((rows > (blocks - 1) * BLOCK_ROWS) & (k_tiles > 0))
        with needed:
            self._clear()
            self._multiply(blocks, k_tiles, on_issued)
        with spare:
            if blocks > 1:
                self._dispatch_rows(blocks - 1, k_tiles, rows, on_issued)
            else:
                self._clear()
                self._discard(k_tiles)
                if self._deferred:
                    self._deferred.flush()
                on_issued()

    def _clear(self) -> None:
        for pieces in self._acc:
            for acc in pieces:
                clear(acc)

    def _multiply(self, blocks: int, k_tiles: Any, on_issued: Callable[[], None]) -> None:
        previous_stage = Var(self._issue(blocks, first=True))

        def steady_state(k_tiles: Any) -> None:
            for _ in loop(k_tiles):
                stage = self._issue(blocks, first=False)
                warpgroup.wait_group(1)  # the previous stage's MMAs are complete
                self._pipeline.release(previous_stage.get())
                previous_stage.set(stage)

        if self._deferred:  # spread the previous tile's stores evenly over this mainloop
            subtiles = self._deferred.subtiles
            for subtile in loop(subtiles):
                self._deferred.emit(subtile)
                steady_state(Int32(Uint32(k_tiles - 1 + subtile) // subtiles))
        else:
            steady_state(k_tiles - 1)
        on_issued()
        warpgroup.wait_group(0)
        self._pipeline.release(previous_stage.get())

    def _issue(self, blocks: int, first: bool) -> Any:
        """Waits for the next stage, issues its MMAs, and returns its index."""
        stage = self.state.index
        self._pipeline.wait_full(self.state)
        warpgroup.fence()
        for k in range(self._k_blocks):
            for block in range(blocks):
                self._mma(self._acc[block][0], block, 0, k, overwrite=first and k == 0)
        warpgroup.commit_group()
        self.state.advance()
        return stage

    def _mma(self, acc: Any, block: int, piece: int, k: int, overwrite: bool) -> None:
        at = (None, None, k, self.state.index)
        mma = self._overwrite if overwrite else self._accumulate
        cute.gemm(mma, acc, self._a[block][at], self._b[piece][at], acc)

    def _discard(self, k_tiles: Any) -> None:
        """Releases stages without multiplying them."""
        for _ in loop(k_tiles):
            self.state.wait_full(self._pipeline.full)
            self._pipeline.release(self.state.index)
            self.state.advance()

    def accumulators(self, rows: Any) -> list[tuple[Any, Any]]:
        """Each, with whether this thread holds any of the first `rows` rows in it."""
        top = self._fragments.origin.row
        blocks = enumerate(self._acc)
        return [(acc, top + i * BLOCK_ROWS < rows) for i, pieces in blocks for acc in pieces]

    def read(self, block: int, first: int, cols: int) -> Values:
        """This thread's cells of some accumulator columns."""
        values = {}
        for i, cell in enumerate(self._fragments.cells(cols)):
            piece, register = divmod(first // 2 + i, self._cols // 2)
            values[cell] = self._acc[block][piece][register]
        return values
