"""Turns a team's part of an accumulator tile into the op's outputs.

A part is a few blocks of rows, and a block is a few steps of columns. Each step reads its share of
the accumulator and of c, computes, and leaves through shared memory by TMA. "Columns" count
activations unless they are named otherwise: a gated preactivation has two for each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int64, cute

from .. import ptx
from ..arguments import Arguments
from ..schedulers.queue import Tile
from ..tma import Descriptors, Place
from ..trace import Var, when, where
from . import vectors
from .buffers import TEAM_THREADS, Buffers
from .fragment import Fragments, Values
from .gates import Gates
from .maths import MATHS
from .staging import Staging, epilogue_routes

# (block, first column, columns) -> this thread's cells of those accumulator columns
ReadAccumulator = Callable[[int, int, int], Values]


@dataclass(frozen=True)
class Part:
    """A team's share of a tile, and the values fetched for it while the MMAs run."""

    tile: Tile
    row: Any  # its first row, within the group
    col: Any
    rows: Any  # the group's rows from `row` on; at most 0 if the part lies outside the output
    alpha: Any  # None stands for 1, here and for the other factors
    beta: Any
    row_scales: dict[int, Any]  # by offset from the thread's first row
    bias: list[Any]  # accumulator columns thread, thread + 128, ...


@dataclass(frozen=True)
class Team:
    """The 128 threads that run one `Epilogue`."""

    thread: Any
    blocks: int  # blocks of rows in its part
    per_tile: int  # how many teams share a tile
    bias: Any  # its shared-memory buffer
    fragments: Fragments
    staging: Staging


