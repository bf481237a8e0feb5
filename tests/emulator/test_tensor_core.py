"""The emulator's tensor core on the CPU, with operands laid out and described by the DSL."""

import pytest
import torch

from .dsl_layouts import Form, placements
from .hopper import KernelFault
from .products import mismatch, operand

pytestmark = pytest.mark.offline

BF16, E4M3, E5M2, FP4 = "BFloat16", "Float8E4M3FN", "Float8E5M2", "Float4E2M1FN"
E8M0 = "Float8E8M0FNU"
PLAIN = Form("f16", BF16, 128)
SCALED = Form("mxf8f6f4", E4M3, 128, scales=E8M0, block=32)
NVFP4 = Form("mxf4nvf4", FP4, 256, scales=E4M3, block=16)
FORMS = [
    PLAIN,
    PLAIN._replace(line_bytes=64),
    PLAIN._replace(line_bytes=32, n=24),
    *(Form("f16", "Float16", n, k_major=False) for n in (256, 96, 48, 24)),  # every swizzle
    PLAIN._replace(n=256, ctas=2),
    PLAIN._replace(n=192, ctas=2, k_major=False),
    Form("f8f6f4", E4M3, 64),
    Form("f8f6f4", E5M2, 256, k_major=False),
    SCALED,
    SCALED._replace(values=E5M2, n=256, ctas=2),
    Form("mxf4", FP4, 256, scales=E8M0, block=32),
    Form("mxf4nvf4", FP4, 128, 2, scales=E8M0, block=32),
    NVFP4,
    NVFP4._replace(scales=E8M0, ctas=2),
]
STARTS, SCALE_STARTS = (2048, 65536), (131072, 139264)
D_COLUMN, SCALE_COLUMNS = 32, (320, 384)
UNSWIZZLED_ROWS_OF_16_BYTES = 1 << 46 | (128 >> 4) << 32


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    return placements(FORMS, STARTS, tmp_path_factory.mktemp("layouts"))


def instruction(form):
    code = int(form.values in (BF16, E5M2, FP4))
    word = code << 7 | code << 10 | (0 if form.k_major else 3 << 15) | form.n // 8 << 17
    word |= form.ctas * 128 // 16 << 24
    return word | ((form.scales == E8M0) << 23 if form.scales else 1 << 4)


def stage(core, cta, x, rows, place):
    addresses = place.addresses[:, :: place.addresses.shape[1] // x.codes.shape[1]]
    core.shared[cta, addresses[..., None] + torch.arange(x.codes.shape[2])] = x.codes[rows]


def stage_scales(core, cta, scales, place, start, column):
    """Through shared memory, with one copy for each 512 bytes."""
    core.shared[cta, start + place.scale_offsets] = scales
    for row in range(0, len(scales), 128):
        for block in range(0, scales.shape[1], 4):
            source = start + int(place.scale_offsets[row, block])
            target = column + int(place.scale_cells[row, block]) // 4
            core.copy(cta, target, UNSWIZZLED_ROWS_OF_16_BYTES | source >> 4)


def errors(core, form, places, change=lambda operands: {}):
    """Multiplies one tile. `change(operands)` returns those to replace in each MMA."""
    a, b = (
        operand(rows, form.k, form.values, form.scales, form.block)
        for rows in (128 * form.ctas, form.n)
    )
    for cta in range(form.ctas):
        a_rows, b_rows = (torch.arange(len(x.exact)).chunk(form.ctas)[cta] for x in (a, b))
        stage(core, cta, a, a_rows, places[0])
        stage(core, cta, b, b_rows, places[1])
        if form.scales:
            for both in zip((a.scales[a_rows], b.scales), places, SCALE_STARTS, SCALE_COLUMNS):  # noqa: B905
                stage_scales(core, cta, *both)
    for step in range(form.steps):
        operands = {"d": D_COLUMN, "accumulate": step > 0, "instruction": instruction(form)}
        for name, place, column, shift in zip("ab", places, SCALE_COLUMNS, (29, 4), strict=True):
            operands[name] = place.descriptors[step]
            if form.scales:
                cell, byte = divmod(int(place.scale_cells[0].chunk(form.steps)[step][0]), 4)
                operands[f"{name}_scales"] = column + cell
                operands["instruction"] |= byte << shift
        core.mma(form.ctas, form.kind, block=form.block or 0, **operands | change(operands))
    got = core.cells[: form.ctas, :, D_COLUMN : D_COLUMN + form.n].flatten(0, 1)
    return mismatch(got, a.exact, b.exact)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
def test_products(form, core, layouts):
    wrong = errors(core, form, layouts[form])
    assert not wrong, wrong
    assert core.cells[:, :, :D_COLUMN].isnan().all()
    assert core.cells[:, :, D_COLUMN + form.n : SCALE_COLUMNS[0]].isnan().all()


def flipping(name, bits):
    return lambda operands: {name: operands[name] ^ bits}


@pytest.mark.parametrize(
    "change",
    [
        flipping("a_scales", 1),
        flipping("instruction", 1 << 4),
        flipping("b", (2 ^ 4) << 61),
        flipping("instruction", 1 << 13),
        lambda operands: {"accumulate": True},
    ],
    ids=["scale-column", "scale-byte", "swizzle", "negated", "accumulator-not-reset"],
)
def test_mistakes_show_in_the_result(change, core, layouts):
    assert errors(core, SCALED, layouts[SCALED], change)


@pytest.mark.parametrize(
    ("form", "change", "words"),
    [
        (PLAIN, flipping("a", 1 << 46), "bits 0x400000000000 are reserved"),
        (PLAIN, flipping("a", 1 << 49), "reserved or not emulated"),
        (PLAIN, flipping("b", 1 << 61), "swizzle 3"),
        (PLAIN, flipping("a", 0x3F00), "shared memory ends"),
        (PLAIN, flipping("instruction", 1 << 2), "bits 0x4 are reserved"),
        (PLAIN, flipping("instruction", 12 << 24), "M = 64"),
        (PLAIN, flipping("instruction", 1 << 7), "mixes fp16 and bf16"),
        (PLAIN, flipping("d", 1 << 16), "not in lane 0"),
        (PLAIN, flipping("d", 448), "outside the allocation"),
        (SCALED, flipping("instruction", 1 << 23), "need ue8m0"),
        (SCALED, flipping("instruction", 5 << 7), "type 5"),
        (NVFP4, flipping("instruction", 1 << 15), "bits 0x8000 are reserved"),
        (NVFP4, flipping("instruction", 2 << 29), "not multiples of 4"),
    ],
)
def test_what_is_invalid_or_unknown_is_refused(form, change, words, core, layouts):
    with pytest.raises(KernelFault, match=words):
        errors(core, form, layouts[form], change)


def test_a_warp_loads_only_its_own_lanes_of_the_allocation(core):
    core.allocated = 0b0110
    assert core.first_cell(5 * 32 + 7, 32 << 16 | 64, 32) == (32 + 7, 64)
    with pytest.raises(KernelFault, match="warp 5 cannot reach lanes 0 to 31"):
        core.first_cell(5 * 32, 64, 32)
    for column in (31, 65):
        with pytest.raises(KernelFault, match="outside the allocation"):
            core.first_cell(0, column, 32)
