"""Turns a team's part of an accumulator tile into the op's outputs.

Each step reads its share of the accumulator and of c, computes, and leaves through shared memory by
TMA. Values are dictionaries from a cell to a register, so all indexing happens at compile time.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any

from cutlass import Float32, Int64, cute

from .. import ptx
from ..arguments import Arguments
from ..columns import product_column
from ..schedulers.queue import Tile
from ..tma import Descriptors, Place
from ..trace import Var, when, where
from . import bias, vectors
from .backlog import Backlog
from .buffers import Buffers
from .fragment import Packed, Values
from .gates import Gates
from .maths import MATHS
from .part import Part, Team, in_preact, product_spans
from .quantize import quantize
from .staging import epilogue_routes
from .symmetric import emit_mirrored

# (block, first column, columns) -> this thread's cells of those accumulator columns
ReadAccumulator = Callable[[int, int, int], Values]
ByRow = dict[int, Any]


def _scaled(value: Any, scale: Any) -> Any:
    return value if scale is None else value * scale


class Epilogue:
    def __init__(
        self, buffers: Buffers, team: Team, arguments: Arguments, descriptors: Descriptors
    ) -> None:
        self._buffers, self._variant, self._team = buffers, buffers.variant, team
        self._arguments, self._descriptors = arguments, descriptors
        self._out, self._c, self._postact = epilogue_routes(buffers)
        self._gates = Gates(buffers, team.fragments)
        self._activation = self._variant.activation.bound(MATHS)
        self._backward = self._variant.epilogue == "dact"
        self._rows = sorted({row for row, _ in self._gates.cells})
        self._cols = range(0, self._variant.tile_cols, buffers.cols)
        self._steps = [(block, col) for block in range(team.blocks) for col in self._cols]
        self.backlog = None
        if buffers.held:
            cells = (self._gates.preact_cells, self._gates.cells)
            zeros = self._pack(*(dict.fromkeys(each, Float32(0.0)) for each in cells))
            self.backlog = Backlog(buffers, team.staging, zeros, self._store)

    def begin(self, tile: Tile, row_in_tile: Any) -> Part:
        """Starts every load that the part needs. Call it before the mainloop."""
        variant, arguments = self._variant, self._arguments
        at, geometry = arguments.at, arguments.geometry
        row = tile.m * variant.tile_m + row_in_tile
        _, has_columns = product_column(variant, geometry.n, tile.n, 0)
        rows = where(has_columns, tile.rows - row, 0)
        alpha = beta = None
        if variant.scaled:
            alpha = vectors.load_factor(at.alpha, geometry.alpha.group, tile.group, arguments.alpha)
            beta = vectors.load_factor(at.beta, geometry.beta.group, tile.group, arguments.beta)
        row_scales = self._load_row_scales(tile, row, rows)
        biases = bias.fetch(self._buffers, self._team, arguments, tile)
        part = Part(self._buffers, tile, row, rows, has_columns, alpha, beta, row_scales, biases)
        for step in range(self._buffers.input_slots):
            self._request(part, step)
        return part

    def finish(self, part: Part, accumulator: ReadAccumulator) -> None:
        variant, team, arguments = self._variant, self._team, self._arguments
        if variant.bias:
            bias.share(self._buffers, team, part.bias)
        largest = Var(0.0, Float32)
        for block in range(team.blocks):
            with when(part.has_rows(block)):
                self._finish_block(part, block, accumulator, largest)
        if self.backlog:
            self.backlog.open(part)
        measured = variant.out if self._backward else variant.postact
        if variant.amax and measured:
            address = arguments.at.amax + arguments.geometry.amax.group * part.tile.group
            vectors.raise_amax(address, largest.get(), measured.dtype)
        if variant.signals:
            with team.staging.leader():
                vectors.signal(variant, arguments, part.tile, team.per_tile)

    def _finish_block(
        self, part: Part, block: int, accumulator: ReadAccumulator, largest: Var
    ) -> None:
        variant, first = self._variant, block * self._buffers.pitch
        scales = {row: part.row_scales.get(first + row) for row in self._rows}
        sums = dict.fromkeys(self._rows, Float32(0.0))
        magnitudes = dict(sums)
        for col in self._cols:
            product = {
                (r, c + i * count): value
                for i, (start, count) in enumerate(product_spans(self._buffers, col))
                for (r, c), value in accumulator(block, start, count).items()
            }
            c = {}
            if self._c:
                c = self._gates.read_preact(self._c.panel, self._team.staging.take_input())
            if self._backward:
                out, postact = self._dact(part, product, c, scales, sums)
            else:
                out, postact = self._act(part, product, c, scales, col)
            result = out if self._backward else postact
            if variant.amax:
                for (row, _), value in result.items():
                    magnitudes[row] = vectors.larger_magnitude(magnitudes[row], value)
            if variant.quantize_to:
                result.update(quantize(self._team, self._arguments, part, block, col, result))
            self._emit(part, block, col, out, postact)
            # A team of one warp has no branch between its steps to keep their arithmetic apart.
            if self._backward and variant.row_scale and self._buffers.threads == 32:
                for total in sums.values():
                    ptx.settle(total)
            self._request(part, self._steps.index((block, col)) + self._buffers.input_slots)
        for row in self._rows:
            offset = first + row + self._team.fragments.origin.row
            if variant.amax:
                magnitude = where(offset < part.rows, magnitudes[row], 0.0, Float32)
                largest.set(vectors.larger_magnitude(largest.get(), magnitude))
            if self._backward and variant.row_scale:
                self._store_row_sum(part, offset, sums[row])

    def _act(
        self, part: Part, product: Values, c: Values, scales: ByRow, col: int
    ) -> tuple[Values, Values]:
        biases = bias.read(self._buffers, self._team, col) if self._variant.bias else {}
        preact, postact = {}, {}
        for cell, value in product.items():
            value = _scaled(value, part.alpha)
            if biases:
                value = value + biases[cell[1]]
            if self._c and part.beta is None:
                value = value + c[cell]
            elif self._c:  # a beta of 0 keeps out even NaN
                value = where(part.beta == 0.0, value, value + part.beta * c[cell], Float32)
            preact[cell] = value
        for cell in self._gates.cells if self._postact else ():
            value = self._activation(*(preact[source] for source in self._gates.sources(cell)))[0]
            postact[cell] = _scaled(value, scales[cell[0]])
        return preact, postact

    def _dact(
        self, part: Part, product: Values, preact: Values, scales: ByRow, sums: ByRow
    ) -> tuple[Values, Values]:
        dpreact, postact = {}, {}
        for cell in self._gates.cells:
            sources, row = self._gates.sources(cell), cell[0]
            value, *slopes = self._activation(*(_scaled(preact[s], part.beta) for s in sources))
            gradient = _scaled(product[cell], part.alpha)
            sums[row] = sums[row] + gradient * value
            postact[cell] = _scaled(value, scales[row])
            gradient = _scaled(gradient, scales[row])
            dpreact.update({s: gradient * slope for s, slope in zip(sources, slopes, strict=True)})
        return dpreact, postact

    def _load_row_scales(self, tile: Tile, row: Any, rows: Any) -> ByRow:
        dtype, steps, scales = self._variant.row_scale, self._arguments.geometry.row_scale, {}
        if dtype:
            base = self._arguments.at.row_scale + steps.group * tile.group
            for block in range(self._team.blocks):
                for offset in (block * self._buffers.pitch + r for r in self._rows):
                    mine = offset + self._team.fragments.origin.row
                    address = base + steps.item * (tile.first_row + row + mine)
                    scales[offset] = vectors.load_item(address, dtype, mine < rows)
        return scales

    def _store_row_sum(self, part: Part, offset: Any, share: Any) -> None:
        geometry, lanes = self._arguments.geometry, self._team.fragments.row_lanes
        total = vectors.over_lanes(add, share, lanes)
        matrix = Int64(part.tile.n)
        if self._variant.grouping != "cu_seqlens_m":
            matrix = matrix * geometry.groups + part.tile.group
        index = matrix * geometry.m + (part.tile.first_row + part.row + offset)
        with when((offset < part.rows) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(self._arguments.at.drow_partials + 4 * index, ptx.as_word(total), 4)
        cute.arch.sync_warp()

    def _request(self, part: Part, step: int) -> None:
        """Starts loading c for a step, if that step will run."""
        if self._c and step < len(self._steps):
            block, col = self._steps[step]
            with when(part.has_rows(block)):
                place = in_preact(self._buffers, part.place(block, col))
                self._team.staging.request(self._c, self._descriptors.c, place)

    def _emit(self, part: Part, block: int, col: int, out: Values, postact: Values) -> None:
        if self._variant.symmetric and self._out:
            place = part.place(block, col)
            emit_mirrored(self._buffers, self._team, self._out, self._descriptors.out, place, out)
            return

        panels = self._pack(out, postact)
        if self.backlog and self.backlog.holds(col):
            self.backlog.keep(col, panels)
            return

        def write(base: Any) -> None:
            for offset, panel in panels.items():
                panel.write(base + offset)

        self._team.staging.emit(write, partial(self._store, part.place(block, col)))

    def _pack(self, out: Values, postact: Values) -> dict[int, Packed]:
        """By their offsets in an output slot."""
        panels, second = {}, self._buffers.second_offset
        if self._out:
            panels[0] = self._gates.pack_preact(self._out.panel, out)
        if self._postact:
            panels[second] = self._gates.pack_postact(self._postact.panel, postact)
        return panels

    def _store(self, place: Place, base: Any) -> None:
        descriptors, second = self._descriptors, self._buffers.second_offset
        if self._out:
            self._out.store(descriptors.out, in_preact(self._buffers, place), base)
        if self._postact:
            self._postact.store(descriptors.postact, place, base + second)
