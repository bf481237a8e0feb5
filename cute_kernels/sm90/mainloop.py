"""A consumer warpgroup's WGMMA loop over the stages of one tile."""

from collections.abc import Callable
from typing import Any

from cutlass import AddressSpace, Float32, Int32, Uint32, cute
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from .. import ptx
from ..epilogue.backlog import Backlog
from ..epilogue.fragment import Values
from ..load import Stages
from ..panel import ALIGNMENT, Panel
from ..ring import Cursor
from ..tma import DTYPES
from ..trace import Var, either, times
from .fragments import WarpgroupFragments
from .resources import BLOCK_ROWS, mma_cols


def operand(stages: Stages, panel: Panel, base: Any, extent: int, k_major: bool) -> Any:
    """`extent` rows of a or columns of b, from `base` on, as an (extent, K, stage) tensor."""
    line, strip = panel.line_items, panel.line_items * panel.outer
    stage = stages.bytes // panel.item_bytes
    shape: tuple[Any, Any]
    stride: tuple[Any, Any]
    if k_major:
        shape, stride = (extent, (line, panel.inner // line)), (line, (1, strip))
    else:
        shape, stride = ((line, extent // line), panel.outer), ((1, strip), line)
    dtype = DTYPES[panel.storage.dtype]
    pointer = cute.make_ptr(dtype, base, AddressSpace.smem, assumed_align=ALIGNMENT)
    swizzle = cute.make_swizzle(panel.line_bytes.bit_length() - 5, 4, 3)
    layout = cute.make_layout((*shape, stages.count), stride=(*stride, stage))
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle, dtype), layout)


def clear(sums: Any) -> None:
    """Costs nothing if an MMA then overwrites `sums`, but ends their registers' previous life."""
    # A plain zero would be sunk past the WGMMA fence, which makes ptxas serialise the MMAs.
    for i in range(cute.size(sums)):
        sums[i] = ptx.asm("mov.f32 $0, 0f00000000;", results=[Float32])[0]


class Mainloop:
    """Multiplies `blocks` blocks of 64 rows, from `first_row` of each tile on."""

    def __init__(
        self,
        stages: Stages,
        first_row: Any,
        blocks: int,
        fragments: WarpgroupFragments,
        backlog: Backlog | None,
    ) -> None:
        variant, self._backlog = stages.variant, backlog
        self._stages, self._fragments, self.cursor = stages, fragments, Cursor(stages.count)
        self._cols = mma_cols(variant)
        k_major = (variant.a.row_major, not variant.b.row_major)
        self._overwrite, self._accumulate = (
            hopper_helpers.make_trivial_tiled_mma(
                DTYPES[variant.a.dtype],
                DTYPES[variant.b.dtype],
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
            corner = stages.a.inner_outer(first_row + block * BLOCK_ROWS, 0)
            base = stages.base + stages.a.unswizzled(*corner)
            a = operand(stages, stages.a, base, BLOCK_ROWS, k_major[0])
            self._a.append(mma.make_fragment_A(share.partition_A(a)))
        self._b = []
        for col in range(0, variant.tile_n, self._cols):
            base = stages.base + stages.a.bytes + stages.b.unswizzled(*stages.b.inner_outer(0, col))
            b = operand(stages, stages.b, base, self._cols, k_major[1])
            self._b.append(mma.make_fragment_B(share.partition_B(b)))
        self._first_row, self._steps = first_row, cute.size(self._b[0], mode=[2])
        self._sums = [[self._new_accumulator() for _ in self._b] for _ in self._a]

    def _new_accumulator(self) -> Any:
        shape = self._accumulate.partition_shape_C((BLOCK_ROWS, self._cols))
        return cute.make_rmem_tensor(shape, Float32)

    def run(self, count: Any, rows: Any, issued: Callable[[], None]) -> None:
        """Consumes `count` stages, and calls `issued` as soon as the tensor cores may be shared.

        Blocks that begin at or past `rows` are not multiplied: a group's last tile often has some.
        """
        self._choose(len(self._sums), count, rows, issued)

    def skip(self, count: Any) -> None:
        """Passes over the other consumer's stages."""
        self.cursor.skip(count)

    def _choose(self, blocks: int, count: Any, rows: Any, issued: Callable[[], None]) -> None:
        needed, spare = either((rows > (blocks - 1) * BLOCK_ROWS) & (count > 0))
        with needed:
            self._clear()
            self._multiply(blocks, count, issued)
        with spare:
            if blocks > 1:
                self._choose(blocks - 1, count, rows, issued)
            else:
                self._clear()
                self._discard(count)
                if self._backlog:
                    self._backlog.flush()
                issued()

    def _clear(self) -> None:
        for pieces in self._sums:
            for sums in pieces:
                clear(sums)

    def _multiply(self, blocks: int, count: Any, issued: Callable[[], None]) -> None:
        in_use = Var(self._issue(blocks, first=True))

        def go_on(stages: Any) -> None:
            for _ in times(stages):
                slot = self._issue(blocks, first=False)
                warpgroup.wait_group(1)  # the stage before this one has been read
                self._stages.release(in_use.get())
                in_use.set(slot)

        if self._backlog:  # the last tile's stores are spread evenly among this one's stages
            steps = self._backlog.steps
            for step in times(steps):
                self._backlog.emit(step)
                go_on(Int32(Uint32(count - 1 + step) // steps))
        else:
            go_on(count - 1)
        issued()
        warpgroup.wait_group(0)
        self._stages.release(in_use.get())

    def _issue(self, blocks: int, first: bool) -> Any:
        """Starts the MMAs of the next stage, and returns its slot."""
        slot = self.cursor.slot
        self._stages.wait_filled(self.cursor)
        warpgroup.fence()
        for k in range(self._steps):
            for block in range(blocks):
                self._mma(self._sums[block][0], block, 0, k, overwrite=first and k == 0)
        warpgroup.commit_group()
        self.cursor.advance()
        return slot

    def _mma(self, sums: Any, block: int, piece: int, k: int, overwrite: bool) -> None:
        at = (None, None, k, self.cursor.slot)
        mma = self._overwrite if overwrite else self._accumulate
        cute.gemm(mma, sums, self._a[block][at], self._b[piece][at], sums)

    def _discard(self, count: Any) -> None:
        for _ in times(count):
            self.cursor.wait_filled(self._stages.filled)
            self._stages.release(self.cursor.slot)
            self.cursor.advance()

    def read(self, block: int, first: int, cols: int) -> Values:
        """This thread's cells of some accumulator columns."""
        values = {}
        for i, cell in enumerate(self._fragments.cells(cols)):
            piece, register = divmod(first // 2 + i, self._cols // 2)
            values[cell] = self._sums[block][piece][register]
        return values
