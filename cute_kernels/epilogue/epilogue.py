"""The epilogue: turns part of an accumulator tile into the op's outputs.

For each subtile it reads the accumulator and c, computes, writes shared memory and stores by TMA.
Values are dictionaries from a cell to a register, so all indexing happens at compile time.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any

from cutlass import Float32, Int64, cute

from ..dsl import ptx
from ..dsl.control_flow import Var, when, where
from ..memory.columns import product_column
from ..memory.tma import Coord, TmaOperands
from ..params import Params
from ..schedulers.queue import WorkTile
from . import bias, vectors
from .buffers import EpilogueBuffers
from .deferred_store import DeferredStore
from .fragment import Packed, Values
from .gates import Gates
from .maths import MATHS
from .packed import Pair, Paired, halves, on_each, unpaired
from .part import EpilogueWarps, TilePart, in_preact, product_spans
from .pipeline import epilogue_copies
from .quantize import quantize
from .symmetric import emit_mirrored

# (block, first column, columns) -> this thread's cells of those accumulator columns
ReadAccumulator = Callable[[int, int, int], Values]
ByRow = dict[int, Any]


_where = MATHS["where"]


def _scaled(value: Any, scale: Any) -> Any:
    return value if scale is None else value * scale


def _times_beta(value: Any, beta: Any) -> Any:
    """A beta of 0 keeps out even NaN."""
    return value if beta is None else _where(beta == 0.0, 0.0, value * beta)


class Epilogue:
    def __init__(
        self,
        buffers: EpilogueBuffers,
        warps: EpilogueWarps,
        params: Params,
        descriptors: TmaOperands,
    ) -> None:
        self._buffers, self._variant, self._warps = buffers, buffers.variant, warps
        self._params, self._descriptors = params, descriptors
        self._out, self._c, self._postact = epilogue_copies(buffers)
        self._gates = Gates(buffers, warps.fragments)
        # Alternating gates and ups would have to be moved to make pairs.
        self._packed = self._variant.sm100 and self._variant.gate_interleave != 1
        self._cells = self._gates.cells[:: 2 if self._packed else 1]
        self._activation = self._variant.activation.bound(MATHS)
        self._backward = self._variant.epilogue == "dact"
        self._rows = sorted({row for row, _ in self._gates.cells})
        self._cols = range(0, self._variant.tile_cols, buffers.cols)
        self._subtiles = [(block, col) for block in range(warps.blocks) for col in self._cols]
        self.deferred = None
        if buffers.deferred:
            cells = (self._gates.preact_cells, self._gates.cells)
            zeros = self._pack(*(dict.fromkeys(each, Float32(0.0)) for each in cells))
            self.deferred = DeferredStore(buffers, warps.pipeline, zeros, self._store)

    def begin(self, tile: WorkTile, row_in_tile: Any) -> TilePart:
        """Starts every load that the part needs. Call it before the mainloop."""
        variant, params = self._variant, self._params
        at, strides = params.addresses, params.strides
        row = tile.m * variant.tile_m + row_in_tile
        _, has_columns = product_column(variant, params.n, tile.n, 0)
        rows = where(has_columns, tile.rows - row, 0)
        alpha = beta = None
        if variant.scaled:
            alpha = vectors.load_scalar(at.alpha, strides.alpha.group, tile.group, params.alpha)
            beta = vectors.load_scalar(at.beta, strides.beta.group, tile.group, params.beta)
        up_alpha = alpha
        if variant.operands.b_global_up:
            to_group = strides.b_global.group * tile.group
            alpha, up_alpha = (
                _scaled(vectors.load_item(address + to_group, "float32", True), alpha)
                for address in (at.b_global, at.b_global_up)
            )
        row_scales = self._load_row_scales(tile, row, rows)
        biases = bias.fetch(self._buffers, self._warps, params, tile)
        part = TilePart(
            self._buffers, tile, row, rows, has_columns, alpha, up_alpha, beta, row_scales, biases
        )
        for subtile in range(self._buffers.load_stages):
            self._load_c(part, subtile)
        return part

    def finish(self, part: TilePart, accumulator: ReadAccumulator) -> None:
        variant, warps, params = self._variant, self._warps, self._params
        if variant.operands.bias:
            bias.share(self._buffers, warps, part.bias)
        largest = Var(0.0, Float32)
        for block in range(warps.blocks):
            with when(part.has_rows(block)):
                self._finish_block(part, block, accumulator, largest)
        if self.deferred:
            self.deferred.open(part)
        measured = variant.operands.out if self._backward else variant.operands.postact
        if variant.operands.amax and measured:
            address = params.addresses.amax + params.strides.amax.group * part.tile.group
            vectors.atomic_amax(address, largest.get(), measured.dtype)
        if variant.operands.signals:
            with warps.pipeline.leader():
                vectors.signal(variant, params, part.tile, warps.per_tile)

    def _finish_block(
        self, part: TilePart, block: int, accumulator: ReadAccumulator, largest: Var
    ) -> None:
        variant, first = self._variant, block * self._buffers.row_step
        scales = {row: part.row_scales.get(first + row) for row in self._rows}
        zero = Float32(0.0)
        magnitudes = dict.fromkeys(self._rows, zero)
        row_sums = dict.fromkeys(self._rows, Pair(zero, zero) if self._packed else zero)
        ready: dict[int, tuple[Values, Values]] = {}
        for col in self._cols:
            if col not in ready:
                ready = {
                    each: self._compute(
                        part, accumulator, block, each, scales, row_sums, magnitudes
                    )
                    for each in self._sharing_scales(col)
                }
                if variant.quantize_to:
                    results = [both[not self._backward] for both in ready.values()]
                    quantize(self._warps, self._params, part, block, col, results)
            out, postact = ready[col]
            self._emit(part, block, col, out, postact)
            # A lone warp has no branch between subtiles to stop ptxas from interleaving them.
            if self._backward and variant.operands.row_scale and self._buffers.threads == 32:
                for total in row_sums.values():
                    on_each(ptx.force_evaluation)(total)
            self._load_c(part, self._subtiles.index((block, col)) + self._buffers.load_stages)
        for row in self._rows:
            offset = first + row + self._warps.fragments.origin.row
            if variant.operands.amax:
                magnitude = where(offset < part.rows, magnitudes[row], 0.0, Float32)
                largest.set(ptx.max_abs(largest.get(), magnitude))
            if self._backward and variant.operands.row_scale:
                share = add(*halves(row_sums[row])) if self._packed else row_sums[row]
                self._store_row_sum(part, offset, share)

    def _compute(
        self,
        part: TilePart,
        accumulator: ReadAccumulator,
        block: int,
        col: int,
        scales: ByRow,
        row_sums: ByRow,
        magnitudes: ByRow,
    ) -> tuple[Values, Values]:
        """A subtile's out and postact. It updates `row_sums` and `magnitudes`."""
        variant = self._variant
        product = {
            (r, c + i * count): value
            for i, (start, count) in enumerate(product_spans(self._buffers, col))
            for (r, c), value in accumulator(block, start, count).items()
        }
        c = {}
        if self._c:
            c = self._gates.read_preact(self._c.layout, self._warps.pipeline.wait_load())
        if self._packed:
            pairs, c = Paired(product), Paired(c)
            product = {cell: pairs[cell] for cell in product if cell[1] % 2 == 0}
        if self._backward:
            out, postact = self._dact(part, product, c, scales, row_sums)
        else:
            out, postact = self._act(part, product, c, scales, col)
        if self._packed:
            out, postact = unpaired(out), unpaired(postact)
        result = out if self._backward else postact
        if variant.operands.amax:
            for (row, _), value in result.items():
                magnitudes[row] = ptx.max_abs(magnitudes[row], value)
        return out, postact

    def _sharing_scales(self, col: int) -> range:
        """The subtiles from `col` on that are computed together: one, or a block of quantize_to."""
        format = self._variant.quantize_to
        return range(col, col + (format.block if format and not self._c else 1), self._buffers.cols)

    def _act(
        self, part: TilePart, product: Values, c: Values, scales: ByRow, col: int
    ) -> tuple[Values, Values]:
        biases = bias.read(self._buffers, self._warps, col) if self._variant.operands.bias else {}
        of_column, preact, postact = Paired(biases) if self._packed else biases, {}, {}
        for cell, value in product.items():
            value = _scaled(value, part.alpha if cell[1] < self._buffers.cols else part.up_alpha)
            if biases:
                value = value + of_column[cell[1]]
            if self._c and part.beta is None:
                value = value + c[cell]
            elif self._c:  # a beta of 0 keeps out even NaN
                value = _where(part.beta == 0.0, value, value + c[cell] * part.beta)
            preact[cell] = value
        for cell in self._cells if self._postact else ():
            value = self._activation(*(preact[source] for source in self._gates.sources(cell)))[0]
            postact[cell] = _scaled(value, scales[cell[0]])
        return preact, postact

    def _dact(
        self, part: TilePart, product: Values, preact: Values, scales: ByRow, row_sums: ByRow
    ) -> tuple[Values, Values]:
        dpreact, postact = {}, {}
        for cell in self._cells:
            sources, row = self._gates.sources(cell), cell[0]
            inputs = (_times_beta(preact[source], part.beta) for source in sources)
            value, *slopes = self._activation(*inputs)
            gradient = _scaled(product[cell], part.alpha)
            row_sums[row] = gradient * value + row_sums[row]
            postact[cell] = _scaled(value, scales[row])
            gradient = _scaled(gradient, scales[row])
            dpreact.update({s: gradient * slope for s, slope in zip(sources, slopes, strict=True)})
        return dpreact, postact

    def _load_row_scales(self, tile: WorkTile, row: Any, rows: Any) -> ByRow:
        storage, strides = self._variant.operands.row_scale, self._params.strides.row_scale
        scales = {}
        if storage:
            base = self._params.addresses.row_scale + strides.group * tile.group
            for block in range(self._warps.blocks):
                for offset in (block * self._buffers.row_step + r for r in self._rows):
                    mine = offset + self._warps.fragments.origin.row
                    address = base + strides.row * (tile.first_row + row + mine)
                    scales[offset] = vectors.load_item(address, storage.dtype, mine < rows)
        return scales

    def _store_row_sum(self, part: TilePart, offset: Any, share: Any) -> None:
        params, lanes = self._params, self._warps.fragments.row_lanes
        total = vectors.reduce_lanes(add, share, lanes)
        matrix = Int64(part.tile.n)
        if self._variant.grouping != "cu_seqlens_m":
            matrix = matrix * params.groups + part.tile.group
        index = matrix * params.m + (part.tile.first_row + part.row + offset)
        with when((offset < part.rows) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(params.addresses.drow_partials + 4 * index, ptx.as_word(total), 4)
        cute.arch.sync_warp()

    def _load_c(self, part: TilePart, subtile: int) -> None:
        """Starts loading c for a subtile, if that subtile will run."""
        if self._c and subtile < len(self._subtiles):
            block, col = self._subtiles[subtile]
            with when(part.has_rows(block)):
                coord = in_preact(self._buffers, part.coord(block, col))
                self._warps.pipeline.load(self._c, self._descriptors.c, coord)

    def _emit(self, part: TilePart, block: int, col: int, out: Values, postact: Values) -> None:
        if self._variant.symmetric and self._out:
            coord = part.coord(block, col)
            emit_mirrored(self._buffers, self._warps, self._out, self._descriptors.out, coord, out)
            return

        outputs = self._pack(out, postact)
        if self.deferred and self.deferred.holds(col):
            self.deferred.keep(col, outputs)
            return

        def write(base: Any) -> None:
            for offset, layout in outputs.items():
                layout.write(base + offset)

        self._warps.pipeline.emit(write, partial(self._store, part.coord(block, col)))

    def _pack(self, out: Values, postact: Values) -> dict[int, Packed]:
        """Rounds a subtile's outputs. The keys are their offsets in a store stage."""
        outputs, second = {}, self._buffers.second_offset
        if self._out:
            outputs[0] = self._gates.pack_preact(self._out.layout, out)
        if self._postact:
            outputs[second] = self._gates.pack_postact(self._postact.layout, postact)
        return outputs

    def _store(self, coord: Coord, base: Any) -> None:
        descriptors, second = self._descriptors, self._buffers.second_offset
        if self._out:
            self._out.store(descriptors.out, in_preact(self._buffers, coord), base)
        if self._postact:
            self._postact.store(descriptors.postact, coord, base + second)
