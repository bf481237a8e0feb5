"""Where the CuTe DSL puts an MMA's operands and scales, and the descriptors that it gives them."""

from typing import NamedTuple

import cutlass
import torch
from cutlass import Int64, cute
from cutlass.cute.nvgpu import OperandMajorMode, tcgen05
from cutlass.utils import blackwell_helpers, blockscaled_layout

STEPS = 4  # MMAs along K in one tile


class Form(NamedTuple):
    kind: str
    values: str
    n: int
    ctas: int = 1
    k_major: bool = True
    scales: str | None = None
    block: int | None = None
    line_bytes: int = 128  # the K of a tile

    @property
    def k(self):
        return self.line_bytes * 8 // getattr(cutlass, self.values).width

    @property
    def steps(self):
        return self.line_bytes // 32


class Placement(NamedTuple):
    """Of one CTA's A or B. The tables are indexed by row, then by value or by block."""

    addresses: torch.Tensor  # in bytes of shared memory
    descriptors: list[int]  # for each step
    scale_offsets: torch.Tensor | None  # in bytes of shared memory
    scale_cells: torch.Tensor | None  # in bytes of tensor memory, for the first warp's lanes


def _leaves(nested):
    return [x for item in nested for x in _leaves(item)] if isinstance(nested, tuple) else [nested]


def _table(layout, rows):
    """A static ((row, k), 1, step, ...) layout as a matrix of offsets."""
    offsets = torch.zeros(1, dtype=torch.int64)
    for size, stride in zip(_leaves(layout.shape), _leaves(layout.stride), strict=True):
        offsets = (torch.arange(size)[:, None] * stride + offsets).flatten()
    return offsets.view(-1, rows).T


def _place(form, name, start, descriptors):
    """While tracing. Has the compiled function write the descriptors to that tensor."""
    values = getattr(cutlass, form.values)
    major = OperandMajorMode.K if form.k_major else OperandMajorMode.MN
    group = tcgen05.CtaGroup.TWO if form.ctas == 2 else tcgen05.CtaGroup.ONE
    tile = (128 * form.ctas, form.n, form.k)
    if form.scales:
        make = blackwell_helpers.make_blockscaled_trivial_tiled_mma
        mma = make(
            values, values, major, major, getattr(cutlass, form.scales), form.block, group, tile[:2]
        )
    else:
        make = blackwell_helpers.make_trivial_tiled_mma
        mma = make(values, values, major, major, cutlass.Float32, group, tile[:2])

    layout = getattr(blackwell_helpers, f"make_smem_layout_{name}")(mma, tile, values, 1)
    rows, swizzle = cute.size(layout.outer, [0, 0]), layout.inner
    plain = start + _table(layout.outer, rows) * values.width // 8
    flipped = plain >> swizzle.num_shift & (2**swizzle.num_bits - 1) << swizzle.num_base
    for step in range(form.steps):
        at = int(plain[0, step * form.k // form.steps])
        pointer = cute.make_ptr(values, at, cutlass.AddressSpace.smem, assumed_align=16)
        descriptor = tcgen05.make_umma_smem_desc(
            cute.recast_ptr(pointer, swizzle), layout.outer, "k" if form.k_major else "mn"
        )
        descriptors[step] = tcgen05.smem_descriptor_to_int(descriptor)
    if not form.scales:
        return plain ^ flipped, None, None

    shared = getattr(blockscaled_layout, f"make_smem_layout_sf{name}")(mma, tile, form.block, 1)
    cells = getattr(blockscaled_layout, f"make_tmem_layout_sf{name}")(
        mma, tile, form.block, cute.slice_(shared, (None, None, None, 0))
    )
    rows = cute.size(shared, [0, 0])
    tables = _table(shared, rows), _table(cells, cute.size(cells, [0, 0]))[:rows]
    return plain ^ flipped, *(table[:, :: form.block] for table in tables)


def placements(forms, starts, folder):
    """For each form, the `Placement`s of A and B from the shared-memory addresses `starts`."""
    shape, tables = (len(forms), 2, STEPS), []

    @cute.jit(preprocess=False)
    def trace(address: Int64):
        pointer = cute.make_ptr(Int64, address, cutlass.AddressSpace.generic)
        out = cute.make_tensor(pointer, cute.make_layout(shape, stride=(2 * STEPS, STEPS, 1)))
        for i, form in enumerate(forms):
            tables.append([_place(form, "ab"[j], starts[j], out[i, j, None]) for j in range(2)])

    path = str(folder / "layouts.o")
    compiled = cute.compile(trace, Int64(0), options="--enable-tvm-ffi --gpu-arch sm_100a")
    compiled.export_to_c(object_file_path=path, function_name="trace")
    words = torch.zeros(shape, dtype=torch.int64)
    cute.runtime.load_module(path, enable_tvm_ffi=True)["trace"](words.data_ptr())
    return {
        form: [
            Placement(addresses, [word % 2**64 for word in descriptors], *scales)
            for (addresses, *scales), descriptors in zip(both, both_words, strict=True)
        ]
        for form, both, both_words in zip(forms, tables, words.tolist(), strict=True)
    }