class Epilogue:
    def __init__(
        self, buffers: Buffers, team: Team, arguments: Arguments, descriptors: Descriptors
    ) -> None:
        self._buffers, self._variant, self._team = buffers, buffers.variant, team
        self._arguments, self._descriptors = arguments, descriptors
        self._out, self._c, self._postact = epilogue_routes(buffers)
        self._gates = Gates(buffers, team.fragments)
        self._activation = self._variant.activation.bound(MATHS)
        self._shrink = 2 if self._variant.gated_product else 1
        self._tile_cols = self._variant.tile_n // self._shrink
        self._cols = arguments.geometry.n >> (self._shrink - 1)
        self._rows = sorted({row for row, _ in self._gates.cells})
        self._steps = [
            (block, col)
            for block in range(team.blocks)
            for col in range(0, self._tile_cols, buffers.cols)
        ]

    def begin(self, tile: Tile, row_in_tile: Any) -> Part:
        """Starts every load that the part needs. Call it before the mainloop."""
        variant, arguments = self._variant, self._arguments
        at, geometry = arguments.at, arguments.geometry
        row, col = tile.m * variant.tile_m + row_in_tile, tile.n * self._tile_cols
        rows = where(col < self._cols, tile.rows - row, 0)
        alpha = beta = None
        if variant.scaled:
            alpha = vectors.load_factor(at.alpha, geometry.alpha.group, tile.group, arguments.alpha)
            beta = vectors.load_factor(at.beta, geometry.beta.group, tile.group, arguments.beta)
        row_scales, bias = self._load_row_scales(tile, row, rows), self._load_bias(tile, col)
        part = Part(tile, row, col, rows, alpha, beta, row_scales, bias)
        slots = self._buffers.input_slots
        for step in range(slots):
            self._request(part, step)
        if self._c:
            for block in range(self._team.blocks):
                later = [col for b, col in self._steps[slots:] if b == block]
                with when(self._has_rows(part, block)), self._team.staging.leader():
                    for col in later:
                        self._c.prefetch(self._descriptors.c, self._preact_place(part, block, col))
        return part

    def finish(self, part: Part, accumulator: ReadAccumulator) -> None:
        variant, team = self._variant, self._team
        if variant.bias:
            # The barrier of the previous part's last step came after its last read of the buffer.
            for i, value in enumerate(part.bias):
                column = team.thread + i * TEAM_THREADS
                with when(column < variant.tile_n):
                    ptx.store_shared(team.bias + 4 * column, [ptx.as_word(value)], 4)
            team.staging.sync()
        largest = Var(0.0, Float32)
        for block in range(team.blocks):
            with when(self._has_rows(part, block)):
                self._finish_block(part, block, accumulator, largest)
        if variant.amax:
            measured = variant.out if variant.epilogue == "dact" else variant.postact
            assert measured
            step = self._arguments.geometry.amax.group
            address = self._arguments.at.amax + step * part.tile.group
            vectors.raise_amax(address, largest.get(), measured.dtype)
        if variant.signals:
            with team.staging.leader():
                vectors.signal(variant, self._arguments, part.tile, team.per_tile)

    def _finish_block(
        self, part: Part, block: int, accumulator: ReadAccumulator, largest: Var
    ) -> None:
        variant, first = self._variant, block * self._buffers.rows
        scales = {row: part.row_scales.get(first + row) for row in self._rows}
        sums = dict.fromkeys(self._rows, Float32(0.0))
        magnitudes = dict(sums)
        for step, (owner, col) in enumerate(self._steps):
            if owner != block:
                continue
            product = self._product(accumulator, block, col)
            c = self._c and self._gates.read_preact(self._c.panel, self._team.staging.take_input())
            if variant.epilogue == "dact":
                out, postact = self._backward(part, product, c or {}, scales, sums)
            else:
                out, postact = self._forward(part, product, c, self._read_bias(col), scales)
            if variant.amax:
                for (row, _), value in (out if variant.epilogue == "dact" else postact).items():
                    magnitudes[row] = vectors.larger_magnitude(magnitudes[row], value)
            emit = self._emit_symmetric if variant.symmetric else self._emit
            emit(part, block, col, out, postact)
            self._request(part, step + self._buffers.input_slots)
        for row in self._rows:
            offset = first + row + self._team.fragments.origin.row
            if variant.amax:
                magnitude = where(offset < part.rows, magnitudes[row], 0.0, Float32)
                largest.set(vectors.larger_magnitude(largest.get(), magnitude))
            if variant.epilogue == "dact" and variant.row_scale:
                self._store_row_sum(part, offset, sums[row])

    def _forward(
        self, part: Part, product: Values, c: Values | None, bias: dict[int, Any], scales: dict
    ) -> tuple[Values, Values]:
        preact, postact = {}, {}
        for cell, value in product.items():
            value = _scaled(value, part.alpha)
            if bias:
                value = value + bias[cell[1]]
            if c and part.beta is None:
                value = value + c[cell]
            elif c:
                value = where(part.beta == 0.0, value, value + part.beta * c[cell], Float32)
            preact[cell] = value
        if self._postact:
            for cell in self._gates.cells:
                value = self._activation(*(preact[s] for s in self._gates.sources(cell)))[0]
                postact[cell] = _scaled(value, scales[cell[0]])
        return preact, postact

    def _backward(
        self, part: Part, product: Values, preact: Values, scales: dict, sums: dict[int, Any]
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

    def _product_spans(self, col: int) -> list[tuple[int, int]]:
        """The (first, count) accumulator columns that make up a step, in the panel's order."""
        cols = self._buffers.cols
        if self._variant.gated_product and self._variant.gate_halves:
            return [(col, cols), (col + self._tile_cols, cols)]
        return [(col * self._shrink, cols * self._shrink)]

    def _product(self, accumulator: ReadAccumulator, block: int, col: int) -> Values:
        return {
            (r, c + i * count): value
            for i, (first, count) in enumerate(self._product_spans(col))
            for (r, c), value in accumulator(block, first, count).items()
        }

    def _load_bias(self, tile: Tile, col: Any) -> list[Any]:
        variant, geometry, values = self._variant, self._arguments.geometry, []
        for first in range(0, variant.tile_n if variant.bias else 0, TEAM_THREADS):
            column = self._team.thread + first
            if variant.gate_halves:
                up = column >= self._tile_cols
                column = col + where(up, column - self._tile_cols, column)
                valid = column < self._cols
                column = where(up, column + self._cols, column)
            else:
                column = col * self._shrink + column
                valid = column < geometry.n
            offset = geometry.bias.group * tile.group + geometry.bias.item * column
            values.append(vectors.load_item(self._arguments.at.bias + offset, variant.bias, valid))
        return values

    def _read_bias(self, col: int) -> dict[int, Any]:
        """The bias of each of this thread's columns in a step."""
        team, bias = self._team, {}
        base = team.bias + 4 * team.fragments.origin.col
        for i, (first, count) in enumerate(self._product_spans(col) if self._variant.bias else []):
            for c in sorted({c & ~1 for _, c in team.fragments.cells(count)}):
                pair = ptx.unpack(ptx.load_shared(base + 4 * (first + c), 8), "float32")
                bias.update({i * count + c: pair[0], i * count + c + 1: pair[1]})
        return bias

    def _load_row_scales(self, tile: Tile, row: Any, rows: Any) -> dict[int, Any]:
        dtype, steps, scales = self._variant.row_scale, self._arguments.geometry.row_scale, {}
        if dtype:
            base = self._arguments.at.row_scale + steps.group * tile.group
            for block in range(self._team.blocks):
                for offset in (block * self._buffers.rows + r for r in self._rows):
                    mine = offset + self._team.fragments.origin.row
                    address = base + steps.item * (tile.first_row + row + mine)
                    scales[offset] = vectors.load_item(address, dtype, mine < rows)
        return scales

    def _store_row_sum(self, part: Part, offset: Any, share: Any) -> None:
        geometry, lanes = self._arguments.geometry, self._team.fragments.row_lanes
        total = vectors.sum_over_lanes(share, lanes)
        matrix = Int64(part.tile.n)
        if self._variant.grouping != "cu_seqlens_m":
            matrix = matrix * geometry.groups + part.tile.group
        index = matrix * geometry.m + (part.tile.first_row + part.row + offset)
        with when((offset < part.rows) & ((cute.arch.lane_idx() & (lanes - 1)) == 0)):
            ptx.store_global(self._arguments.at.drow_partials + 4 * index, ptx.as_word(total), 4)

    def _has_rows(self, part: Part, block: int) -> Any:
        return part.rows > block * self._buffers.rows

    def _place(self, part: Part, block: int, col: int) -> Place:
        tile = part.tile
        return Place(
            tile.first_row + part.row + block * self._buffers.rows,
            part.col + col,
            tile.slot if self._variant.split_k else tile.group,
            tile.first_row + tile.rows,
        )

    def _preact_place(self, part: Part, block: int, col: int) -> Place:
        place = self._place(part, block, col)
        return place._replace(col=place.col * 2) if self._variant.activation.gated else place

    def _request(self, part: Part, step: int) -> None:
        """Starts loading c for a step, if that step will run."""
        if self._c and step < len(self._steps):
            block, col = self._steps[step]
            with when(self._has_rows(part, block)):
                place = self._preact_place(part, block, col)
                self._team.staging.request(self._c, self._descriptors.c, place)

    def _emit(self, part: Part, block: int, col: int, out: Values, postact: Values) -> None:
        second = self._buffers.second_offset

        def write(base: Any) -> None:
            if self._out:
                self._gates.write_preact(self._out.panel, base, out)
            if self._postact:
                self._gates.write_postact(self._postact.panel, base + second, postact)

        def store(base: Any) -> None:
            if self._out:
                self._out.store(self._descriptors.out, self._preact_place(part, block, col), base)
            if self._postact:
                place = self._place(part, block, col)
                self._postact.store(self._descriptors.postact, place, base + second)

        self._team.staging.emit(write, store)

    def _emit_symmetric(self, part: Part, block: int, col: int, out: Values, _: Values) -> None:
        """Steps are square. One below the diagonal is stored twice, and one above it never."""
        fragments, route, mirror = self._team.fragments, self._out, self._buffers.second
        assert route and mirror and mirror.rows == mirror.cols
        place, second = self._place(part, block, col), self._buffers.second_offset

        def write(base: Any) -> None:
            fragments.write(route.panel, base, out)
            fragments.write(mirror, base + second, out)
            with when(place.row == place.col):
                self._team.staging.sync()  # the mirror is complete
                # Read as a row-major panel, the column-major one holds the transpose.
                transposed = fragments.read(route.panel, base + second)
                below = fragments.origin.row - fragments.origin.col
                lower = {
                    (r, c): where(below >= c - r, value, transposed[r, c], Float32)
                    for (r, c), value in out.items()
                }
                fragments.write(route.panel, base, lower)

        def store(base: Any) -> None:
            with when(place.row >= place.col):
                route.store(self._descriptors.out, place, base)
            with when(place.row > place.col):
                mirrored = place._replace(row=place.col, col=place.row)
                route.store(self._descriptors.out, mirrored, base + second)

        self._team.staging.emit(write, store)


def _scaled(value: Any, scale: Any) -> Any:
    return value if scale is None else value * scale
