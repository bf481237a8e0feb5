"""Block scales, on their way from global memory through shared memory to tensor memory.

They are in M32x4 order, in which a stage's share of a strip is contiguous. TMA sees that as plain
lines of 128 bytes, so that up to four CTAs can each multicast a part. The row stride of a's scales
and the column stride of b's are the distances between strips. Under cu_seqlens_m, group g starts at
strip ``first_row // 128 + g``. Where gate and up are halves, each half of b starts a strip of its
own.
"""

from typing import Any

from cutlass import Int32, Int64, Uint8, cute
from cutlass.experimental.cuda import TensorMapSwizzle, create_tensor_map_tiled

from ..memory.barriers import PipelineState, barrier_at
from ..memory.pipeline import MainloopPipeline
from ..memory.tma import limit_to_backing, load_box
from ..memory.tma_warp import cta_mask
from ..params import Params
from ..schedulers.queue import WorkTile, cluster_position
from ..variant import Variant
from . import tcgen05
from .resources import ATOM_BYTES, ATOM_COLUMNS, ATOM_ROWS, STAGE_K_BYTES, scale_atoms, stage_atoms

_LINE_BYTES = 128


def _strips(rows: Any) -> Any:
    return (rows + (ATOM_ROWS - 1)) >> (ATOM_ROWS.bit_length() - 1)


def _halves(variant: Variant) -> bool:
    return variant.gated_product and variant.gate_halves


def _lines(variant: Variant) -> int:
    """How many lines of a strip a stage takes."""
    return scale_atoms(variant) * ATOM_BYTES // _LINE_BYTES


def describe_scales(variant: Variant, params: Params) -> list[Any]:
    """Encodes a's descriptor and b's, on the host."""

    def describe(address: Any, group: Any, pitch: Any, strips: Any, multicast: int) -> Any:
        sizes = (_LINE_BYTES, pitch // _LINE_BYTES, strips, params.groups)
        descriptor = create_tensor_map_tiled(
            address,
            Uint8,
            [Int64(size) for size in sizes],
            [Int64(stride) // 16 for stride in (_LINE_BYTES, pitch, group)],
            [_LINE_BYTES, _lines(variant) // multicast, 1, 1],
            swizzle=TensorMapSwizzle.none,
        )
        limit_to_backing(descriptor, (params.groups - 1) * group + strips * pitch)
        return descriptor

    of_a = _strips(params.m) + (params.groups - 1 if variant.grouping == "cu_seqlens_m" else 0)
    of_b = 2 * _strips(params.n >> 1) if _halves(variant) else _strips(params.n)
    at, a, b = params.addresses, params.strides.a_scales, params.strides.b_scales
    return [
        describe(at.a_scales, a.group, a.row, of_a, variant.cluster_n),
        describe(at.b_scales, b.group, b.col, of_b, variant.cluster_m),
    ]


class Scales:
    """A stage's scales are its share of a's strip, and then of each of b's."""

    def __init__(
        self, pipeline: MainloopPipeline, params: Params, descriptors: tuple[Any, ...]
    ) -> None:
        self._pipeline, self._variant, self._params = pipeline, pipeline.variant, params
        self._descriptors = descriptors
        self._atoms = scale_atoms(self._variant)
        self._b_strips = self._variant.tile_n // ATOM_ROWS
        self._base = pipeline.base + pipeline.stages * pipeline.stage_bytes
        self._bytes = stage_atoms(self._variant) * ATOM_BYTES

    def _tile_strips(self, tile: WorkTile) -> list[Any]:
        of_a = tile.m
        if self._variant.grouping == "cu_seqlens_m":
            of_a = of_a + (tile.first_row >> (ATOM_ROWS.bit_length() - 1)) + tile.group
        if _halves(self._variant):
            return [of_a, tile.n, tile.n + _strips(self._params.n >> 1)]
        return [of_a, *(tile.n * self._b_strips + i for i in range(self._b_strips))]

    def load(self, tile: WorkTile, k: Any, state: PipelineState) -> None:
        """Starts loading the scales of the stage that begins `k` bytes along K."""
        variant, lines = self._variant, _lines(self._variant)
        (m, n), ctas_m, ctas_n = cluster_position(variant), variant.cluster_m, variant.cluster_n
        of_a = (self._descriptors[0], ctas_n, n, cta_mask(ctas_n, ctas_m, m, ctas_m, 1))
        of_b = (self._descriptors[1], ctas_m, m, cta_mask(ctas_m, 1, n, ctas_n, ctas_m))
        full, base = state.barrier(self._pipeline.full), self._base + state.index * self._bytes
        cute.arch.mbarrier_expect_tx(barrier_at(full), self._bytes)
        first = (k >> (STAGE_K_BYTES.bit_length() - 1)) * lines
        for i, strip in enumerate(self._tile_strips(tile)):
            descriptor, multicast, share, mask = of_b if i else of_a
            line = share * (lines // multicast)
            at = [Int32(x) for x in (0, first + line, strip, tile.group)]
            to = base + (i * lines + line) * _LINE_BYTES
            load_box(descriptor, at, to, full, mask if multicast > 1 else None)

    def _columns(self, atom: int) -> tuple[int, int]:
        """Where an atom of a lies in tensor memory, and the first of b's that go with it."""
        return ATOM_COLUMNS * atom, ATOM_COLUMNS * (self._atoms + atom * self._b_strips)

    def copy(self, cores: tcgen05.TensorCores, stage: Any, to: Any) -> None:
        """Starts copying a stage's scales. The tensor cores order this among the MMAs."""
        start = tcgen05.field(self._base) + stage * (self._bytes >> 4)
        for atom in range(self._atoms):
            of_a, of_b = self._columns(atom)
            columns = [of_a, *(of_b + ATOM_COLUMNS * i for i in range(self._b_strips))]
            for strip, column in enumerate(columns):
                offset = (strip * self._atoms + atom) * ATOM_BYTES
                cores.copy_atom(to + column, start + (offset >> 4))

    def of_k_block(self, base: Any, k_block: int) -> tuple[tuple[Any, ...], int]:
        """For one MMA of a stage: the addresses of a's and b's scales, and their first byte."""
        atom, byte = divmod(k_block * self._atoms, 4)
        return tuple(base + column for column in self._columns(atom)), byte
